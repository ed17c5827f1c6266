/* Matrices: packing into panels, products, and reading rows back as embeddings. */
#include "engine/backend/cpu/state.h"

#include <stdlib.h>
#include <string.h>

/* A task takes as many tiles of rows as keep their inputs in L2, within these bounds. */
enum {
    INPUT_CACHE_BYTES = 256 * 1024,
    MIN_TASK_TILES = 8
};

struct layout {
    int32_t width;   /* columns of a panel */
    int32_t outputs; /* that a panel yields */
    int32_t panel_count;
    int32_t blocks;
    int64_t panel_bytes;
};

static struct layout layout_of(const struct cpu *cpu, const struct matrix *matrix) {
    struct layout layout = {.width = PANEL_VECTORS * cpu->kernels->lanes};
    layout.outputs = matrix->activation == ACTIVATION_GATED_SILU ? layout.width / 2 : layout.width;
    layout.panel_count = divide_up(matrix->outputs, layout.outputs);
    layout.blocks = divide_up(matrix->inputs, BLOCK_INPUTS);
    layout.panel_bytes = (int64_t)layout.blocks * cpu->product->weight_block_bytes;
    return layout;
}

static char *weight_block(const struct cpu *cpu, const struct matrix *matrix, struct layout layout,
                          int64_t panel, int64_t block) {
    return (char *)matrix->weights + panel * layout.panel_bytes +
           block * cpu->product->weight_block_bytes;
}

struct pack_job {
    const struct cpu *cpu;
    const struct matrix_source *source;
    struct matrix *matrix;
    struct layout layout;
    uint16_t *rows; /* [threads][blocks][BLOCK_INPUTS], padded with zeros */
};

static void pack_panel(const void *argument, int32_t panel, int32_t thread) {
    const struct pack_job *job = argument;
    const struct matrix_source *source = job->source;
    struct layout layout = job->layout;
    uint16_t *values = job->rows + (int64_t)thread * layout.blocks * BLOCK_INPUTS;
    for (int32_t column = 0; column < layout.width; column++) {
        int32_t output = panel * layout.outputs + column % layout.outputs;
        if (output >= source->outputs) {
            continue;
        }
        int32_t row = column < layout.outputs ? output : source->outputs + output;
        source->read_row(source->context, row, values);
        for (int64_t block = 0; block < layout.blocks; block++) {
            job->cpu->product->pack_weights(
                values + block * BLOCK_INPUTS, column,
                weight_block(job->cpu, job->matrix, layout, panel, block));
        }
        if (source->bias) {
            job->matrix->bias[panel * layout.width + column] = source->bias[row];
        }
    }
}

bool cpu_load_matrix(struct backend *backend, const struct matrix_source *source,
                     struct matrix *matrix, struct error *error) {
    struct cpu *cpu = cpu_of(backend);
    *matrix = (struct matrix){
        .outputs = source->outputs, .inputs = source->inputs, .activation = source->activation};
    struct pack_job job = {cpu, source, matrix, .layout = layout_of(cpu, matrix)};
    int64_t panels = job.layout.panel_count;
    if (source->bias) {
        matrix->bias =
            arena_allocate(&cpu->weights, panels * job.layout.width * sizeof(float), error);
    }
    matrix->weights = arena_allocate(&cpu->weights, panels * job.layout.panel_bytes, error);
    if (!matrix->weights || (source->bias && !matrix->bias)) {
        return false;
    }
    job.rows = calloc(cpu->options.threads, sizeof *job.rows * job.layout.blocks * BLOCK_INPUTS);
    if (!job.rows) {
        return FAIL_MEMORY(error);
    }
    pool_run(cpu->pool, pack_panel, &job, panels);
    free(job.rows);
    return true;
}

struct embed_job {
    const struct cpu *cpu;
    const struct embedding *tokens;
    const struct embedding *positions;
    struct activations output;
};

static void add_embedding(const struct cpu *cpu, const struct embedding *embedding, int32_t id,
                          float *sums) {
    const struct matrix *matrix = &embedding->matrix;
    int32_t row = id - embedding->first_row;
    if (row < 0 || row >= matrix->outputs) {
        return;
    }
    struct layout layout = layout_of(cpu, matrix);
    for (int32_t first = 0; first < matrix->inputs; first += BLOCK_INPUTS) {
        float values[BLOCK_INPUTS];
        cpu->product->unpack_weights(
            weight_block(cpu, matrix, layout, row / layout.width, first / BLOCK_INPUTS),
            row % layout.width, values);
        for (int32_t index = 0; index < min_i64(matrix->inputs - first, BLOCK_INPUTS); index++) {
            sums[first + index] += values[index];
        }
    }
}

static void embed_row(const void *argument, int32_t row) {
    const struct embed_job *job = argument;
    int32_t token = plan_tokens(job->cpu->plan)[row];
    if (token < 0) {
        token = sampler_last_token(job->cpu, plan_slot_of_token(token));
    }
    float *output = memset(row_of(job->output, row), 0, job->output.width * sizeof(float));
    add_embedding(job->cpu, job->tokens, token, output);
    add_embedding(job->cpu, job->positions, position_of_row(job->cpu, row), output);
}

void cpu_embed(struct backend *backend, const struct embedding *tokens,
               const struct embedding *positions, struct activations output) {
    struct cpu *cpu = cpu_of(backend);
    struct embed_job job = {cpu, tokens, positions, output};
    cpu_for_rows(cpu, embed_row, &job, cpu->plan->row_count);
}

struct linear_job {
    const struct cpu *cpu;
    const struct matrix *matrix;
    struct layout layout;
    struct activations input;
    struct activations output;
    int32_t rows;
    int32_t tiles;
    int32_t row_groups; /* of tiles, one to a task */
};

static int64_t input_tile_bytes(const struct cpu *cpu, int64_t inputs) {
    return divide_up(inputs, BLOCK_INPUTS) * TILE_ROWS * cpu->product->input_block_bytes;
}

bool linear_create(struct cpu *cpu, int64_t rows, struct error *error) {
    int64_t tile_bytes = input_tile_bytes(cpu, cpu->options.shape.max_width);
    return TAKE_WORKSPACE(cpu, cpu->packed_input, divide_up(rows, TILE_ROWS) * tile_bytes, error);
}

static void pack_tile(const void *argument, int32_t tile, int32_t thread) {
    (void)thread;
    const struct linear_job *job = argument;
    const struct product_kernels *product = job->cpu->product;
    int32_t width = job->input.width;
    int32_t first_row = tile_first_row(tile, job->rows);
    int64_t rows = tile_first_row(tile + 1, job->rows) - first_row;
    char *packed = job->cpu->packed_input + tile * input_tile_bytes(job->cpu, width);
    for (int32_t first = 0; first < width; first += BLOCK_INPUTS) {
        for (int64_t row = 0; row < rows; row++) {
            const float *values = row_of(job->input, first_row + row) + first;
            float padded[BLOCK_INPUTS];
            if (width - first < BLOCK_INPUTS) {
                memset(padded, 0, sizeof padded);
                values = memcpy(padded, values, (width - first) * sizeof *values);
            }
            product->pack_input(values, packed + row * product->input_block_bytes);
        }
        packed += (int64_t)TILE_ROWS * product->input_block_bytes;
    }
}

/* Consecutive tasks share their rows and take consecutive panels. */
static void multiply_task(const void *argument, int32_t task, int32_t thread) {
    (void)thread;
    const struct linear_job *job = argument;
    const struct matrix *matrix = job->matrix;
    int32_t group = task / job->layout.panel_count;
    int32_t panel = task % job->layout.panel_count;
    int32_t column = panel * job->layout.outputs;
    job->cpu->product->multiply_panel(&(struct panel_product){
        .input = job->cpu->packed_input,
        .rows = job->rows,
        .first_tile = group * job->tiles / job->row_groups,
        .end_tile = (group + 1) * job->tiles / job->row_groups,
        .blocks = job->layout.blocks,
        .weights = weight_block(job->cpu, matrix, job->layout, panel, 0),
        .bias = matrix->bias ? matrix->bias + panel * job->layout.width : NULL,
        .activation = matrix->activation,
        .output = row_of(job->output, 0) + column,
        .output_stride = job->output.width,
        .columns = min_i64(job->layout.outputs, matrix->outputs - column),
    });
}

void cpu_linear(struct backend *backend, const struct matrix *matrix, struct activations input,
                int32_t rows, struct activations output) {
    struct cpu *cpu = cpu_of(backend);
    int32_t tiles = divide_up(rows, TILE_ROWS);
    int64_t cached_tiles = INPUT_CACHE_BYTES / input_tile_bytes(cpu, input.width);
    int32_t task_tiles = min_i64(max_i64(cached_tiles, MIN_TASK_TILES), PANEL_MAX_TILES);
    struct linear_job job = {
        .cpu = cpu,
        .matrix = matrix,
        .layout = layout_of(cpu, matrix),
        .input = input,
        .output = output,
        .rows = rows,
        .tiles = tiles,
        .row_groups = divide_up(tiles, task_tiles),
    };
    pool_run(cpu->pool, pack_tile, &job, tiles);
    pool_run(cpu->pool, multiply_task, &job, job.row_groups * job.layout.panel_count);
}
