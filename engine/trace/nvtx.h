/* NVTX ranges, for Nsight Systems. With no tool attached each call is a test of one pointer. For a
 * rank's step loop. */
#pragma once

#include <stdint.h>

#define NVTX_DOMAIN "rankscope"
#define NVTX_CAPTURE_RANGE "profile"
#define NVTX_TOOL_VARIABLE "NVTX_INJECTION64_PATH" /* set in a process that a tool runs */

/* Each range carries a number as its payload: the first step's, the step's, the layer's or the
 * collective's. */
enum nvtx_range {
    NVTX_CAPTURE, /* from a profile's start to its stop */
    NVTX_STEP,
    NVTX_LAYER,
    NVTX_ALL_REDUCE,
    NVTX_ALL_GATHER,
    NVTX_RANGE_COUNT
};

/* Once, before the others. */
void nvtx_attach(void);

void nvtx_push(enum nvtx_range range, int64_t number);
void nvtx_pop(void);
