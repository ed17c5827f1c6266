/* Rows times one packed panel of weights. Each output is the sum over its inputs in their order. */

enum {
    PANEL_WIDTH = PANEL_VECTORS * LANES,
    PANEL_ROW_BYTES = PANEL_WIDTH * sizeof(bf16_pair),
    /* Inputs are taken in stretches whose weights stay in L1 while all the rows pass over them. */
    STRETCH_PAIRS = 24 * 1024 / PANEL_ROW_BYTES,
    /* So few rows leave registers for the panel's whole width, and read each weight once. */
    WIDE_ROWS = TILE_VECTORS == PANEL_VECTORS ? TILE_ROWS : 2,
    STREAM_AHEAD_BYTES = 2048,
};

#ifdef MULTIPLY_ADD_PAIRS
typedef uint16_t input_value;

static void round_input(const float *values, int64_t count, uint16_t *rounded) {
    for (int64_t index = 0; index < count; index++) {
        rounded[index] = bf16_from_float(values[index]);
    }
}
#else
typedef float input_value;
#endif

/* One register tile over one stretch of inputs. */
struct tile {
    const input_value *input;
    int64_t input_stride;
    const bf16_pair *weights;
    int32_t pairs;
    bool resume; /* add to `sums` instead of starting at zero */
    float *sums; /* [rows][PANEL_WIDTH] */
    /* Meanwhile it fetches weights that are needed later, moving on by this much for each pair. */
    uintptr_t fetch;
    int64_t fetch_step;
};

INLINE void multiply_pair(int rows, int vectors, const input_value *input, int64_t stride,
                          const bf16_pair *weights, floats sums[][PANEL_VECTORS]) {
#ifdef MULTIPLY_ADD_PAIRS
    UNROLL
    for (int row = 0; row < rows; row++) {
        bf16_pair pair;
        memcpy(&pair, input + row * stride, sizeof pair);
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
            floats value = splat(input[row * stride + half]);
            UNROLL
            for (int vector = 0; vector < vectors; vector++) {
                sums[row][vector] = MULTIPLY_ADD(value, columns[vector], sums[row][vector]);
            }
        }
    }
#endif
}

INLINE void multiply_tile_of(int rows, int vectors, const struct tile *tile) {
    floats sums[TILE_ROWS][PANEL_VECTORS];
    UNROLL
    for (int row = 0; row < rows; row++) {
        UNROLL
        for (int vector = 0; vector < vectors; vector++) {
            sums[row][vector] =
                tile->resume ? load(tile->sums + row * PANEL_WIDTH + vector * LANES) : splat(0);
        }
    }
    const input_value *input = tile->input;
    const bf16_pair *weights = tile->weights;
    const bf16_pair *end = weights + tile->pairs * PANEL_WIDTH;
    for (uintptr_t fetch = tile->fetch; weights < end; fetch += tile->fetch_step) {
        UNROLL
        for (size_t at = 0; at < vectors * sizeof(floats); at += CACHE_LINE_BYTES) {
            __builtin_prefetch((const char *)fetch + at, 0, 2); /* NOLINT(*-int-to-ptr) */
        }
        multiply_pair(rows, vectors, input, tile->input_stride, weights, sums);
        input += 2;
        weights += PANEL_WIDTH;
    }
    UNROLL
    for (int row = 0; row < rows; row++) {
        UNROLL
        for (int vector = 0; vector < vectors; vector++) {
            store(tile->sums + row * PANEL_WIDTH + vector * LANES, sums[row][vector]);
        }
    }
}

static __attribute__((noinline)) void multiply_tile(int rows, bool wide, const struct tile *tile) {
    if (TILE_VECTORS == PANEL_VECTORS || !wide) {
        WITH_CONSTANT_ROWS(rows, multiply_tile_of, TILE_VECTORS, tile)
    } else if (rows == 1) {
        multiply_tile_of(1, PANEL_VECTORS, tile);
    } else {
        multiply_tile_of(2, PANEL_VECTORS, tile);
    }
}

/* All the rows over one stretch, in tiles of nearly equal height. Between them the tiles fetch the
 * next stretch, so that memory is busy all the time and not only during the first. */
static void multiply_stretch(const struct panel_product *product, int32_t first_pair, int32_t pairs,
                             float *sums) {
    bool wide = product->rows <= WIDE_ROWS;
    int32_t tile_width = (wide ? PANEL_VECTORS : TILE_VECTORS) * LANES;
    int32_t tiles_left = divide_up(product->rows, TILE_ROWS);
    const bf16_pair *weights = product->weights + (int64_t)first_pair * PANEL_WIDTH;
    struct tile tile = {
        .input_stride = product->inputs,
        .pairs = pairs,
        .resume = first_pair > 0,
        .fetch = (uintptr_t)weights + (wide ? STREAM_AHEAD_BYTES : pairs * PANEL_ROW_BYTES),
        .fetch_step = divide_up(tile_width * sizeof(bf16_pair), tiles_left),
    };
    for (int64_t row = 0; row < product->rows; tiles_left--) {
        int32_t rows = divide_up(product->rows - row, tiles_left);
        tile.input = (const input_value *)product->input + row * product->inputs + 2 * first_pair;
        for (int32_t column = 0; column < PANEL_WIDTH; column += tile_width) {
            tile.weights = weights + column;
            tile.sums = sums + row * PANEL_WIDTH + column;
            multiply_tile(rows, wide, &tile);
            tile.fetch += pairs * tile.fetch_step;
        }
        row += rows;
    }
}

INLINE floats times_sigmoid(floats value, floats argument) {
    return value / (1 + exponential(-argument));
}

INLINE floats load_biased(const float *sums, const float *bias, int32_t column) {
    return bias ? load(sums + column) + load(bias + column) : load(sums + column);
}

INLINE void finish_row(const struct panel_product *product, const float *sums, float *output) {
    for (int32_t column = 0; column < product->columns; column += LANES) {
        floats x = load_biased(sums, product->bias, column);
        if (product->activation == ACTIVATION_GATED_SILU) {
            x = times_sigmoid(x, x) * load_biased(sums, product->bias, column + PANEL_WIDTH / 2);
        } else if (product->activation == ACTIVATION_GELU) {
            /* The tanh form: (1 + tanh(u)) / 2 is sigmoid(2u). */
            x = times_sigmoid(x, (float)(M_2_SQRTPI * M_SQRT2) * (x + 0.044715f * x * x * x));
        }
        store_up_to(output + column, product->columns - column, x);
    }
}

static void multiply_panel(const struct panel_product *product) {
    _Alignas(CACHE_LINE_BYTES) float sums[PANEL_MAX_ROWS * PANEL_WIDTH];
    int32_t pairs = product->inputs / 2;
    int32_t stretch =
        product->rows <= WIDE_ROWS ? pairs : divide_up(pairs, divide_up(pairs, STRETCH_PAIRS));
    int32_t first = 0;
    do {
        multiply_stretch(product, first, min_i64(stretch, pairs - first), sums);
        first += stretch;
    } while (first < pairs);
    for (int32_t row = 0; row < product->rows; row++) {
        finish_row(product, sums + row * PANEL_WIDTH,
                   product->output + row * product->output_stride);
    }
}
