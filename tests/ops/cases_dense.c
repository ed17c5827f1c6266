/* Products, embeddings and norms. */
#include "engine/base/bfloat16.h"
#include "tests/ops/rig.h"

#include <math.h>

/* A matrix's weights and biases are a function of their place. */
static float weight_at(const struct matrix_source *source, int64_t row, int64_t column) {
    double value = 2 * random_unit(source->outputs, row * source->inputs + column) - 1;
    return bf16_to_float(bf16_from_float(value * 3 / sqrt(source->inputs)));
}

static void read_row(const void *context, int32_t row, uint16_t *values) {
    const struct matrix_source *source = context;
    for (int32_t column = 0; column < source->inputs; column++) {
        values[column] = bf16_from_float(weight_at(source, row, column));
    }
}

static struct matrix load(struct rig *rig, struct matrix_source *source) {
    struct matrix matrix;
    source->read_row = read_row;
    source->context = source;
    REQUIRE(rig->ops->load_matrix(rig->backend, source, &matrix, &rig->error), "%s",
            rig->error.message);
    return matrix;
}

/* Adds the size of its terms to `scale`. */
static double dot(const struct matrix_source *source, int32_t row, const float *input,
                  double *scale) {
    double sum = source->bias ? source->bias[row] : 0;
    double squares = 1;
    for (int32_t column = 0; column < source->inputs; column++) {
        double term = (double)input[column] * weight_at(source, row, column);
        sum += term;
        squares += term * term;
    }
    *scale *= sqrt(squares) + fabs(sum);
    return sum;
}

static double expected_output(const struct matrix_source *source, int32_t column,
                              const float *input, double *scale) {
    *scale = 1;
    double x = dot(source, column, input, scale);
    if (source->activation == ACTIVATION_GATED_SILU) {
        return x / (1 + exp(-x)) * dot(source, source->outputs + column, input, scale);
    }
    if (source->activation == ACTIVATION_GELU) {
        return x / 2 * (1 + tanh(sqrt(2 / M_PI) * (x + 0.044715 * x * x * x)));
    }
    return x;
}

static const struct linear_case {
    int32_t rows, inputs, outputs;
    enum activation activation;
    bool biased;
    enum precision precision;
} LINEAR_CASES[] = {
    {1, 2, 1, ACTIVATION_NONE, false, PRECISION_NATIVE},
    {1, 576, 200, ACTIVATION_NONE, false, PRECISION_NATIVE},
    {2, 130, 67, ACTIVATION_NONE, true, PRECISION_NATIVE},
    {3, 64, 301, ACTIVATION_NONE, false, PRECISION_FLOAT},
    {4, 1538, 33, ACTIVATION_NONE, true, PRECISION_NATIVE},
    {5, 96, 70, ACTIVATION_GELU, true, PRECISION_NATIVE},
    {6, 400, 50, ACTIVATION_GATED_SILU, false, PRECISION_NATIVE},
    {1, 64, 96, ACTIVATION_GATED_SILU, true, PRECISION_NATIVE},
    {1, 2312, 37, ACTIVATION_GELU, true, PRECISION_NATIVE},
    {1, 4096, 7, ACTIVATION_NONE, false, PRECISION_FLOAT},
    {13, 800, 34, ACTIVATION_GATED_SILU, true, PRECISION_NATIVE},
    {2, 8, 2104, ACTIVATION_GATED_SILU, true, PRECISION_NATIVE},
    {19, 330, 40, ACTIVATION_GATED_SILU, false, PRECISION_NATIVE},
    {26, 578, 66, ACTIVATION_NONE, true, PRECISION_NATIVE},
    {97, 34, 130, ACTIVATION_GELU, false, PRECISION_NATIVE},
    {RIG_ROWS, 48, 72, ACTIVATION_NONE, true, PRECISION_NATIVE},
};

static void run_linear(struct rig *rig, const struct matrix *matrix, const struct rig_buffer *input,
                       const struct rig_buffer *output) {
    rig_chunk(rig, 0, 0, input->rows);
    rig_begin(rig);
    rig->ops->linear(rig->backend, matrix, input->device, input->rows, output->device);
    rig_finish(rig);
}

static void check_linear(const struct device_under_test *device, const struct linear_case *c) {
    struct rig *rig = rig_create(device, (struct backend_shape){.max_width = c->inputs}, 0, NULL);
    const float *bias = rig_input(rig, 2, c->outputs, PRECISION_FLOAT)->host;
    struct matrix_source source = {.outputs = c->outputs,
                                   .inputs = c->inputs,
                                   .activation = c->activation,
                                   .bias = c->biased ? bias : NULL};
    struct matrix matrix = load(rig, &source);
    struct rig_buffer *input = rig_input(rig, c->rows, c->inputs, PRECISION_NATIVE);
    struct rig_buffer *output = rig_output(rig, c->rows, c->outputs, c->precision);
    run_linear(rig, &matrix, input, output);
    for (int64_t index = 0; index < c->rows * c->outputs; index++) {
        double scale;
        double expected = expected_output(&source, index % c->outputs,
                                          input->host + index / c->outputs * c->inputs, &scale);
        rig_expect(rig, output->host[index], expected, scale, index);
    }
    if (device->batch_invariant) {
        struct rig_buffer *last = rig_output(rig, 1, c->inputs, PRECISION_NATIVE);
        struct rig_buffer *alone = rig_output(rig, 1, c->outputs, c->precision);
        memcpy(last->host, input->host + (c->rows - 1) * c->inputs, c->inputs * sizeof(float));
        run_linear(rig, &matrix, last, alone);
        assert_memory_equal(alone->host, output->host + (c->rows - 1) * c->outputs,
                            c->outputs * sizeof(float));
    }
    rig_destroy(rig);
}

void case_linear(void **state) {
    for (size_t index = 0; index < COUNT_OF(LINEAR_CASES); index++) {
        check_linear(*state, &LINEAR_CASES[index]);
    }
}

static double embedded(const struct matrix_source *source, const struct embedding *embedding,
                       int32_t id, int32_t column) {
    int32_t row = id - embedding->first_row;
    return row >= 0 && row < source->outputs ? weight_at(source, row, column) : 0;
}

/* As on a middle rank: ids and positions fall before, inside and after its rows. */
void case_embed(void **state) {
    enum {
        ROWS = 70,
        WIDTH = 66,
        FIRST_POSITION = 5
    };
    struct rig *rig =
        rig_create(*state, (struct backend_shape){.max_width = WIDTH, .vocab_size = 300}, 0, NULL);
    struct matrix_source token_source = {.outputs = 101, .inputs = WIDTH};
    struct matrix_source position_source = {.outputs = 37, .inputs = WIDTH};
    struct embedding tokens = {load(rig, &token_source), .first_row = 101};
    struct embedding positions = {load(rig, &position_source), .first_row = 20};
    struct rig_buffer *output = rig_output(rig, ROWS, WIDTH, PRECISION_NATIVE);
    int32_t ids[ROWS] = {100, 101, 201, 202};
    for (int32_t row = 4; row < ROWS; row++) {
        ids[row] = roll(&rig->dice, 0, 299);
    }
    rig_chunk(rig, 0, FIRST_POSITION, ROWS);
    memcpy(plan_tokens(rig->plan), ids, sizeof ids);
    rig_begin(rig);
    rig->ops->embed(rig->backend, &tokens, &positions, output->device);
    rig_finish(rig);
    for (int32_t index = 0; index < ROWS * WIDTH; index++) {
        int32_t row = index / WIDTH;
        double expected =
            embedded(&token_source, &tokens, ids[row], index % WIDTH) +
            embedded(&position_source, &positions, FIRST_POSITION + row, index % WIDTH);
        rig_expect(rig, output->host[index], expected, 1, index);
    }
    rig_destroy(rig);
}

static const struct norm_case {
    int32_t rows, width;
    enum norm_kind kind;
    bool adds;
} NORM_CASES[] = {
    {1, 576, NORM_RMS, true},    {35, 70, NORM_RMS, false}, {3, 4096, NORM_RMS, true},
    {17, 766, NORM_LAYER, true}, {2, 6, NORM_LAYER, false}, {2, 8200, NORM_LAYER, true},
    {1, 16384, NORM_RMS, true},
};

static void check_norm_row(const struct rig *rig, const struct norm_case *c, float epsilon,
                           const float *vectors, const float *sums, const float *output) {
    double mean = 0;
    double variance = epsilon;
    for (int32_t at = 0; c->kind == NORM_LAYER && at < c->width; at++) {
        mean += (double)sums[at] / c->width;
    }
    for (int32_t at = 0; at < c->width; at++) {
        variance += (sums[at] - mean) * (sums[at] - mean) / c->width;
    }
    for (int32_t at = 0; at < c->width; at++) {
        double shift = c->kind == NORM_LAYER ? vectors[c->width + at] : 0;
        rig_expect(rig, output[at], (sums[at] - mean) / sqrt(variance) * vectors[at] + shift, 3,
                   at);
    }
}

static void check_norm(const struct device_under_test *device, const struct norm_case *c) {
    struct rig *rig = rig_create(device, (struct backend_shape){.max_width = c->width}, 0, NULL);
    const float *vectors = rig_input(rig, 2, c->width, PRECISION_FLOAT)->host;
    struct norm norm = {.kind = c->kind, .epsilon = 0.05f /* large, so that it shows */};
    norm.scale = rig->ops->load_vector(rig->backend, vectors, c->width, &rig->error);
    if (c->kind == NORM_LAYER) {
        norm.shift = rig->ops->load_vector(rig->backend, vectors + c->width, c->width, &rig->error);
    }
    struct rig_buffer *residual = rig_input(rig, c->rows, c->width, PRECISION_NATIVE);
    struct rig_buffer *addend = rig_input(rig, c->rows, c->width, PRECISION_NATIVE);
    struct rig_buffer *sums = rig_output(rig, c->rows, c->width, PRECISION_FLOAT);
    struct rig_buffer *output = rig_output(rig, c->rows, c->width, PRECISION_NATIVE);
    for (int32_t index = 0; index < c->rows * c->width; index++) {
        residual->host[index] = fabsf(residual->host[index]); /* so that the mean shows */
        sums->host[index] = residual->host[index] + (c->adds ? addend->host[index] : 0);
    }
    rig_chunk(rig, 0, 0, c->rows);
    rig_begin(rig);
    rig->ops->add_norm(rig->backend, residual->device, c->adds ? &addend->device : NULL, &norm,
                       output->device);
    rig_finish(rig);
    for (int32_t index = 0; index < c->rows * c->width; index++) {
        rig_expect(rig, residual->host[index], sums->host[index], 2, index);
    }
    for (int32_t first = 0; first < c->rows * c->width; first += c->width) {
        check_norm_row(rig, c, norm.epsilon, vectors, sums->host + first, output->host + first);
    }
    rig_destroy(rig);
}

void case_add_norm(void **state) {
    for (size_t index = 0; index < COUNT_OF(NORM_CASES); index++) {
        check_norm(*state, &NORM_CASES[index]);
    }
}
