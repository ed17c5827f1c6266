/* Prints this machine's memory bandwidth and peak arithmetic as JSON, on all the cores that it may
 * use. Each is the best of several passes. The optional argument is a --cpu-isa. */
#include "engine/backend/cpu/arena.h"
#include "engine/backend/cpu/kernels/kernels.h"
#include "engine/backend/cpu/pool.h"
#include "engine/base/clock.h"
#include "engine/base/host.h"

#include <math.h>
#include <stdio.h>
#include <string.h>

enum {
    PASSES = 5,
    TASKS_PER_THREAD = 64,
    TASK_FLOPS = 100 * 1000 * 1000
};
static const int64_t STREAM_BYTES = INT64_C(1) << 30; /* far past any cache */

struct job {
    const struct kernels *kernels;
    char *memory;
    int64_t task_bytes;
};

static void fill_task(const void *argument, int32_t task, int32_t thread) {
    const struct job *job = argument;
    memset(job->memory + task * job->task_bytes, 1 + thread, job->task_bytes);
}

static void stream_task(const void *argument, int32_t task, int32_t thread) {
    (void)thread;
    const struct job *job = argument;
    job->kernels->stream(job->memory + task * job->task_bytes, job->task_bytes);
}

static void saturate_task(const void *argument, int32_t task, int32_t thread) {
    (void)task;
    (void)thread;
    ((const struct job *)argument)->kernels->saturate(TASK_FLOPS);
}

static double tasks_per_second(struct pool *pool, pool_task *function, const struct job *job,
                               int32_t tasks) {
    double best = 0;
    for (int pass = 0; pass < PASSES; pass++) {
        int64_t start_ns = clock_now_ns();
        pool_run(pool, function, job, tasks);
        best = fmax(best, (double)tasks * NS_PER_S / (clock_now_ns() - start_ns));
    }
    return best;
}

int main(int argc, char **argv) {
    struct error error;
    struct arena arena = {0};
    int32_t threads = host_core_count();
    int32_t tasks = threads * TASKS_PER_THREAD;
    struct job job = {
        .kernels = kernels_select(argc > 1 ? argv[1] : "auto", &error),
        .memory = arena_allocate(&arena, STREAM_BYTES, &error),
        .task_bytes = STREAM_BYTES / tasks / 4096 * 4096,
    };
    struct pool *pool = job.kernels && job.memory ? pool_create(threads, &error) : NULL;
    if (!pool) {
        fprintf(stderr, "%s\n", error.message);
        return 1;
    }
    pool_run(pool, fill_task, &job, tasks);
    double bandwidth = tasks_per_second(pool, stream_task, &job, tasks) * job.task_bytes;
    double peak = tasks_per_second(pool, saturate_task, &job, tasks) * TASK_FLOPS;
    printf("{\"isa\": \"%s\", \"threads\": %d, \"bytes_per_s\": %.4g, \"flops_per_s\": %.4g}\n",
           job.kernels->name, threads, bandwidth, peak);
    pool_destroy(pool);
    arena_free(&arena);
    return 0;
}
