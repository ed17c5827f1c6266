/* Rows times one packed panel of weights, whatever their type: the walk over register tiles, and
 * the epilogue. Each output is the sum over its inputs in their order. */

enum {
    PANEL_WIDTH = PANEL_VECTORS * LANES,
    /* Blocks are taken in stretches whose weights stay in L1 while all the rows pass over them. */
    STRETCH_BYTES = 16 * 1024,
    /* So few rows leave registers for the panel's whole width, and read each weight once. */
    WIDE_ROWS = TILE_VECTORS == PANEL_VECTORS ? TILE_ROWS : 2,
    STREAM_AHEAD_BYTES = 2048,
};

/* One register tile over one stretch. */
struct tile {
    int32_t rows;
    bool wide;
    int32_t first_vector;
    int32_t blocks;
    const void *input;
    const void *weights;
    bool resume; /* add to `sums` instead of starting at zero */
    float *sums; /* [rows][PANEL_WIDTH], at the first vector */
    /* Meanwhile it fetches weights that are needed later: this many bytes for each block. */
    uintptr_t fetch;
    int64_t fetch_bytes;
};

/* Calls `function(rows, vectors, tile)` with the tile's shape as constants. */
#define WITH_CONSTANT_SHAPE(function, tile)                                                        \
    if (TILE_VECTORS == PANEL_VECTORS || !(tile)->wide) {                                          \
        WITH_CONSTANT_ROWS((tile)->rows, function, TILE_VECTORS, tile)                             \
    } else if ((tile)->rows == 1) {                                                                \
        function(1, PANEL_VECTORS, tile);                                                          \
    } else {                                                                                       \
        function(2, PANEL_VECTORS, tile);                                                          \
    }

INLINE void fetch_vectors(uintptr_t address, int vectors) {
    UNROLL
    for (size_t at = 0; at < vectors * sizeof(floats); at += CACHE_LINE_BYTES) {
        __builtin_prefetch((const char *)address + at, 0, 2); /* NOLINT(*-int-to-ptr) */
    }
}

struct product_type {
    int64_t input_block_bytes;
    int64_t weight_block_bytes;
    void (*multiply_tile)(const struct tile *tile);
};

/* All the rows over one stretch. Between them the tiles fetch the next stretch, so that memory is
 * busy all the time and not only during the first. */
INLINE void multiply_stretch(struct product_type type, const struct panel_product *product,
                             const int32_t *tile_rows, int32_t first_block, int32_t blocks,
                             float *sums) {
    bool wide = product->rows <= WIDE_ROWS;
    int32_t vectors = wide ? PANEL_VECTORS : TILE_VECTORS;
    int32_t tiles = product->end_tile - product->first_tile;
    const char *weights = product->weights + first_block * type.weight_block_bytes;
    struct tile tile = {
        .wide = wide,
        .blocks = blocks,
        .weights = weights,
        .resume = first_block > 0,
        .fetch =
            (uintptr_t)weights + (wide ? STREAM_AHEAD_BYTES : blocks * type.weight_block_bytes),
        .fetch_bytes = divide_up(type.weight_block_bytes * vectors / PANEL_VECTORS, tiles),
    };
    for (int32_t index = 0; index < tiles; index++) {
        int64_t block = (int64_t)(product->first_tile + index) * product->blocks + first_block;
        tile.rows = tile_rows[index + 1] - tile_rows[index];
        tile.input = product->input + block * TILE_ROWS * type.input_block_bytes;
        for (tile.first_vector = 0; tile.first_vector < PANEL_VECTORS;
             tile.first_vector += vectors) {
            tile.sums =
                sums + (tile_rows[index] - tile_rows[0]) * PANEL_WIDTH + tile.first_vector * LANES;
            type.multiply_tile(&tile);
            tile.fetch += blocks * tile.fetch_bytes;
        }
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

/* A panel's outputs are a line or two in each row, which the hardware does not foresee. */
INLINE void fetch_outputs(const struct panel_product *product, int32_t first_row, int32_t end_row) {
    for (int32_t row = first_row; row < end_row; row++) {
        for (size_t at = 0; at < product->columns * sizeof(float); at += CACHE_LINE_BYTES) {
            __builtin_prefetch((char *)(product->output + row * product->output_stride) + at, 1, 2);
        }
    }
}

INLINE void multiply_panel(struct product_type type, const struct panel_product *product) {
    _Alignas(CACHE_LINE_BYTES) float sums[PANEL_MAX_TILES * TILE_ROWS * PANEL_WIDTH];
    int32_t tile_rows[PANEL_MAX_TILES + 1] = {0};
    int32_t tiles = product->end_tile - product->first_tile;
    for (int32_t index = 0; index <= tiles; index++) {
        tile_rows[index] = tile_first_row(product->first_tile + index, product->rows);
    }
    fetch_outputs(product, tile_rows[0], tile_rows[tiles]);
    int32_t blocks = product->blocks;
    int32_t stretch = blocks;
    if (product->rows > WIDE_ROWS) {
        stretch = divide_up(blocks, divide_up(blocks * type.weight_block_bytes, STRETCH_BYTES));
    }
    int32_t first = 0;
    do {
        multiply_stretch(type, product, tile_rows, first, min_i64(stretch, blocks - first), sums);
        first += stretch;
    } while (first < blocks);
    for (int32_t row = tile_rows[0]; row < tile_rows[tiles]; row++) {
        finish_row(product, sums + (row - tile_rows[0]) * PANEL_WIDTH,
                   product->output + row * product->output_stride);
    }
}
