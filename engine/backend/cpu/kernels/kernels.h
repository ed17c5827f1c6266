/* The CPU's inner loops, as one table for each instruction set. All are built from the same source
 * (kernels.inc) at a different vector width, and picked at run time.
 *
 * Every output is summed in an order that depends only on its own indices, never on how many rows
 * are computed with it. That is what makes a request's result independent of its batch. */
#pragma once

#include "engine/base/error.h"
#include "engine/model/config.h"

#include <math.h>
#include <stddef.h>

enum {
    TILE_ROWS = 6,        /* of the register tile */
    PANEL_MAX_TILES = 16, /* of one multiply_panel */
    PANEL_VECTORS = 4,    /* a panel's width; a gated one has two of gates, then two of values */
    BLOCK_INPUTS = 64,    /* products go by blocks, padded with zeros; int8 has a scale for each */
    MAX_LANES = 16,
    KV_TILE_TOKENS = 16, /* blocks are made of whole tiles */
    SEGMENT_TOKENS = 256,
};

/* Weights are held as pairs of bfloat16, the first in the low half. One shift or mask makes floats
 * of a vector of them, and AVX-512 BF16 multiplies them as they are. */
typedef uint32_t bf16_pair;

/* A product's rows are divided into tiles of nearly equal height. This is where one starts. */
static inline int32_t tile_first_row(int32_t tile, int32_t rows) {
    return (int64_t)tile * rows / divide_up(rows, TILE_ROWS);
}

/* Some tiles of a product's rows, times one panel of its weights. */
struct panel_product {
    const char *input; /* [tiles][blocks][TILE_ROWS][input_block_bytes] */
    int32_t rows;      /* of the whole product */
    int32_t first_tile;
    int32_t end_tile;
    int32_t blocks;
    const char *weights; /* [blocks][weight_block_bytes] */
    const float *bias;   /* [panel width], or NULL */
    enum activation activation;
    float *output; /* the panel's first column in row 0 */
    int64_t output_stride;
    int32_t columns; /* to store */
};

/* How matrices of one type of weight are laid out and multiplied. */
struct product_kernels {
    int32_t input_block_bytes;  /* of one row */
    int32_t weight_block_bytes; /* of a panel's whole width */
    /* Each converts BLOCK_INPUTS values of one row or column. */
    void (*pack_input)(const float *values, void *block);
    void (*pack_weights)(const uint16_t *values, int32_t column, void *block);
    void (*unpack_weights)(const void *block, int32_t column, float *values);
    void (*multiply_panel)(const struct panel_product *product);
    /* Only multiplies and adds, to measure the peak. Its result means nothing. */
    float (*saturate)(int64_t flops);
};

/* One KV head of one sequence in one layer. A tile is its keys, [head_size / 2][tile tokens] pairs,
 * then its values, [value groups][tile tokens][lanes] pairs, of elements i and i + lanes. */
struct kv_head {
    bf16_pair *base;
    const int32_t *blocks;
    int64_t block_stride; /* in pairs */
    int32_t tiles_per_block;
    int32_t head_size;
};

/* Up to SEGMENT_TOKENS of a head's tokens, from a multiple of that on. */
struct kv_segment {
    struct kv_head head;
    int32_t first;
    int32_t length;
};

/* Up to TILE_ROWS queries of one KV head, in rising order of position. */
struct attention_tile {
    int32_t rows;
    int32_t positions[TILE_ROWS];
    int32_t oldest[TILE_ROWS]; /* the first position that each sees */
    float queries[TILE_ROWS][MAX_HEAD_SIZE];
};

/* What a query has of some tokens, as floats: its largest score, which is minus infinity where it
 * sees none of them; the sum of its weights, relative to that; and of each element of the values.
 */
enum {
    SUM_LARGEST,
    SUM_WEIGHT,
    SUM_VALUES
};

struct row_norm {
    int32_t width;
    bool centre; /* subtract the mean */
    float epsilon;
    const float *scale;
    const float *shift; /* or NULL */
};

struct kernels {
    const char *name;
    int32_t lanes;
    struct product_kernels bf16;
    struct product_kernels int8;
    void (*store_kv)(const struct kv_head *head, int32_t position, const float *key,
                     const float *value);
    /* Writes sums[rows][SUM_VALUES + head_size], and meanwhile fetches the keys of `following`. */
    void (*attend)(const struct attention_tile *tile, const struct kv_segment *segment,
                   const struct kv_segment *following, float *sums);
    void (*add_norm)(const struct row_norm *norm, float *residual, const float *addend,
                     float *output);
    /* The first of the largest values; 0 where none is comparable. */
    int32_t (*argmax)(const float *values, int32_t count);
    /* results = exp((values - max) * scale); returns their sum. */
    float (*exponentiate)(const float *values, int32_t count, float max, float scale,
                          float *results);
    /* The sum, or the number, of the values that reach `least`, which is positive. */
    float (*tally)(const float *values, int32_t count, float least, bool by_weight);

    /* Only reads, to measure the bandwidth. Its result means nothing. */
    float (*stream)(const void *memory, int64_t bytes);
};

static inline int64_t kv_tile_pairs(int32_t head_size, int32_t lanes) {
    return (head_size + round_up(head_size, 2 * lanes)) / 2 * KV_TILE_TOKENS;
}

static inline float attention_scale(int32_t head_size) {
    return 1 / sqrtf(head_size);
}

/* `name` is a table's, or "auto" for the fastest that this CPU runs. */
MUST_CHECK const struct kernels *kernels_select(const char *name, struct error *error);
