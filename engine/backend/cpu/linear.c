/* Matrices: packing into panels, products, and reading rows back as embeddings. */
#include "engine/backend/cpu/state.h"
#include "engine/base/bfloat16.h"

#include <stdlib.h>

/* A task takes as many rows as keep their inputs in L2, within these bounds. */
enum {
    INPUT_CACHE_BYTES = 256 * 1024,
    MIN_TASK_ROWS = 48
};

struct layout {
    int32_t width;   /* columns of a panel */
    int32_t outputs; /* that a panel yields */
    int32_t panel_count;
    int64_t panel_pairs;
};

static struct layout layout_of(const struct cpu *cpu, const struct matrix *matrix) {
    struct layout layout = {.width = PANEL_VECTORS * cpu->kernels->lanes};
    layout.outputs = matrix->activation == ACTIVATION_GATED_SILU ? layout.width / 2 : layout.width;
    layout.panel_count = divide_up(matrix->outputs, layout.outputs);
    layout.panel_pairs = (int64_t)matrix->inputs / 2 * layout.width;
    return layout;
}

struct pack_job {
    const struct matrix_source *source;
    struct matrix *matrix;
    struct layout layout;
    uint16_t *rows; /* [threads][inputs] */
};

static void pack_panel(const void *argument, int32_t panel, int32_t thread) {
    const struct pack_job *job = argument;
    const struct matrix_source *source = job->source;
    struct layout layout = job->layout;
    uint16_t *values = job->rows + (int64_t)thread * source->inputs;
    bf16_pair *packed = (bf16_pair *)job->matrix->weights + panel * layout.panel_pairs;
    for (int32_t column = 0; column < layout.width; column++) {
        int32_t output = panel * layout.outputs + column % layout.outputs;
        if (output >= source->outputs) {
            continue;
        }
        int32_t row = column < layout.outputs ? output : source->outputs + output;
        source->read_row(source->context, row, values);
        for (int64_t pair = 0; pair < source->inputs / 2; pair++) {
            memcpy(&packed[pair * layout.width + column], values + 2 * pair, sizeof(bf16_pair));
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
    struct pack_job job = {.source = source, .matrix = matrix, .layout = layout_of(cpu, matrix)};
    int64_t panels = job.layout.panel_count;
    if (source->bias) {
        matrix->bias =
            arena_allocate(&cpu->weights, panels * job.layout.width * sizeof(float), error);
    }
    matrix->weights =
        arena_allocate(&cpu->weights, panels * job.layout.panel_pairs * sizeof(bf16_pair), error);
    if (!matrix->weights || (source->bias && !matrix->bias)) {
        return false;
    }
    job.rows = calloc(cpu->options.threads, source->inputs * sizeof *job.rows);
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
    const bf16_pair *pairs = (const bf16_pair *)matrix->weights +
                             row / layout.width * layout.panel_pairs + row % layout.width;
    for (int64_t pair = 0; pair < matrix->inputs / 2; pair++) {
        sums[2 * pair] += bf16_to_float(pairs[pair * layout.width]);
        sums[2 * pair + 1] += bf16_to_float(pairs[pair * layout.width] >> 16);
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
    const char *operand; /* the input as the kernels take it */
    int64_t operand_row_bytes;
    int32_t rows;
    int32_t task_rows;
};

static void round_row(const void *argument, int32_t row) {
    const struct linear_job *job = argument;
    int64_t width = job->input.width;
    job->cpu->kernels->round_input(row_of(job->input, row), width,
                                   job->cpu->rounded_input + row * width);
}

/* Consecutive tasks share their rows and take consecutive panels. */
static void multiply_task(const void *argument, int32_t task, int32_t thread) {
    (void)thread;
    const struct linear_job *job = argument;
    const struct matrix *matrix = job->matrix;
    int32_t row = task / job->layout.panel_count * job->task_rows;
    int32_t panel = task % job->layout.panel_count;
    int32_t column = panel * job->layout.outputs;
    job->cpu->kernels->multiply_panel(&(struct panel_product){
        .input = job->operand + row * job->operand_row_bytes,
        .rows = min_i64(job->task_rows, job->rows - row),
        .inputs = matrix->inputs,
        .weights = (const bf16_pair *)matrix->weights + panel * job->layout.panel_pairs,
        .bias = matrix->bias ? matrix->bias + panel * job->layout.width : NULL,
        .activation = matrix->activation,
        .output = row_of(job->output, row) + column,
        .output_stride = job->output.width,
        .columns = min_i64(job->layout.outputs, matrix->outputs - column),
    });
}

void cpu_linear(struct backend *backend, const struct matrix *matrix, struct activations input,
                int32_t rows, struct activations output) {
    struct cpu *cpu = cpu_of(backend);
    struct linear_job job = {
        .cpu = cpu,
        .matrix = matrix,
        .layout = layout_of(cpu, matrix),
        .input = input,
        .output = output,
        .operand = input.data,
        .operand_row_bytes = input.width * sizeof(float),
        .rows = rows,
    };
    if (cpu->kernels->round_input) {
        cpu_for_rows(cpu, round_row, &job, rows);
        job.operand = (const char *)cpu->rounded_input;
        job.operand_row_bytes = input.width * sizeof(uint16_t);
    }
    int32_t most_rows =
        min_i64(max_i64(INPUT_CACHE_BYTES / job.operand_row_bytes, MIN_TASK_ROWS), PANEL_MAX_ROWS);
    job.task_rows = round_up(divide_up(rows, divide_up(rows, most_rows)), TILE_ROWS);
    pool_run(cpu->pool, multiply_task, &job,
             divide_up(rows, job.task_rows) * job.layout.panel_count);
}
