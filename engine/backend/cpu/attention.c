/* The paged KV cache: rotating and storing into it, and dividing attention among the threads. */
#include "engine/backend/cpu/state.h"
#include "engine/base/host.h"

#include <math.h>

enum {
    TASK_QUERIES = 4 * TILE_ROWS
};
static const int64_t DEFAULT_KV_BYTES = INT64_C(4) << 30;

/* Some of a chunk's queries of one KV head, counted by token and then by head within the group. */
struct attention_task {
    int32_t chunk;
    int32_t kv_head;
    int32_t first_query;
};

struct attention_job {
    const struct cpu *cpu;
    int32_t layer;
    struct activations qkv;
    struct activations output;
    const struct head_norms *norms;
};

static int32_t group_size(const struct cpu *cpu) {
    return cpu->options.shape.head_count / cpu->options.shape.kv_head_count;
}

/* Of one KV head in one layer of one block. */
static int64_t head_pairs(const struct cpu *cpu) {
    return cpu->options.limits.block_size / KV_TILE_TOKENS *
           kv_tile_pairs(cpu->options.shape.head_size, cpu->kernels->lanes);
}

static int64_t block_pairs(const struct cpu *cpu) {
    return head_pairs(cpu) * cpu->options.shape.kv_head_count * cpu->options.shape.layer_count;
}

static struct kv_head kv_head_of(const struct cpu *cpu, const struct plan_chunk *chunk,
                                 int32_t layer, int32_t kv_head) {
    const struct backend_shape *shape = &cpu->options.shape;
    return (struct kv_head){
        .base = cpu->kv + (layer * shape->kv_head_count + kv_head) * head_pairs(cpu),
        .blocks = plan_blocks(cpu->plan) + chunk->block_table,
        .block_stride = block_pairs(cpu),
        .tiles_per_block = cpu->options.limits.block_size / KV_TILE_TOKENS,
        .head_size = shape->head_size,
    };
}

static int64_t scratch_floats(const struct cpu *cpu) {
    return attention_scratch_floats(cpu->options.shape.head_size,
                                    cpu->options.limits.max_model_len);
}

bool attention_create(struct cpu *cpu, struct error *error) {
    const struct backend_options *options = &cpu->options;
    const struct plan_limits *limits = &options->limits;
    int64_t rows = limits->max_rows;
    int64_t tasks =
        (rows * group_size(cpu) / TASK_QUERIES + limits->slot_count) * options->shape.kv_head_count;
    if (options->rope_frequencies) {
        cpu->rope_frequencies = cpu->backend.ops->load_vector(
            &cpu->backend, options->rope_frequencies, options->shape.head_size / 2, error);
    }
    return (cpu->rope_frequencies || !options->rope_frequencies) &&
           TAKE_WORKSPACE(cpu, cpu->rotations, rows * options->shape.head_size, error) &&
           TAKE_WORKSPACE(cpu, cpu->attention_tasks, tasks, error) &&
           TAKE_WORKSPACE(cpu, cpu->attention_scratch, options->threads * scratch_floats(cpu),
                          error);
}

/* A block's layers lie together, so that memory is committed a block at a time. */
bool cpu_allocate_kv(struct backend *backend, int64_t budget_bytes, int32_t *block_count,
                     struct error *error) {
    struct cpu *cpu = cpu_of(backend);
    int64_t block_bytes = block_pairs(cpu) * sizeof(bf16_pair);
    if (budget_bytes == 0) {
        budget_bytes =
            min_i64(DEFAULT_KV_BYTES, host_memory_bytes() / 4) / backend_local_count(&cpu->options);
    }
    if (*block_count == 0) {
        int64_t most = MAX_KV_TOKENS / cpu->options.limits.block_size;
        *block_count = min_i64(budget_bytes / block_bytes, most);
    }
    if (*block_count == 0) {
        return FAIL(error, "a KV block takes %lld bytes; raise --kv-cache-memory-bytes",
                    (long long)block_bytes);
    }
    return TAKE_WORKSPACE(cpu, cpu->kv, *block_count * block_pairs(cpu), error) ||
           FAIL_CONTEXT(error, "the KV cache is too large; lower --kv-cache-memory-bytes or "
                               "--num-gpu-blocks-override");
}

/* The angle is a float product, as in `transformers`: at far positions its rounding matters. */
static void compute_rotation(const void *job, int32_t row) {
    const struct cpu *cpu = job;
    int32_t pairs = cpu->options.shape.head_size / 2;
    float *cosines = cpu->rotations + (int64_t)row * 2 * pairs;
    float position = position_of_row(cpu, row);
    for (int32_t pair = 0; pair < pairs; pair++) {
        sincosf(position * cpu->rope_frequencies[pair], &cosines[pairs + pair], &cosines[pair]);
    }
}

void attention_begin_step(struct cpu *cpu) {
    if (cpu->rope_frequencies) {
        cpu_for_rows(cpu, compute_rotation, cpu, cpu->plan->row_count);
    }
    cpu->attention_task_count = 0;
    for (int32_t chunk = 0; chunk < cpu->plan->chunk_count; chunk++) {
        int32_t queries = plan_chunks(cpu->plan)[chunk].row_count * group_size(cpu);
        for (int32_t kv_head = 0; kv_head < cpu->options.shape.kv_head_count; kv_head++) {
            for (int32_t first = 0; first < queries; first += TASK_QUERIES) {
                cpu->attention_tasks[cpu->attention_task_count++] =
                    (struct attention_task){chunk, kv_head, first};
            }
        }
    }
}

static void rotate(float *restrict first, float *restrict second, const float *cosines,
                   const float *sines, int32_t pairs) {
    for (int32_t pair = 0; pair < pairs; pair++) {
        float x = first[pair];
        float y = second[pair];
        first[pair] = x * cosines[pair] - y * sines[pair];
        second[pair] = y * cosines[pair] + x * sines[pair];
    }
}

/* Without an addend, the kernel may work in place. */
static void normalise_heads(const struct attention_job *job, float *heads, int32_t count,
                            const float *scale) {
    struct row_norm norm = {
        .width = job->cpu->options.shape.head_size, .epsilon = job->norms->epsilon, .scale = scale};
    for (int32_t index = 0; index < count; index++, heads += norm.width) {
        job->cpu->kernels->add_norm(&norm, heads, NULL, heads);
    }
}

static void store_row(const void *argument, int32_t row) {
    const struct attention_job *job = argument;
    const struct cpu *cpu = job->cpu;
    const struct backend_shape *shape = &cpu->options.shape;
    int64_t size = shape->head_size;
    float *queries = row_of(job->qkv, row);
    float *keys = queries + shape->head_count * size;
    float *values = keys + shape->kv_head_count * size;
    if (job->norms->query_scale) {
        normalise_heads(job, queries, shape->head_count, job->norms->query_scale);
        normalise_heads(job, keys, shape->kv_head_count, job->norms->key_scale);
    }
    const float *cosines = cpu->rotations + row * size;
    for (float *head = queries; cpu->rope_frequencies && head < values; head += size) {
        rotate(head, head + size / 2, cosines, cosines + size / 2, size / 2);
    }
    for (int32_t index = 0; index < shape->kv_head_count; index++) {
        struct kv_head head = kv_head_of(cpu, chunk_of_row(cpu, row), job->layer, index);
        cpu->kernels->store_kv(&head, position_of_row(cpu, row), keys + index * size,
                               values + index * size);
    }
}

void cpu_store_kv(struct backend *backend, int32_t layer, struct activations qkv,
                  const struct head_norms *norms) {
    struct cpu *cpu = cpu_of(backend);
    struct attention_job job = {.cpu = cpu, .layer = layer, .qkv = qkv, .norms = norms};
    cpu_for_rows(cpu, store_row, &job, cpu->plan->row_count);
}

static int32_t oldest_seen(const struct cpu *cpu, int32_t position) {
    int32_t window = cpu->options.shape.window;
    return window ? max_i64(position + 1 - window, 0) : 0;
}

/* Drops the blocks that lie before every window from `position` on, and returns how many tokens
 * that is. They would add only zeros, and the rest keep their lanes, so no result changes. */
static int32_t skip_blocks(const struct cpu *cpu, int32_t position, struct kv_head *head) {
    int32_t count = oldest_seen(cpu, position) / cpu->options.limits.block_size;
    head->blocks += count;
    return count * cpu->options.limits.block_size;
}

static void name_following(const struct attention_job *job, const struct attention_task *task,
                           struct attention_tile *tile) {
    const struct plan_chunk *chunk = &plan_chunks(job->cpu->plan)[task->chunk];
    tile->following = kv_head_of(job->cpu, chunk, job->layer, task->kv_head);
    tile->following_length =
        chunk->position - skip_blocks(job->cpu, chunk->position, &tile->following);
}

static void attend_task(const void *argument, int32_t index, int32_t thread) {
    const struct attention_job *job = argument;
    const struct cpu *cpu = job->cpu;
    const struct attention_task *task = &cpu->attention_tasks[index];
    const struct plan_chunk *chunk = &plan_chunks(cpu->plan)[task->chunk];
    struct kv_head head = kv_head_of(cpu, chunk, job->layer, task->kv_head);
    float *scratch = cpu->attention_scratch + thread * scratch_floats(cpu);
    int32_t group = group_size(cpu);
    int32_t skipped = skip_blocks(cpu, chunk->position + task->first_query / group, &head);
    int32_t end = min_i64(task->first_query + TASK_QUERIES, chunk->row_count * group);
    for (int32_t first = task->first_query; first < end; first += TILE_ROWS) {
        struct attention_tile tile = {.rows = min_i64(TILE_ROWS, end - first)};
        for (int32_t row = 0; row < tile.rows; row++) {
            int32_t token = (first + row) / group;
            int32_t column = (task->kv_head * group + (first + row) % group) * head.head_size;
            tile.positions[row] = chunk->position + token - skipped;
            tile.oldest[row] = oldest_seen(cpu, chunk->position + token) - skipped;
            tile.queries[row] = row_of(job->qkv, chunk->first_row + token) + column;
            tile.outputs[row] = row_of(job->output, chunk->first_row + token) + column;
        }
        if (first + TILE_ROWS >= end && index + 1 < cpu->attention_task_count) {
            name_following(job, task + 1, &tile);
        }
        cpu->kernels->attend(&head, &tile, scratch);
    }
}

void cpu_attention(struct backend *backend, int32_t layer, struct activations qkv,
                   struct activations output) {
    struct cpu *cpu = cpu_of(backend);
    struct attention_job job = {.cpu = cpu, .layer = layer, .qkv = qkv, .output = output};
    pool_run(cpu->pool, attend_task, &job, cpu->attention_task_count);
}
