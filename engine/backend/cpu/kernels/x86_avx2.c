#include <immintrin.h>

#define KERNELS avx2
#define LANES 8
#define TILE_VECTORS 2
#define MULTIPLY_ADD _mm256_fmadd_ps

/* A tile fills all 16 registers. Unless each sum is updated in place, and constants stay in memory,
 * the compiler spills, which costs a third of the speed. */
#define ACCUMULATE(sum, a, b)                                                                      \
    __asm__ volatile("vfmadd231ps %2, %1, %0" : "+x"(sum) : "x"(a), "x"(b))

static const __v16hi ONES = {1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1};

#define ACCUMULATE_QUADS(sum, weights, levels)                                                     \
    __asm__ volatile("vpmaddubsw %2, %1, %%ymm15\n\t"                                              \
                     "vpmaddwd %3, %%ymm15, %%ymm15\n\t"                                           \
                     "vpaddd %%ymm15, %0, %0"                                                      \
                     : "+x"(sum)                                                                   \
                     : "x"(weights), "x"(levels), "m"(ONES)                                        \
                     : "xmm15")

#include "engine/backend/cpu/kernels/kernels.inc"
