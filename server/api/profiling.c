/* /start_profile, /stop_profile and /profile_status. A start waits in the API's list until every
 * rank has the command, and any number of stops wait there until the profile is written. */
#include "server/api/errors.h"
#include "server/api/routes.h"
#include "server/api/state.h"

static void answer(struct call *call, unsigned status, struct buffer *json) {
    api_reply(call->exchange, status, json);
    call_destroy(call);
}

static void answer_with_id(struct call *call, unsigned status, const char *id) {
    struct buffer json = buffer_make(MAX_REPLY_BYTES);
    buffer_append_text(&json, "{\"id\":");
    json_append_text(&json, id);
    buffer_append_text(&json, "}");
    answer(call, status, &json);
}

static void answer_with_manifest(struct call *call, const char *manifest, const char *failure) {
    struct buffer json = buffer_make(MAX_REPLY_BYTES);
    if (failure) {
        struct refusal refusal = {0};
        error_set(&refusal.error, "%s", failure);
        buffer_append_text(&json, "{");
        api_append_error(&json, 500, &refusal);
        buffer_printf(&json, ",\"profile\":%s}", manifest ? manifest : "null");
    } else {
        buffer_append_text(&json, manifest);
    }
    answer(call, failure ? 500 : 200, &json);
}

static bool prepare_start(struct call *call, cJSON *body) {
    return profile_request_parse(body, &call->profile, &call->refusal.field, &call->refusal.error);
}

static void run_start(struct call *call) {
    struct profiler *profiler = call->api->profiler;
    enum profiler_state state = profiler_state(profiler);
    struct error error;
    if (state != PROFILER_IDLE) {
        error_set(&error, "profile %s is still %s; POST /stop_profile first",
                  profiler_last_id(profiler),
                  state == PROFILER_RECORDING ? "recording" : "being written");
        call_fail(call, 409, error.message);
    } else if (!profiler_start(profiler, &call->profile, &error)) {
        call_fail(call, 500, error.message);
    }
}

static bool prepare_stop(struct call *call, cJSON *body) {
    const cJSON *wait = json_get(body, "wait");
    call->waits_for_profile = !cJSON_IsFalse(wait);
    return !wait || cJSON_IsBool(wait) ||
           REFUSE(&call->refusal, "wait", "wait: expected true or false");
}

static void run_stop(struct call *call) {
    struct profiler *profiler = call->api->profiler;
    if (profiler_state(profiler) != PROFILER_IDLE) {
        profiler_stop(profiler);
        if (!call->waits_for_profile) {
            answer_with_id(call, 202, profiler_last_id(profiler));
        }
    } else if (profiler_last_manifest(profiler)) {
        answer_with_manifest(call, profiler_last_manifest(profiler), NULL);
    } else {
        answer_with_id(call, 200, NULL);
    }
}

static const struct call_kind start_kind = {prepare_start, run_start};
static const struct call_kind stop_kind = {prepare_stop, run_stop};

static void on_started(void *context, const char *id) {
    struct api *api = context;
    for (struct call *call = LIST_FIRST(&api->calls), *next; call; call = next) {
        next = LIST_NEXT(call, in_api);
        if (call->kind == &start_kind) {
            answer_with_id(call, 200, id);
        }
    }
}

/* A start that is still waiting belongs to a profile that failed before it began. */
static void on_written(void *context, const char *manifest, const char *failure) {
    struct api *api = context;
    for (struct call *call = LIST_FIRST(&api->calls), *next; call; call = next) {
        next = LIST_NEXT(call, in_api);
        if (call->kind == &stop_kind || call->kind == &start_kind) {
            answer_with_manifest(call, manifest, failure);
        }
    }
}

struct profiler_listener profiling_listener(struct api *api) {
    return (struct profiler_listener){api, on_started, on_written};
}

void route_start_profile(struct api *api, struct http_exchange *exchange) {
    call_begin(api, exchange, &start_kind);
}

void route_stop_profile(struct api *api, struct http_exchange *exchange) {
    call_begin(api, exchange, &stop_kind);
}

void route_profile_status(struct api *api, struct http_exchange *exchange) {
    struct buffer json = buffer_make(MAX_REPLY_BYTES);
    profiler_append_status(api->profiler, &json);
    api_reply(exchange, 200, &json);
}
