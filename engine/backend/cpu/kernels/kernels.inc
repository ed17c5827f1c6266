/* The body of every kernel table. The including file defines:
 *
 *   KERNELS              the table's name
 *   LANES                floats in a vector
 *   TILE_VECTORS         the register tile's width; TILE_ROWS times this are its accumulators
 *   MULTIPLY_ADD         a * b + sum, on vectors
 *   MULTIPLY_ADD_PAIRS   optionally, the same on pairs of bfloat16, adding both products */
#include "engine/backend/cpu/kernels/kernels.h"

#include "engine/backend/cpu/kernels/vector.inc"

#include "engine/backend/cpu/kernels/linear.inc"
#include "engine/backend/cpu/kernels/rows.inc"

#include "engine/backend/cpu/kernels/attention.inc"
#include "engine/backend/cpu/kernels/ceilings.inc"

#define QUOTE(name) #name
#define NAME_OF(name) QUOTE(name)
#define JOIN(prefix, name) prefix##name
#define TABLE_OF(name) JOIN(kernels_, name)

const struct kernels TABLE_OF(KERNELS) = {
    .name = NAME_OF(KERNELS),
    .lanes = LANES,
#ifdef MULTIPLY_ADD_PAIRS
    .round_input = round_input,
#endif
    .multiply_panel = multiply_panel,
    .store_kv = store_kv,
    .attend = attend,
    .add_norm = add_norm,
    .argmax = argmax,
    .exponentiate = exponentiate,
    .stream = stream,
    .saturate = saturate,
};
