#include "server/api/routes.h"

#include "server/api/errors.h"
#include "server/api/state.h"

#include <string.h>

const struct route api_routes[] = {
    {"POST", "/v1/completions", route_completions, true},
    {"POST", "/v1/chat/completions", route_chat_completions, true},
    {"GET", "/v1/models", route_models, true},
    {"GET", "/health", route_ok, true},
    {"GET", "/live", route_ok, false},
    {"GET", "/version", route_version, false},
    {"GET", "/openapi.yaml", route_schema, false},
    {"POST", "/start_profile", route_start_profile, true},
    {"POST", "/stop_profile", route_stop_profile, true},
    {"GET", "/profile_status", route_profile_status, false},
    {0},
};

static const struct route *find_route(const char *path) {
    for (const struct route *route = api_routes; route->method; route++) {
        if (strcmp(route->path, path) == 0) {
            return route;
        }
    }
    return NULL;
}

static bool takes_method(const struct route *route, const char *method) {
    return strcmp(route->method, strcmp(method, "HEAD") == 0 ? "GET" : method) == 0;
}

/* A browser lets any page post here, and says in Origin which page it was. */
static bool is_foreign(const struct http_exchange *exchange) {
    const char *origin = http_header(exchange, "Origin");
    const char *host = http_header(exchange, "Host");
    const char *authority = origin ? strstr(origin, "://") : NULL;
    return origin && !(host && authority && strcasecmp(authority + strlen("://"), host) == 0);
}

static void refuse_method(struct http_exchange *exchange, const struct route *route) {
    struct refusal refusal = {0};
    error_set(&refusal.error, "%s takes only %s", route->path, route->method);
    api_refuse(exchange, (struct http_head){405, NULL, "Allow", route->method}, &refusal);
}

void api_handle(void *context, struct http_exchange *exchange) {
    struct api *api = context;
    const struct http_request *request = http_request(exchange);
    const struct route *route = find_route(request->path);
    if (is_foreign(exchange)) {
        api_reply_error(exchange, 403, "requests from pages of another origin are refused");
    } else if (!route) {
        api_reply_error(exchange, 404, "there is no route %.200s; GET /openapi.yaml lists them",
                        request->path);
    } else if (!takes_method(route, request->method)) {
        refuse_method(exchange, route);
    } else if (request->fault == HTTP_BODY_TOO_LARGE) {
        api_reply_error(exchange, 413, "the body is over the limit of %d MiB",
                        HTTP_MAX_BODY_BYTES >> 20);
    } else if (request->fault == HTTP_BODY_NO_ROOM) {
        api_reply_error(exchange, 429, "too many large bodies are arriving; try again soon");
    } else if (route->needs_engine && api->closed_status) {
        api_reply_error(exchange, api->closed_status, "%s", api->closed_reason.message);
    } else if (route->needs_engine && api->model->max_sequence_tokens == 0) {
        api_reply_error(exchange, 503, "the model is still loading; try again soon");
    } else {
        route->handle(api, exchange);
    }
}
