/* The marks of the steps that begin while a tracer listens: what it needs to say which operation a
 * kernel belongs to. The step loop appends, with no lock or allocation; the tracer gives the memory
 * and reads the entries below `count`. */
#pragma once

#include "engine/trace/trace.h"

#include <stdbool.h>

enum {
    JOURNAL_ENTRIES = 1 << 22
};

/* A step is an entry of kind TRACE_LAUNCH, its marks, and another TRACE_LAUNCH. */
struct journal_entry {
    struct trace_event mark; /* start_ns is when the host came to it; it lasts until the next */
    bool in_graph;           /* set on all but the step's last entry */
    int32_t work_count;      /* in a graph: the kernels, copies and fills that are its own */
};

struct journal {
    atomic_bool listening;
    struct journal_entry *entries; /* [JOURNAL_ENTRIES]; set before `listening`, and never freed */
    _Atomic int64_t count;
};

/* A full journal takes no more: the tracer finds the steps that it lacks. */
static inline void journal_append(struct journal *journal, const struct journal_entry *entry) {
    int64_t count = atomic_load_explicit(&journal->count, memory_order_relaxed);
    if (count < JOURNAL_ENTRIES) {
        journal->entries[count] = *entry;
        atomic_fetch_add_explicit(&journal->count, 1, memory_order_release);
    }
}

/* The index of the first entry that is not of an earlier step. */
static inline int64_t journal_find_step(const struct journal_entry *entries, int64_t count,
                                        uint32_t step) {
    int64_t low = 0;
    for (int64_t high = count; low < high;) {
        int64_t middle = (low + high) / 2;
        if (entries[middle].mark.step < step) {
            low = middle + 1;
        } else {
            high = middle;
        }
    }
    return low;
}
