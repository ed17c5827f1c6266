/* A number that one side advances and others wait on, between threads or, in shared memory, between
 * processes. A wait spins, then yields, then sleeps on a futex: the hand-over takes a fraction of a
 * microsecond when both sides run, makes progress when they share a core, and is free when idle.
 * Zeroed memory is a counter at 0. Values wrap. */
#pragma once

#include "engine/base/clock.h"

#include <stdatomic.h>
#include <stdbool.h>

struct counter {
    _Alignas(CACHE_LINE_BYTES) _Atomic uint32_t value;
    _Atomic uint32_t sleepers;
};

static inline uint32_t counter_read(const struct counter *counter) {
    return atomic_load_explicit(&counter->value, memory_order_acquire);
}

static inline bool counter_reached(const struct counter *counter, uint32_t target) {
    return (int32_t)(counter_read(counter) - target) >= 0;
}

/* Whatever was written before this is visible to those who see the new value. */
void counter_add(struct counter *counter, uint32_t amount);

/* False where `timeout_ns`, which may be NO_DEADLINE, passed first. */
bool counter_wait(struct counter *counter, uint32_t target, int64_t timeout_ns);

/* For a thread in no hurry: sleeps at once, and may return early. */
void counter_sleep(struct counter *counter, uint32_t target, int64_t timeout_ns);
