/* The threads of one rank. The thread that makes a pool is its thread 0, and alone may run jobs.
 *
 * Each thread starts on its own run of a job's tasks, so that it streams through adjacent memory,
 * and then takes tasks from the far end of the others' runs. A job ends when its tasks do, not when
 * every thread has checked in: a thread that the front has preempted holds up one task at most. */
#pragma once

#include "engine/base/error.h"

struct pool;

typedef void pool_task(const void *job, int32_t task, int32_t thread);

MUST_CHECK struct pool *pool_create(int32_t thread_count, struct error *error);
void pool_destroy(struct pool *pool);

/* Runs tasks 0 to `task_count` - 1, and returns when all are done. */
void pool_run(struct pool *pool, pool_task *function, const void *job, int32_t task_count);

/* Where a thread starts in a job of `task_count` tasks. */
int32_t pool_first_task(const struct pool *pool, int32_t thread, int32_t task_count);

/* `count` runs of memory, `stride` bytes apart. */
struct pool_runs {
    const char *memory;
    int64_t bytes;
    int64_t stride;
    int32_t count;
};

/* From a task, for its own thread: what to fetch into the cache whenever it has to wait. */
void pool_expect(struct pool *pool, int32_t thread, struct pool_runs runs);
