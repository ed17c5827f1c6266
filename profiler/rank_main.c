#include "profiler/rank_main.h"

#include "engine/rank/rank.h"
#include "profiler/profile.h"

#include <stdlib.h>

struct rank_profiler {
    int32_t rank;
    struct recorder *recorder;
};

static void tell_front(void *rank, const struct recorder_report *report) {
    rank_reply(rank, report, sizeof *report);
}

static void *create(struct rank *rank, const struct rank_facts *facts, struct error *error) {
    struct rank_profiler *profiler = malloc(sizeof *profiler);
    if (!profiler) {
        error_set(error, "out of memory");
        return NULL;
    }
    struct trace_source source = {facts->rank, facts->rank_count, facts->description};
    profiler->rank = facts->rank;
    profiler->recorder = recorder_create(facts->trace, &source, tell_front, rank, error);
    if (!profiler->recorder) {
        free(profiler);
        return NULL;
    }
    return profiler;
}

static void obey(void *context, const void *bytes, size_t length) {
    (void)length;
    struct rank_profiler *profiler = context;
    const struct profile_command *command = bytes;
    if (command->stop) {
        recorder_stop(profiler->recorder, command->profile.last_step);
    } else {
        struct recording recording = profile_recording(&command->profile, profiler->rank);
        recorder_start(profiler->recorder, &recording);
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
