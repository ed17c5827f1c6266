#include <immintrin.h>

#define KERNELS avx512
#define LANES 16
#define TILE_VECTORS 4
#define MULTIPLY_ADD _mm512_fmadd_ps

#include "engine/backend/cpu/kernels/kernels.inc"
