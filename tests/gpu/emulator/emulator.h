/* What an emulated kernel's threads ask of the block that runs them. Each thread is a fiber.
 *
 * A warp runs as far ahead of the others as barriers allow, and a lane as far ahead of its warp as
 * collectives allow, so a missing barrier shows as a wrong result: with EMULATOR_ORDER unset or,
 * for a race the other way, with EMULATOR_ORDER=reverse. Shared memory starts as NaN, and
 * AddressSanitizer guards its end. The emulator knows nothing of time or of the memory model
 * between blocks, which run one after another. */
#pragma once

#include "tests/gpu/emulator/launch.h"

#include <stdbool.h>

#ifdef __cplusplus
extern "C" {
#endif

enum {
    EMULATOR_LANES = 32
};

struct emulator_index {
    uint32_t x;
};

/* Launches have one dimension. */
struct emulator_place {
    struct emulator_index thread, block, block_size, grid_size;
    void *shared;
};

/* Of the running thread. */
extern __thread struct emulator_place emulator_place;

/* All threads that have not returned must wait at the same line. */
void emulator_barrier(int line);

/* Runs once all the warp's lanes have brought their operands. */
typedef void emulator_collective(void *const operands[EMULATOR_LANES]);
void emulator_join_warp(emulator_collective *collective, void *operands);

/* A copy poisons its target at once, and arrives only when the thread waits for it. */
void emulator_copy_async(void *to, const void *from, bool reads);
void emulator_commit_copies(void);
void emulator_wait_for_copies(int pending_groups);

/* Aborts unless the 16 bytes at `pointer` are aligned and in the block's shared memory. */
void emulator_check_shared(const void *pointer);

/* --- The collectives (warp.c), and each lane's operands */

struct emulator_shuffle {
    uint64_t value;
    uint32_t source_lane;
    uint64_t result;
};

struct emulator_matrices {
    const uint16_t *row;
    uint32_t *pairs;
};

struct emulator_product {
    float *sums;
    const uint32_t *a;
    uint32_t b[2];
};

emulator_collective emulator_sync_warp, emulator_shuffle_values, emulator_load_matrices,
    emulator_load_transposed, emulator_multiply_add;

#ifdef __cplusplus
}
#endif
