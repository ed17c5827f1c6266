/* Collectives through memory that the ranks of a host all map. Between hosts, relays copy each
 * rank's pieces to the memory of the others.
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
    uint32_t exchanges; /* the number of the newest */
};

size_t shm_comm_bytes(int32_t rank_count);

/* Both fail, naming it, where a peer does not arrive within the timeout. */
MUST_CHECK bool shm_all_reduce(struct shm_comm *comm, float *values, int64_t count,
                               struct error *error);

/* `gathered` is [rank_count][count]. */
MUST_CHECK bool shm_all_gather(struct shm_comm *comm, const float *values, int64_t count,
                               float *gathered, struct error *error);

/* For a relay. A rank's piece in an exchange, which count from 1; NULL until it has arrived. */
const float *shm_peek(const struct shm_port *ports, int32_t rank, uint32_t exchange,
                      int64_t *count);

/* Shows a rank's piece in its next exchange, and returns the number of that. */
uint32_t shm_arrive(struct shm_port *ports, int32_t rank, const float *values, int64_t count);
