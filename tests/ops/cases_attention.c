/* Rotation, the paged cache and attention together: three sequences are fed in the chunks that a
 * case lists, into blocks that an earlier sequence left full of NaN. */
#include "engine/base/bfloat16.h"
#include "tests/ops/rig.h"

#include <math.h>

enum {
    SEQUENCES = 3,
    STEPS = 5,
    LAYER = 1
};

/* A rotated key that lies near the middle between two bfloat16 values may round either way. */
static const double ROTATED_TOLERANCE = 5e-4;
static const float HEAD_NORM_EPSILON = 0.125f; /* large enough to be missed */

static const struct attention_case {
    int32_t heads, kv_heads, head_size, block_size;
    int32_t window;
    bool rotates, head_norms;
    int32_t chunks[STEPS][SEQUENCES];
} CASES[] = {
    {3, 1, 64, 16, 0, true, false, {{1, 17, 40}, {1, 1, 9}, {30, 1, 1}, {1, 1, 1}}},
    {2, 2, 64, 32, 0, false, false, {{33, 0, 15}, {1, 64, 1}, {1, 1, 1}}},
    {8, 2, 128, 64, 0, true, true, {{20, 3, 0}, {1, 1, 5}}},
    {5, 1, 64, 16, 0, true, false, {{190, 2, 0}, {100, 1, 0}, {1, 1, 1}}},
    {7, 1, 24, 48, 0, true, true, {{50, 7, 1}, {1, 1, 1}}},
    {2, 1, 96, 16, 0, true, false, {{70, 2, 0}, {1, 1, 0}}},
    {1, 1, 2, 16, 0, false, false, {{18, 1, 0}, {1, 1, 0}}},
    {2, 1, 64, 16, 37, true, true, {{150, 36, 3}, {1, 1, 40}, {70, 1, 1}, {1, 1, 1}}},
    {1, 1, 128, 32, 32, true, false, {{63, 100, 1}, {1, 60, 1}, {1, 1, 1}}},
    {1, 1, 64, 16, 1, false, false, {{40, 2, 0}, {1, 1, 0}}},
    {1, 1, 64, 48, 100, true, false, {{190, 2, 0}, {80, 1, 0}, {120, 0, 0}, {1, 1, 0}}},
};

struct bench {
    const struct attention_case *c;
    struct rig *rig;
    int32_t width; /* of a row of qkv */
    float frequencies[MAX_HEAD_SIZE / 2];
    float norm_scales[2][MAX_HEAD_SIZE]; /* of queries, and of keys */
    struct head_norms norms;
    struct rig_buffer *qkv;
    struct rig_buffer *output;
};

static float input_at(int32_t sequence, int32_t position, int32_t column) {
    double value = 2 * random_unit(sequence * RIG_LENGTH + position, column) - 1;
    return bf16_to_float(bf16_from_float(2 * value));
}

/* A query head or a key head, normalised and rotated. */
static void prepare_head(const struct bench *bench, int32_t sequence, int32_t position,
                         int32_t head, double values[MAX_HEAD_SIZE]) {
    const struct attention_case *c = bench->c;
    double squares = 0;
    for (int32_t element = 0; element < c->head_size; element++) {
        values[element] = input_at(sequence, position, head * c->head_size + element);
        squares += values[element] * values[element];
    }
    for (int32_t element = 0; c->head_norms && element < c->head_size; element++) {
        values[element] *= bench->norm_scales[head >= c->heads][element] /
                           sqrt(squares / c->head_size + HEAD_NORM_EPSILON);
    }
    int32_t half = c->head_size / 2;
    for (int32_t pair = 0; c->rotates && pair < half; pair++) {
        double angle = (float)position * bench->frequencies[pair];
        double x = values[pair];
        double y = values[half + pair];
        values[pair] = x * cos(angle) - y * sin(angle);
        values[half + pair] = y * cos(angle) + x * sin(angle);
    }
}

/* [position][head_size], as the cache holds them. */
static float *stored_keys(const struct bench *bench, int32_t sequence, int32_t kv_head,
                          int32_t length) {
    int32_t size = bench->c->head_size;
    float *keys = calloc(length, size * sizeof *keys);
    REQUIRE(keys, "out of memory");
    for (int32_t position = 0; position < length; position++) {
        double key[MAX_HEAD_SIZE] = {0};
        prepare_head(bench, sequence, position, bench->c->heads + kv_head, key);
        for (int32_t element = 0; element < size; element++) {
            keys[position * size + element] = bf16_to_float(bf16_from_float(key[element]));
        }
    }
    return keys;
}

static void check_head(const struct bench *bench, int32_t sequence, int32_t position, int32_t head,
                       const float *keys, const float *output) {
    const struct attention_case *c = bench->c;
    int32_t value_column =
        (c->heads + c->kv_heads + head / (c->heads / c->kv_heads)) * c->head_size;
    double query[MAX_HEAD_SIZE] = {0};
    double sums[MAX_HEAD_SIZE] = {0};
    double total = 0;
    prepare_head(bench, sequence, position, head, query);
    int32_t oldest = c->window ? max_i64(position + 1 - c->window, 0) : 0;
    for (int32_t seen = oldest; seen <= position; seen++) {
        double score = 0;
        for (int32_t element = 0; element < c->head_size; element++) {
            score += query[element] * keys[seen * c->head_size + element];
        }
        double weight = exp(score / sqrt(c->head_size));
        total += weight;
        for (int32_t element = 0; element < c->head_size; element++) {
            sums[element] += weight * input_at(sequence, seen, value_column + element);
        }
    }
    double scale = 4 + (c->rotates ? ROTATED_TOLERANCE / bench->rig->device->tolerance : 0);
    for (int32_t element = 0; element < c->head_size; element++) {
        rig_expect(bench->rig, output[element], sums[element] / total, scale, position);
    }
}

static void run_step(const struct bench *bench) {
    struct rig *rig = bench->rig;
    rig_begin(rig);
    rig->ops->store_kv(rig->backend, LAYER, bench->qkv->device, &bench->norms);
    rig->ops->attention(rig->backend, LAYER, bench->qkv->device, bench->output->device);
    rig_finish(rig);
}

/* Returns the chunk's first row of output. */
static const float *add_chunk(const struct bench *bench, int32_t sequence, int32_t position,
                              int32_t rows) {
    int32_t first_row = rig_chunk(bench->rig, sequence, position, rows);
    for (int32_t index = 0; index < rows * bench->width; index++) {
        bench->qkv->host[first_row * bench->width + index] =
            input_at(sequence, position + index / bench->width, index % bench->width);
    }
    return bench->output->host + first_row * bench->output->device.width;
}

static void check_chunk(const struct bench *bench, int32_t sequence, int32_t position, int32_t rows,
                        const float *output) {
    const struct attention_case *c = bench->c;
    for (int32_t head = 0; head < c->heads; head++) {
        float *keys =
            stored_keys(bench, sequence, head / (c->heads / c->kv_heads), position + rows);
        for (int32_t row = 0; row < rows; row++) {
            check_head(bench, sequence, position + row, head, keys,
                       output + (row * c->heads + head) * c->head_size);
        }
        free(keys);
    }
}

/* The chunk's middle row again, as a decode. */
static void check_alone(const struct bench *bench, int32_t sequence, int32_t position, int32_t rows,
                        const float *output) {
    size_t row_bytes = bench->output->device.width * sizeof(float);
    float *batched = malloc(row_bytes);
    REQUIRE(batched, "out of memory");
    memcpy(batched, output + rows / 2 * bench->output->device.width, row_bytes);
    const float *alone = add_chunk(bench, sequence, position + rows / 2, 1);
    run_step(bench);
    assert_memory_equal(alone, batched, row_bytes);
    free(batched);
}

static void check_case(struct bench *bench) {
    int32_t lengths[SEQUENCES] = {0};
    for (int32_t sequence = 0; sequence < SEQUENCES; sequence++) {
        rig_chunk(bench->rig, sequence, 0, RIG_ROWS / SEQUENCES);
    }
    run_step(bench); /* qkv is still NaN */
    for (int32_t step = 0; step < STEPS && bench->c->chunks[step][0] > 0; step++) {
        const int32_t *rows = bench->c->chunks[step];
        const float *outputs[SEQUENCES] = {0};
        for (int32_t sequence = 0; sequence < SEQUENCES; sequence++) {
            outputs[sequence] = rows[sequence]
                                    ? add_chunk(bench, sequence, lengths[sequence], rows[sequence])
                                    : NULL;
        }
        run_step(bench);
        for (int32_t sequence = 0; sequence < SEQUENCES; sequence++) {
            if (outputs[sequence]) {
                check_chunk(bench, sequence, lengths[sequence], rows[sequence], outputs[sequence]);
            }
            lengths[sequence] += rows[sequence];
        }
        if (bench->rig->device->batch_invariant && outputs[0]) {
            check_alone(bench, 0, lengths[0] - rows[0], rows[0], outputs[0]);
        }
    }
}

static const float *load_scale(struct bench *bench, int32_t which) {
    struct rig *rig = bench->rig;
    float *values = bench->norm_scales[which];
    for (int32_t element = 0; element < bench->c->head_size; element++) {
        values[element] = 1 + input_at(SEQUENCES, which, element) / 4;
    }
    const float *scale =
        rig->ops->load_vector(rig->backend, values, bench->c->head_size, &rig->error);
    REQUIRE(scale, "%s", rig->error.message);
    return scale;
}

void case_attention(void **state) {
    const struct device_under_test *device = *state;
    for (const struct attention_case *c = CASES; c < CASES + COUNT_OF(CASES); c++) {
        if (device->takes_head_size && !device->takes_head_size(c->head_size)) {
            continue;
        }
        struct bench bench = {.c = c, .width = (c->heads + 2 * c->kv_heads) * c->head_size};
        for (int32_t pair = 0; pair < c->head_size / 2; pair++) {
            bench.frequencies[pair] = pow(1000, -2.0 * pair / c->head_size);
        }
        struct backend_shape shape = {.layer_count = LAYER + 1,
                                      .head_count = c->heads,
                                      .kv_head_count = c->kv_heads,
                                      .head_size = c->head_size,
                                      .window = c->window};
        bench.rig = rig_create(device, shape, c->block_size, c->rotates ? bench.frequencies : NULL);
        bench.qkv = rig_output(bench.rig, RIG_ROWS, bench.width, PRECISION_NATIVE);
        bench.output = rig_output(bench.rig, RIG_ROWS, c->heads * c->head_size, PRECISION_NATIVE);
        if (c->head_norms) {
            bench.norms = (struct head_norms){HEAD_NORM_EPSILON, load_scale(&bench, 0),
                                              load_scale(&bench, 1)};
        }
        check_case(&bench);
        rig_destroy(bench.rig);
    }
}
