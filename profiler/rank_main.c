#include "profiler/rank_main.h"

#include "engine/rank/rank.h"
#include "engine/trace/nvtx.h"
#include "profiler/capture/device_tracer.h"
#include "profiler/capture/recorder.h"
#include "profiler/command.h"

#include <dlfcn.h>
#include <stdlib.h>

struct rank_profiler {
    struct rank *rank;
    struct rank_facts facts;
    const struct device_tracer *tracer; /* NULL on the CPU */
    struct recorder *recorder;          /* the newest */
};

static void tell_front(void *rank, const struct recorder_status *status) {
    rank_reply(rank, status, sizeof *status);
}

static void *create(struct rank *rank, const struct rank_facts *facts, struct error *error) {
    struct rank_profiler *profiler = malloc(sizeof *profiler);
    if (!profiler) {
        error_set(error, "out of memory");
        return NULL;
    }
    *profiler = (struct rank_profiler){
        .rank = rank,
        .facts = *facts,
        .tracer = facts->module ? dlsym(facts->module, DEVICE_TRACER_SYMBOL) : NULL,
    };
    return profiler;
}

/* Opens or closes the capture of an nsys that runs this process, if one does. */
static void set_outer_capture(const struct rank_profiler *profiler, const struct profile *profile,
                              bool on) {
    if (profiler->tracer && profile->settings.drives_outer_nsys) {
        profiler->tracer->set_outer_profiler(profiler->facts.backend, on);
    }
    if (on) {
        nvtx_push(NVTX_CAPTURE, profile->first_step);
    } else {
        nvtx_pop();
    }
}

static void obey(void *context, const void *bytes, size_t length) {
    (void)length;
    struct rank_profiler *profiler = context;
    const struct rank_facts *facts = &profiler->facts;
    const struct profile_command *command = bytes;
    facts->trace->skips_operations = command->kind != COMMAND_START && !command->flight_recorder;
    if (command->kind == COMMAND_START) {
        struct trace_source source = {facts->rank, facts->rank_count,
                                      .description = facts->description};
        set_outer_capture(profiler, &command->profile, true);
        recorder_destroy(profiler->recorder);
        profiler->recorder = recorder_start(&command->profile, &source, facts->trace,
                                            (struct recorder_listener){tell_front, profiler->rank});
    } else if (command->kind == COMMAND_STOP) {
        recorder_stop(profiler->recorder, command->profile.last_step, NULL);
        set_outer_capture(profiler, &command->profile, false);
    }
}

static void destroy(void *context) {
    struct rank_profiler *profiler = context;
    recorder_destroy(profiler->recorder);
    free(profiler);
}

int rank_main(int argc, char **argv) {
    static const struct rank_hooks hooks = {.create = create, .command = obey, .destroy = destroy};
    return rank_run(argc, argv, &hooks);
}
