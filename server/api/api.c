#include "server/api/api.h"

#include "engine/base/clock.h"
#include "server/api/intake.h"
#include "server/api/routes.h"
#include "server/api/state.h"

#include <stdlib.h>

struct api *api_create(struct served_model *model, const struct serve_options *options,
                       struct error *error) {
    struct api *api = malloc(sizeof *api);
    if (!api) {
        error_set(error, "out of memory");
        return NULL;
    }
    *api = (struct api){.model = model,
                        .max_waiting = options->max_waiting_requests,
                        .created_s = clock_wall_ns() / NS_PER_S};
    struct profiler_listener listener = profiling_listener(api);
    api->access = access_create(&options->api_keys, &options->allowed_origins, error);
    if (api->access) {
        api->profiler = profiler_create(&options->profiler, model->engine, &listener, error);
    }
    api->intake = api->profiler ? intake_create(error) : NULL;
    if (!api->intake) {
        api_destroy(api);
        return NULL;
    }
    return api;
}

void api_destroy(struct api *api) {
    if (api) {
        intake_destroy(api->intake);
        profiler_destroy(api->profiler);
        access_destroy(api->access);
        free(api);
    }
}

struct profiler *api_profiler(const struct api *api) {
    return api->profiler;
}

int api_fd(const struct api *api) {
    return intake_fd(api->intake);
}

void api_poll(struct api *api) {
    for (struct call *call; (call = intake_pop(api->intake));) {
        call_resume(call);
    }
}

static void end_calls(struct api *api, unsigned status, const char *reason, bool generations_only) {
    api->closed_status = status;
    error_set(&api->closed_reason, "%s", reason);
    intake_stop(api->intake);
    api_poll(api);
    for (struct call *call = LIST_FIRST(&api->calls), *next; call; call = next) {
        next = LIST_NEXT(call, in_api);
        if (call->completion || !generations_only) {
            call_fail(call, status, reason);
        }
    }
}

void api_drain(struct api *api) {
    api->is_draining = true;
    profiler_stop(api->profiler);
}

void api_close(struct api *api) {
    end_calls(api, 503, "the server shut down before this request was done", true);
    profiler_stop(api->profiler);
}

void api_fail(struct api *api, const char *cause) {
    end_calls(api, 500, cause, false);
}
