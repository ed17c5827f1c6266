#include <immintrin.h>

#define KERNELS avx2
#define LANES 8
#define TILE_VECTORS 2
#define MULTIPLY_ADD _mm256_fmadd_ps

#include "engine/backend/cpu/kernels/kernels.inc"
