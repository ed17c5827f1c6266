/* Loops that do nothing but read memory, or nothing but multiply and add. */

static float stream(const void *memory, int64_t bytes) {
    enum {
        CHAINS = 4
    };
    words bits[CHAINS] = {0};
    for (const floats *next = memory; bytes >= (int64_t)sizeof bits; bytes -= sizeof bits) {
        UNROLL
        for (size_t at = 0; at < sizeof bits; at += CACHE_LINE_BYTES) {
            __builtin_prefetch((const char *)next + STREAM_AHEAD_BYTES + at, 0, 2);
        }
        UNROLL
        for (int chain = 0; chain < CHAINS; chain++) {
            bits[chain] |= (words)load(next++);
        }
    }
    return sum_lanes((floats)(bits[0] | bits[1] | bits[2] | bits[3]));
}

#ifdef MULTIPLY_ADD_PAIRS
#define FASTEST_MULTIPLY_ADD MULTIPLY_ADD_PAIRS
#else
#define FASTEST_MULTIPLY_ADD MULTIPLY_ADD
#endif

static float saturate(int64_t flops) {
    enum {
        ROUND_FLOPS = 2 * TILE_ROWS * TILE_VECTORS * sizeof(floats) / sizeof(bf16_input)
    };
    floats sums[TILE_ROWS][TILE_VECTORS];
    UNROLL
    for (int row = 0; row < TILE_ROWS; row++) {
        UNROLL
        for (int vector = 0; vector < TILE_VECTORS; vector++) {
            sums[row][vector] = splat(row * TILE_VECTORS + vector);
        }
    }
    floats factor = splat(1.0f / flops);
    for (; flops > 0; flops -= ROUND_FLOPS) {
        UNROLL
        for (int row = 0; row < TILE_ROWS; row++) {
            UNROLL
            for (int vector = 0; vector < TILE_VECTORS; vector++) {
                sums[row][vector] =
                    FASTEST_MULTIPLY_ADD(sums[row][vector], factor, sums[row][vector]);
            }
        }
    }
    floats total = splat(0);
    UNROLL
    for (int row = 0; row < TILE_ROWS; row++) {
        UNROLL
        for (int vector = 0; vector < TILE_VECTORS; vector++) {
            total += sums[row][vector];
        }
    }
    return sum_lanes(total);
}
