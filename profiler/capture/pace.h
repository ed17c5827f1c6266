/* Keeps the writing of a trace from taking a core away from the ranks. Niceness cannot: a rank that
 * waits for its peer yields, and then loses a whole time slice, many times in each step. So while
 * steps are running and cores are short, the writer works in bursts with rests between them. */
#pragma once

#include "engine/trace/trace.h"

struct pace {
    const struct trace_ring *ring; /* which advances while steps are running */
    uint64_t position;
    int64_t preemptions;
    int64_t cpu_ns;
    int64_t serving_until_ns;
    int64_t crowded_until_ns;
};

/* Both are for the writer's thread. */
struct pace pace_begin(const struct trace_ring *ring);

/* After each burst, of half a millisecond or so. */
void pace_rest(struct pace *pace);
