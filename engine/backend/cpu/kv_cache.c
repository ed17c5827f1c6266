/* The paged KV cache: its layout, and rotating and storing into it. */
#include "engine/backend/cpu/state.h"
#include "engine/base/host.h"

#include <math.h>

static const int64_t DEFAULT_KV_BYTES = INT64_C(4) << 30;

struct store_job {
    const struct cpu *cpu;
    int32_t layer;
    struct activations qkv;
    const struct head_norms *norms;
};

/* Of one KV head in one layer of one block. */
static int64_t head_pairs(const struct cpu *cpu) {
    return cpu->options.limits.block_size / KV_TILE_TOKENS *
           kv_tile_pairs(cpu->options.shape.head_size, cpu->kernels->lanes);
}

static int64_t block_pairs(const struct cpu *cpu) {
    return head_pairs(cpu) * cpu->options.shape.kv_head_count * cpu->options.shape.layer_count;
}

struct kv_head kv_head_of(const struct cpu *cpu, const struct plan_chunk *chunk, int32_t layer,
                          int32_t kv_head) {
    const struct backend_shape *shape = &cpu->options.shape;
    return (struct kv_head){
        .base = cpu->kv + (layer * shape->kv_head_count + kv_head) * head_pairs(cpu),
        .blocks = plan_blocks(cpu->plan) + chunk->block_table,
        .block_stride = block_pairs(cpu),
        .tiles_per_block = cpu->options.limits.block_size / KV_TILE_TOKENS,
        .head_size = shape->head_size,
    };
}

bool kv_cache_create(struct cpu *cpu, struct error *error) {
    const struct backend_options *options = &cpu->options;
    if (options->rope_frequencies) {
        cpu->rope_frequencies = cpu->backend.ops->load_vector(
            &cpu->backend, options->rope_frequencies, options->shape.head_size / 2, error);
    }
    return (cpu->rope_frequencies || !options->rope_frequencies) &&
           TAKE_WORKSPACE(cpu, cpu->rotations,
                          (int64_t)options->limits.max_rows * options->shape.head_size, error);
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

void kv_cache_begin_step(struct cpu *cpu) {
    if (cpu->rope_frequencies) {
        cpu_for_rows(cpu, compute_rotation, cpu, cpu->plan->row_count);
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
static void normalise_heads(const struct store_job *job, float *heads, int32_t count,
                            const float *scale) {
    struct row_norm norm = {
        .width = job->cpu->options.shape.head_size, .epsilon = job->norms->epsilon, .scale = scale};
    for (int32_t index = 0; index < count; index++, heads += norm.width) {
        job->cpu->kernels->add_norm(&norm, heads, NULL, heads);
    }
}

static void store_row(const void *argument, int32_t row) {
    const struct store_job *job = argument;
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
    struct store_job job = {.cpu = cpu, .layer = layer, .qkv = qkv, .norms = norms};
    cpu_for_rows(cpu, store_row, &job, cpu->plan->row_count);
}
