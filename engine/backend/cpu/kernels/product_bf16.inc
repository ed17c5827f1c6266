/* Products with bfloat16 weights. Inputs stay floats, unless the CPU multiplies pairs of bfloat16.
 */

#ifdef MULTIPLY_ADD_PAIRS
typedef uint16_t bf16_input;
#define TO_BF16_INPUT bf16_from_float
#else
typedef float bf16_input;
#define TO_BF16_INPUT
#endif

enum {
    BLOCK_PAIRS = BLOCK_INPUTS / 2
};

struct bf16_inputs {
    bf16_input values[BLOCK_INPUTS];
};

struct bf16_weights {
    bf16_pair pairs[BLOCK_PAIRS][PANEL_WIDTH];
};

static void bf16_pack_input(const float *values, void *block) {
    struct bf16_inputs *inputs = block;
    for (int index = 0; index < BLOCK_INPUTS; index++) {
        inputs->values[index] = TO_BF16_INPUT(values[index]);
    }
}

static void bf16_pack_weights(const uint16_t *values, int32_t column, void *block) {
    struct bf16_weights *weights = block;
    for (int64_t pair = 0; pair < BLOCK_PAIRS; pair++) {
        memcpy(&weights->pairs[pair][column], values + 2 * pair, sizeof(bf16_pair));
    }
}

static void bf16_unpack_weights(const void *block, int32_t column, float *values) {
    const struct bf16_weights *weights = block;
    for (int index = 0; index < BLOCK_INPUTS; index++) {
        values[index] = bf16_to_float(weights->pairs[index / 2][column] >> 16 * (index % 2));
    }
}

/* `input` is in the tile's first row. */
INLINE void multiply_pair(int rows, int vectors, const bf16_input *input, const bf16_pair *weights,
                          floats sums[][PANEL_VECTORS]) {
#ifdef MULTIPLY_ADD_PAIRS
    UNROLL
    for (int row = 0; row < rows; row++) {
        bf16_pair pair;
        memcpy(&pair, input + row * BLOCK_INPUTS, sizeof pair);
        UNROLL
        for (int vector = 0; vector < vectors; vector++) {
            sums[row][vector] = MULTIPLY_ADD_PAIRS(
                (words){0} + pair, load(weights + vector * LANES), sums[row][vector]);
        }
    }
#else
    UNROLL
    for (int half = 0; half < 2; half++) {
        OPAQUE(weights); /* loading again is free; a register to keep the pairs in is not */
        floats columns[PANEL_VECTORS];
        UNROLL
        for (int vector = 0; vector < vectors; vector++) {
            columns[vector] = load_half(weights + vector * LANES, half);
        }
        UNROLL
        for (int row = 0; row < rows; row++) {
            floats value = splat(input[row * BLOCK_INPUTS + half]);
            UNROLL
            for (int vector = 0; vector < vectors; vector++) {
                ACCUMULATE(sums[row][vector], value, columns[vector]);
            }
        }
    }
#endif
}

INLINE void bf16_multiply_tile_of(int rows, int vectors, const struct tile *tile) {
    float *stored = tile->sums;
    floats sums[TILE_ROWS][PANEL_VECTORS];
    UNROLL
    for (int row = 0; row < rows; row++) {
        UNROLL
        for (int vector = 0; vector < vectors; vector++) {
            sums[row][vector] =
                tile->resume ? load(stored + row * PANEL_WIDTH + vector * LANES) : splat(0);
        }
    }
    const struct bf16_inputs *inputs = tile->input;
    const bf16_pair *weights = (const bf16_pair *)tile->weights + tile->first_vector * LANES;
    uintptr_t fetch = tile->fetch;
    int64_t fetch_step = divide_up(tile->fetch_bytes, BLOCK_PAIRS);
    for (int32_t block = 0; block < tile->blocks; block++, inputs += TILE_ROWS) {
        const bf16_input *input = (const bf16_input *)inputs;
        for (int pair = 0; pair < BLOCK_PAIRS; pair++) {
            fetch_vectors(fetch, vectors);
            multiply_pair(rows, vectors, input + 2 * pair, weights, sums);
            weights += PANEL_WIDTH;
            fetch += fetch_step;
        }
    }
    UNROLL
    for (int row = 0; row < rows; row++) {
        UNROLL
        for (int vector = 0; vector < vectors; vector++) {
            store(stored + row * PANEL_WIDTH + vector * LANES, sums[row][vector]);
        }
    }
}

static __attribute__((noinline)) void bf16_multiply_tile(const struct tile *tile) {
    WITH_CONSTANT_SHAPE(bf16_multiply_tile_of, tile)
}

static void bf16_multiply_panel(const struct panel_product *product) {
    multiply_panel((struct product_type){sizeof(struct bf16_inputs), sizeof(struct bf16_weights),
                                         bf16_multiply_tile},
                   product);
}
