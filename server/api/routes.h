/* The table of routes, and their handlers. */
#pragma once

#include "server/api/api.h"

#include <limits.h>

enum route_trait {
    ROUTE_NEEDS_ENGINE = 1, /* so it is refused while the model loads, and once the API is closed */
    ROUTE_OPEN = 2          /* it needs no API key */
};

struct route {
    const char *method;
    const char *path; /* a segment may be a parameter: "/profiles/{id}" */
    void (*handle)(struct api *api, struct http_exchange *exchange);
    unsigned traits;
};

/* Ends with a row that has no method. */
extern const struct route api_routes[];

/* Copies the parameter at `index`, from 0, of the exchange's route. It is never empty, has no slash
 * and does not start with a dot, so it cannot lead out of a folder. */
void route_parameter(struct http_exchange *exchange, int index, char value[NAME_MAX + 1]);

/* generation.c */
void route_completions(struct api *api, struct http_exchange *exchange);
void route_chat_completions(struct api *api, struct http_exchange *exchange);
void route_reset_prefix_cache(struct api *api, struct http_exchange *exchange);

/* information.c */
void route_models(struct api *api, struct http_exchange *exchange);
void route_ok(struct api *api, struct http_exchange *exchange);
void route_health(struct api *api, struct http_exchange *exchange);
void route_version(struct api *api, struct http_exchange *exchange);
void route_metrics(struct api *api, struct http_exchange *exchange);
void route_schema(struct api *api, struct http_exchange *exchange);

/* page.c */
void route_page(struct api *api, struct http_exchange *exchange);

/* tokenization.c */
void route_tokenize(struct api *api, struct http_exchange *exchange);
void route_detokenize(struct api *api, struct http_exchange *exchange);
void route_tokenizer_info(struct api *api, struct http_exchange *exchange);

/* profiling.c */
void route_start_profile(struct api *api, struct http_exchange *exchange);
void route_stop_profile(struct api *api, struct http_exchange *exchange);
void route_snapshot_profile(struct api *api, struct http_exchange *exchange);
void route_profiles(struct api *api, struct http_exchange *exchange);
void route_profile_status(struct api *api, struct http_exchange *exchange);
struct profiler_listener profiling_listener(struct api *api);
