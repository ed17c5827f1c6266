/* The table of routes, and their handlers. */
#pragma once

#include "server/api/api.h"

struct route {
    const char *method;
    const char *path;
    void (*handle)(struct api *api, struct http_exchange *exchange);
    bool needs_engine; /* so it is refused while the model loads, and once the API is closed */
};

/* Ends with a row that has no method. */
extern const struct route api_routes[];

/* generation.c */
void route_completions(struct api *api, struct http_exchange *exchange);
void route_chat_completions(struct api *api, struct http_exchange *exchange);

/* information.c */
void route_models(struct api *api, struct http_exchange *exchange);
void route_ok(struct api *api, struct http_exchange *exchange);
void route_version(struct api *api, struct http_exchange *exchange);
void route_schema(struct api *api, struct http_exchange *exchange);

/* profiling.c */
void route_start_profile(struct api *api, struct http_exchange *exchange);
void route_stop_profile(struct api *api, struct http_exchange *exchange);
void route_profile_status(struct api *api, struct http_exchange *exchange);
struct profiler_listener profiling_listener(struct api *api);
