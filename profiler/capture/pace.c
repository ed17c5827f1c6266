#include "profiler/capture/pace.h"

#include <sys/resource.h>

enum {
    REST_PER_WORK = 3
};
static const int64_t MEMORY_NS = 500 * NS_PER_MS; /* of a step, and of a preemption */

static int64_t count_preemptions(void) {
    struct rusage usage;
    getrusage(RUSAGE_THREAD, &usage);
    return usage.ru_nivcsw;
}

struct pace pace_begin(const struct trace_ring *ring) {
    return (struct pace){.ring = ring,
                         .position = trace_position(ring),
                         .preemptions = count_preemptions(),
                         .cpu_ns = clock_read_ns(CLOCK_THREAD_CPUTIME_ID)};
}

void pace_rest(struct pace *pace) {
    int64_t now_ns = clock_now_ns();
    struct pace next = pace_begin(pace->ring);
    next.serving_until_ns =
        next.position != pace->position ? now_ns + MEMORY_NS : pace->serving_until_ns;
    next.crowded_until_ns =
        next.preemptions != pace->preemptions ? now_ns + MEMORY_NS : pace->crowded_until_ns;
    if (now_ns < next.serving_until_ns && now_ns < next.crowded_until_ns) {
        struct timespec rest = clock_timespec(REST_PER_WORK * (next.cpu_ns - pace->cpu_ns));
        nanosleep(&rest, NULL);
    }
    *pace = next;
}
