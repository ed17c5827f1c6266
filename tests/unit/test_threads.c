/* What threads and processes share: the pool, the collectives and the event ring. */
#include "engine/backend/cpu/pool.h"
#include "engine/comm/shm.h"
#include "engine/trace/trace.h"
#include "tests/support/unit.h"

#include <pthread.h>
#include <string.h>

enum {
    RANKS = 3,
    LONGEST = 70001,
    MOST_TASKS = 40
};

static void *zeroed(size_t bytes) {
    void *memory = aligned_alloc(CACHE_LINE_BYTES, bytes);
    REQUIRE(memory, "out of memory");
    return memset(memory, 0, bytes);
}

static void count_run(const void *job, int32_t task, int32_t thread) {
    (void)thread;
    ((int32_t *)job)[task]++;
}

static void the_pool_runs_every_task_once(void **state) {
    (void)state;
    struct error error;
    struct pool *pool = pool_create(4, &error);
    for (int32_t round = 0; round < 20000; round++) {
        int32_t runs[MOST_TASKS] = {0};
        pool_run(pool, count_run, runs, round % MOST_TASKS);
        for (int32_t task = 0; task < MOST_TASKS; task++) {
            assert_int_equal(runs[task], task < round % MOST_TASKS);
        }
    }
    pool_destroy(pool);
}

/* Of such different sizes that the order of a sum shows in its bits. */
static float contribution(int32_t rank, int64_t index, int64_t count) {
    return (random_unit(count + rank, index) - 0.5) * (rank == 1 ? 1e4 : 1);
}

/* Returns NULL where every result is right. */
static void *run_collectives(void *argument) {
    struct shm_comm *comm = argument;
    const int64_t counts[] = {1, 576, 32768, LONGEST, 2};
    float *values = calloc((RANKS + 1) * LONGEST, sizeof *values);
    bool ok = values != NULL;
    for (size_t round = 0; ok && round < COUNT_OF(counts); round++) {
        int64_t count = counts[round];
        float *gathered = values + count;
        for (int64_t index = 0; index < count; index++) {
            values[index] = contribution(comm->rank, index, count);
        }
        struct error error;
        ok = shm_all_gather(comm, values, count, gathered, &error) &&
             shm_all_reduce(comm, values, count, &error);
        for (int64_t index = 0; index < count; index++) {
            float sum = 0;
            for (int32_t rank = 0; rank < RANKS; rank++) {
                sum += contribution(rank, index, count);
                ok = ok && gathered[rank * count + index] == contribution(rank, index, count);
            }
            ok = ok && values[index] == sum;
        }
    }
    free(values);
    return ok ? NULL : comm;
}

static void collectives_give_every_rank_the_sum_in_rank_order(void **state) {
    (void)state;
    void *ports = zeroed(shm_comm_bytes(RANKS));
    struct shm_comm comms[RANKS];
    pthread_t threads[RANKS];
    for (int32_t rank = 0; rank < RANKS; rank++) {
        comms[rank] = (struct shm_comm){ports, rank, RANKS, .timeout_ns = 60 * NS_PER_S};
        assert_int_equal(pthread_create(&threads[rank], NULL, run_collectives, &comms[rank]), 0);
    }
    for (int32_t rank = 0; rank < RANKS; rank++) {
        void *failed;
        pthread_join(threads[rank], &failed);
        assert_null(failed);
    }
    free(ports);
}

static void a_collective_names_the_peer_that_never_came(void **state) {
    (void)state;
    struct shm_comm comm = {zeroed(shm_comm_bytes(2)), 0, 2, .timeout_ns = 5 * NS_PER_MS};
    struct error error;
    assert_false(shm_all_reduce(&comm, &(float){1}, 1, &error));
    assert_non_null(strstr(error.message, "rank 1"));
    free(comm.ports);
}

enum {
    WRITTEN_EVENTS = 4 * TRACE_RING_EVENTS
};

static void *write_events(void *ring) {
    for (int64_t index = 0; index < WRITTEN_EVENTS; index++) {
        trace_open(ring, &(struct trace_event){.start_ns = index, .values = {index, index}});
        trace_close(ring, index);
    }
    return NULL;
}

static void a_lapped_reader_gets_whole_events_and_counts_the_rest(void **state) {
    (void)state;
    struct trace_ring *ring = zeroed(sizeof *ring);
    pthread_t writer;
    assert_int_equal(pthread_create(&writer, NULL, write_events, ring), 0);
    while (trace_position(ring) < 2 * TRACE_RING_EVENTS) {
        sched_yield();
    }
    struct trace_reader reader = {.ring = ring};
    for (int64_t seen = 0; reader.position < WRITTEN_EVENTS;) {
        struct trace_event events[256];
        size_t count = trace_read(&reader, trace_position(ring), events, COUNT_OF(events));
        for (size_t index = 0; index < count; index++, seen++) {
            int64_t expected = seen + reader.dropped;
            const struct trace_event *event = &events[index];
            assert_true(event->start_ns == expected && event->end_ns == expected &&
                        event->values[1] == expected);
        }
    }
    assert_in_range(reader.dropped, TRACE_RING_EVENTS, WRITTEN_EVENTS - TRACE_RING_EVENTS + 1);
    pthread_join(writer, NULL);
    free(ring);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(the_pool_runs_every_task_once),
        cmocka_unit_test(collectives_give_every_rank_the_sum_in_rank_order),
        cmocka_unit_test(a_collective_names_the_peer_that_never_came),
        cmocka_unit_test(a_lapped_reader_gets_whole_events_and_counts_the_rest),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
