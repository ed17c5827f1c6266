/* Vectors of LANES floats, on the compiler's vector extensions. */
#include "engine/base/bfloat16.h"

#include <float.h>
#include <math.h>
#include <string.h>

#define INLINE static inline __attribute__((always_inline))
#define UNROLL _Pragma("GCC unroll 24")
#define NO_UNROLL _Pragma("GCC unroll 1")

/* Hides a value's origin, so that the compiler neither keeps what it loaded through it in a
 * register nor folds arithmetic on it. */
#define OPAQUE(value) __asm__ volatile("" : "+r"(value))

#ifndef ACCUMULATE
#define ACCUMULATE(sum, a, b) ((sum) = MULTIPLY_ADD(a, b, sum))
#endif

/* Calls `function(rows, ...)` with `rows` as a constant, so that its sums stay in registers. */
#define WITH_CONSTANT_ROWS(rows, function, ...)                                                    \
    switch (rows) {                                                                                \
    case 1:                                                                                        \
        function(1, __VA_ARGS__);                                                                  \
        break;                                                                                     \
    case 2:                                                                                        \
        function(2, __VA_ARGS__);                                                                  \
        break;                                                                                     \
    case 3:                                                                                        \
        function(3, __VA_ARGS__);                                                                  \
        break;                                                                                     \
    case 4:                                                                                        \
        function(4, __VA_ARGS__);                                                                  \
        break;                                                                                     \
    case 5:                                                                                        \
        function(5, __VA_ARGS__);                                                                  \
        break;                                                                                     \
    default:                                                                                       \
        function(TILE_ROWS, __VA_ARGS__);                                                          \
    }

typedef float floats __attribute__((vector_size(LANES * sizeof(float))));
typedef uint32_t words __attribute__((vector_size(LANES * sizeof(float))));
typedef int32_t integers __attribute__((vector_size(LANES * sizeof(float))));
typedef float unaligned_floats __attribute__((vector_size(sizeof(floats)), aligned(4), may_alias));

INLINE floats load(const void *memory) {
    return *(const unaligned_floats *)memory;
}

INLINE void store(float *memory, floats values) {
    *(unaligned_floats *)memory = values;
}

INLINE floats splat(float value) {
    return value - (floats){0};
}

/* The last vector of a run: lanes from `count` on are `filler`, and are not read or written. */
INLINE floats load_up_to(const float *memory, int32_t count, float filler) {
    if (count >= LANES) {
        return load(memory);
    }
    floats values = splat(filler);
    memcpy(&values, memory, count * sizeof(float));
    return values;
}

INLINE void store_up_to(float *memory, int32_t count, floats values) {
    if (count >= LANES) {
        store(memory, values);
    } else if (count > 0) {
        memcpy(memory, &values, count * sizeof(float));
    }
}

/* A constant that is loaded where it is used, since a full tile has no register to keep it in. */
union constant {
    uint32_t lanes[LANES];
    words vector;
};

INLINE words reloaded(const volatile union constant *constant) {
    return constant->vector;
}

/* The first (0) or second (1) halves of a vector of pairs. */
INLINE floats load_half(const bf16_pair *pairs, int half) {
    static const union constant second = {{[0 ... LANES - 1] = 0xffff0000}};
    words bits = (words)load(pairs);
    return (floats)(half == 0 ? bits << 16 : bits & reloaded(&second));
}

INLINE floats choose(words mask, floats if_set, floats if_clear) {
    return (floats)((mask & (words)if_set) | (~mask & (words)if_clear));
}

INLINE float sum_lanes(floats values) {
    UNROLL
    for (int width = LANES / 2; width > 0; width /= 2) {
        UNROLL
        for (int lane = 0; lane < width; lane++) {
            values[lane] += values[lane + width];
        }
    }
    return values[0];
}

/* exp(x) = 2^n exp(r), with r within ln(2) / 2 and its series to the sixth power. The relative
 * error is about 2e-7. Below -87, which is near the least normal float, the result is exactly 0. */
INLINE floats exponential(floats x) {
    const float rounder = 0x1.8p23f;   /* adding it leaves the nearest integer in the low bits */
    const float ln2_head = 0x1.63p-1f; /* short, so that n times it is exact */
    const float ln2_tail = M_LN2 - ln2_head;
    x = choose((words)(x > 88), splat(88), x);
    floats shifted = MULTIPLY_ADD(x, splat(M_LOG2E), splat(rounder));
    floats n = shifted - rounder;
    floats r = MULTIPLY_ADD(n, splat(-ln2_tail), MULTIPLY_ADD(n, splat(-ln2_head), x));
    const float series[] = {1.0f / 120, 1.0f / 24, 1.0f / 6, 1.0f / 2, 1, 1};
    floats sum = splat(1.0f / 720);
    UNROLL
    for (size_t term = 0; term < COUNT_OF(series); term++) {
        sum = MULTIPLY_ADD(sum, r, splat(series[term]));
    }
    return (floats)(((words)sum + ((words)shifted << 23)) & (words)(x >= -87));
}
