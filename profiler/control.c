#include "profiler/control.h"

#include "engine/base/file.h"
#include "engine/base/log.h"
#include "profiler/profile.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/eventfd.h>
#include <unistd.h>

enum {
    MAX_MANIFEST_BYTES = 1 << 20
};
static const int64_t DEFAULT_MAX_BYTES = INT64_C(1) << 30;

_Static_assert(sizeof((struct profile_request){0}.prefix) == PREFIX_BYTES, "one limit on a prefix");

struct profiler {
    struct engine *engine;
    struct profiler_listener listener;
    int wake_fd; /* an eventfd: some recorder has news */
    struct recorder *front;

    enum profiler_state state;
    struct profile profile; /* the newest; its id is empty before the first */
    bool start_announced;
    const char *ended_by;
    struct recorder_report reports[MAX_RANKS];
    struct buffer manifest;
};

/* Also called on the front's recorder thread. */
static void wake(void *context, const struct recorder_report *report) {
    (void)report;
    eventfd_write(((const struct profiler *)context)->wake_fd, 1);
}

static void hear_rank(void *context, int32_t rank, const void *reply, size_t bytes) {
    struct profiler *profiler = context;
    memcpy(&profiler->reports[rank], reply, min_i64(bytes, sizeof profiler->reports[rank]));
    wake(profiler, NULL);
}

static bool name_instance(struct profile *profile, const struct profiler_options *options,
                          struct error *error) {
    if (!options->instance_id) {
        snprintf(profile->instance_id, sizeof profile->instance_id, "%" PRId64, clock_wall_ns());
    } else if (profile_name_is_valid(options->instance_id, INSTANCE_ID_BYTES)) {
        snprintf(profile->instance_id, sizeof profile->instance_id, "%s", options->instance_id);
    } else {
        return FAIL(error,
                    "--instance-id must be 1 to %d of A-Za-z0-9._-, the first a letter or digit",
                    INSTANCE_ID_BYTES - 1);
    }
    const char *directory = options->directory;
    if (directory[0] == '/') {
        return path_format(profile->root, error, "%s", directory);
    }
    char current[PATH_MAX];
    directory += strncmp(directory, "./", 2) == 0 ? 2 : 0;
    return (getcwd(current, sizeof current) ||
            FAIL_ERRNO(error, "cannot find the current folder")) &&
           path_format(profile->root, error, "%s/%s", current, directory);
}

struct profiler *profiler_create(const struct profiler_options *options, struct engine *engine,
                                 const struct profiler_listener *listener, struct error *error) {
    struct profiler *profiler = calloc(1, sizeof *profiler);
    if (!profiler) {
        error_set(error, "out of memory");
        return NULL;
    }
    profiler->engine = engine;
    profiler->listener = *listener;
    profiler->manifest = buffer_make(MAX_MANIFEST_BYTES);
    profiler->wake_fd = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK);
    struct trace_source source = {.rank = FRONT, .description.pid = getpid()};
    if ((profiler->wake_fd >= 0 || FAIL_ERRNO(error, "cannot make an eventfd")) &&
        name_instance(&profiler->profile, options, error)) {
        profiler->front = recorder_create(engine_trace(engine), &source, wake, profiler, error);
    }
    if (!profiler->front) {
        profiler_destroy(profiler);
        return NULL;
    }
    engine_on_reply(engine, hear_rank, profiler);
    return profiler;
}

void profiler_destroy(struct profiler *profiler) {
    if (profiler) {
        recorder_destroy(profiler->front);
        file_close(&profiler->wake_fd);
        buffer_free(&profiler->manifest);
        free(profiler);
    }
}

bool profile_request_parse(const cJSON *body, struct profile_request *request, const char **field,
                           struct error *error) {
    *request = (struct profile_request){.max_bytes = DEFAULT_MAX_BYTES};
    const struct {
        const char *name;
        int64_t *value;
        int64_t least;
    } numbers[] = {
        {"num_steps", &request->max_steps, 0},
        {"max_iterations", &request->max_steps, 0},
        {"max_bytes", &request->max_bytes, TRACE_HEADER_MAX_BYTES},
    };
    for (size_t row = 0; row < COUNT_OF(numbers); row++) {
        *field = numbers[row].name;
        const cJSON *member = json_get(body, *field);
        if (member && (!json_to_int64(member, numbers[row].value) ||
                       *numbers[row].value < numbers[row].least)) {
            return FAIL(error, "%s must be a whole number of at least %" PRId64, *field,
                        numbers[row].least);
        }
    }
    *field = "profile_prefix";
    const char *prefix = json_get_string(body, *field);
    if (json_get(body, *field) && !(prefix && profile_name_is_valid(prefix, PREFIX_BYTES))) {
        return FAIL(error, "%s must be 1 to %d of A-Za-z0-9._-, the first a letter or digit",
                    *field, PREFIX_BYTES - 1);
    }
    snprintf(request->prefix, sizeof request->prefix, "%s", prefix ? prefix : "");
    return true;
}

bool profiler_start(struct profiler *profiler, const struct profile_request *request,
                    struct error *error) {
    struct profile_command command = {.profile = profiler->profile};
    struct profile *profile = &command.profile;
    int64_t planned_steps = engine_status(profiler->engine).planned_steps;
    profile->base = (struct trace_base){clock_wall_ns(), clock_now_ns()};
    snprintf(profile->id, sizeof profile->id, "%" PRId64, profile->base.wall_ns);
    memcpy(profile->prefix, request->prefix, sizeof profile->prefix);
    profile->first_step = planned_steps + 1;
    profile->last_step =
        request->max_steps > 0 ? planned_steps + min_i64(request->max_steps, INT32_MAX) : INT64_MAX;
    profile->max_bytes = request->max_bytes;
    if (!profile_make_folders(profile, error) ||
        !engine_broadcast(profiler->engine, &command, sizeof command, error)) {
        return false;
    }
    profiler->profile = *profile;
    profiler->state = PROFILER_RECORDING;
    profiler->start_announced = false;
    memset(profiler->reports, 0, sizeof profiler->reports);
    buffer_clear(&profiler->manifest);
    struct recording recording = profile_recording(profile, FRONT);
    recorder_start(profiler->front, &recording);
    log_info("profile %s records from step %" PRId64, profile->id, profile->first_step);
    return true;
}

/* The queue has room: at most the last profile's stop and this one's start can still be in it. */
void profiler_stop(struct profiler *profiler) {
    if (profiler->state != PROFILER_RECORDING) {
        return;
    }
    struct profile *profile = &profiler->profile;
    int64_t planned_steps = engine_status(profiler->engine).planned_steps;
    profiler->ended_by = profile->last_step <= planned_steps ? "max_iterations" : "stop";
    profile->last_step = min_i64(profile->last_step, planned_steps);
    profiler->state = PROFILER_WRITING;
    struct profile_command command = {.stop = true, .profile = *profile};
    struct error error;
    if (!engine_broadcast(profiler->engine, &command, sizeof command, &error)) {
        log_error("cannot stop profile %s: %s", profile->id, error.message);
    }
}

static void finish(struct profiler *profiler, const struct engine_status *status) {
    struct profile_outcome outcome = {
        .rank_count = status->rank_count,
        .ranks = status->ranks,
        .reports = profiler->reports,
        .front = recorder_report(profiler->front),
        .ended_by = profiler->reports[0].over_budget ? "max_bytes" : profiler->ended_by,
    };
    struct error error;
    const struct profile *profile = &profiler->profile;
    bool whole = profile_finish(profile, &outcome, &profiler->manifest, &error);
    if (whole) {
        log_info("profile %s is in %s/%s", profile->id, profile->root, profile->id);
    } else {
        log_error("profile %s: %s", profile->id, error.message);
    }
    profiler->state = PROFILER_IDLE;
    profiler->listener.on_written(profiler->listener.context, buffer_text(&profiler->manifest),
                                  whole ? NULL : error.message);
}

void profiler_poll(struct profiler *profiler) {
    eventfd_t wakes;
    eventfd_read(profiler->wake_fd, &wakes);
    if (profiler->state == PROFILER_IDLE) {
        return;
    }
    struct engine_status status = engine_status(profiler->engine);
    enum recorder_phase slowest = RECORDER_WRITTEN;
    for (int32_t rank = 0; rank < status.rank_count; rank++) {
        const struct recorder_report *report = &profiler->reports[rank];
        slowest = min_i64(slowest, report->phase);
        if (report->phase >= RECORDER_ENDED) { /* by a limit, unless we have stopped it already */
            profiler_stop(profiler);
            profiler->profile.last_step = min_i64(profiler->profile.last_step, report->last_step);
        }
    }
    if (slowest >= RECORDER_STARTED && !profiler->start_announced) {
        profiler->start_announced = true;
        profiler->listener.on_started(profiler->listener.context, profiler->profile.id);
    }
    /* By now the engine has also processed the last step's output, in the poll that heard the
     * ranks. */
    if (slowest >= RECORDER_ENDED) {
        recorder_stop(profiler->front, profiler->profile.last_step);
    }
    if (slowest == RECORDER_WRITTEN && recorder_report(profiler->front).phase == RECORDER_WRITTEN) {
        finish(profiler, &status);
    }
}

int profiler_fd(const struct profiler *profiler) {
    return profiler->wake_fd;
}

enum profiler_state profiler_state(const struct profiler *profiler) {
    return profiler->state;
}

const char *profiler_last_id(const struct profiler *profiler) {
    return profiler->profile.id[0] ? profiler->profile.id : NULL;
}

const char *profiler_last_manifest(const struct profiler *profiler) {
    return profiler->manifest.length > 0 ? profiler->manifest.data : NULL;
}

void profiler_append_status(const struct profiler *profiler, struct buffer *json) {
    static const char *const STATES[] = {[PROFILER_IDLE] = "idle",
                                         [PROFILER_RECORDING] = "recording",
                                         [PROFILER_WRITING] = "writing"};
    struct engine_status status = engine_status(profiler->engine);
    buffer_printf(json,
                  "{\"state\": \"%s\", \"instance_id\": \"%s\", \"id\": ", STATES[profiler->state],
                  profiler->profile.instance_id);
    json_append_text(json, profiler_last_id(profiler));
    buffer_append_text(json, ", \"ranks\": [");
    for (int32_t rank = 0; status.ready && rank < status.rank_count; rank++) {
        const struct engine_rank *description = &status.ranks[rank];
        buffer_printf(json, "%s{\"rank\": %d, \"host\": ", rank > 0 ? ", " : "", rank);
        json_append_text(json, description->host);
        buffer_printf(json,
                      ", \"pid\": %d, \"device\": \"%s\", \"device_name\": ", description->pid,
                      description->device);
        json_append_text(json, description->device_name);
        buffer_append_text(json, "}");
    }
    buffer_append_text(json, "]}");
}
