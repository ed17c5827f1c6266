/* NVTX ranges, for Nsight Systems, in the domain "rankscope". With no tool attached each call is a
 * test of one pointer; in a build that found no NVTX header it is nothing. For a rank's step loop.
 */
#pragma once

#include <stdint.h>

/* Each range carries a number as its payload: the step's, the layer's or the collective's. */
enum nvtx_range {
    NVTX_STEP,
    NVTX_LAYER,
    NVTX_ALL_REDUCE,
    NVTX_ALL_GATHER,
    NVTX_RANGE_COUNT
};

void nvtx_push(enum nvtx_range range, int64_t number);
void nvtx_pop(void);
