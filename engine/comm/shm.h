/* Collectives between the ranks of one host, through memory that they all map.
 *
 * Every rank must make the same calls in the same order. Sums are taken in fp32 in rank order, so
 * each rank gets the same bits. One thread of a rank owns its end. */
#pragma once

#include "engine/base/error.h"

#include <stddef.h>

struct shm_comm {
    struct shm_port *ports; /* shm_comm_bytes() of shared memory, zeroed at first */
    int32_t rank;
    int32_t rank_count;
    int64_t timeout_ns;
    uint32_t exchanges; /* 0 at first */
};

size_t shm_comm_bytes(int32_t rank_count);

/* Both fail, naming it, where a peer does not arrive within the timeout. */
MUST_CHECK bool shm_all_reduce(struct shm_comm *comm, float *values, int64_t count,
                               struct error *error);

/* `gathered` is [rank_count][count]. */
MUST_CHECK bool shm_all_gather(struct shm_comm *comm, const float *values, int64_t count,
                               float *gathered, struct error *error);
