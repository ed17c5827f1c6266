#include "engine/setup.h"

#include "engine/base/file.h"
#include "engine/base/host.h"
#include "engine/model/shard.h"

#include <stdio.h>

enum {
    BLOCK_GRAIN = 16, /* the kernels read the cache in tiles of this many tokens */
    DEFAULT_MAX_NUM_SEQS = 256,
    /* Enough for a CPU's products to run at full speed; more would only stall the streams longer.
     */
    DEFAULT_MAX_ROWS = 512,
    DEFAULT_QUEUE_DEPTH = 2,
    DEFAULT_TIMEOUT_S = 300,
};

static int64_t or_else(int64_t given, int64_t fallback) {
    return given > 0 ? given : fallback;
}

static bool resolve_limits(const struct engine_options *options, const struct model_config *config,
                           struct plan_limits *limits, struct error *error) {
    limits->max_model_len = or_else(options->max_model_len, config->max_positions);
    limits->slot_count = or_else(options->max_num_seqs, DEFAULT_MAX_NUM_SEQS);
    limits->block_size = or_else(options->block_size, BLOCK_GRAIN);
    int32_t least_rows = options->chunked_prefill ? DEFAULT_MAX_ROWS : limits->max_model_len;
    limits->max_rows =
        or_else(options->max_num_batched_tokens, max_i64(least_rows, limits->slot_count));
    if (limits->max_model_len > config->max_positions) {
        return FAIL(error,
                    "--max-model-len %d is more than the model's %d positions; use %d or fewer",
                    limits->max_model_len, config->max_positions, config->max_positions);
    }
    if (limits->block_size % BLOCK_GRAIN != 0) {
        return FAIL(error, "--block-size %d is not supported; use a multiple of %d",
                    limits->block_size, BLOCK_GRAIN);
    }
    if ((int64_t)options->block_count * limits->block_size > MAX_KV_TOKENS) {
        return FAIL(error,
                    "--num-gpu-blocks-override %d is past the limit of %d tokens; use %d or fewer",
                    options->block_count, MAX_KV_TOKENS, MAX_KV_TOKENS / limits->block_size);
    }
    return options->chunked_prefill || limits->max_rows >= limits->max_model_len ||
           FAIL(error,
                "without chunked prefill, --max-num-batched-tokens (%d) must reach --max-model-len "
                "(%d); raise the first or lower the second",
                limits->max_rows, limits->max_model_len);
}

bool setup_resolve(const struct engine_options *options, const struct model_config *config,
                   struct link_setup *setup, struct error *error) {
    int32_t rank_count = or_else(options->rank_count, 1);
    *setup = (struct link_setup){
        .config = *config,
        .dummy_weights = options->dummy_weights,
        .seed = options->seed,
        .rank_count = rank_count,
        .threads = or_else(options->threads, max_i64(host_core_count() / rank_count, 1)),
        .queue_depth = or_else(options->queue_depth, DEFAULT_QUEUE_DEPTH),
        .block_count = options->block_count,
        .kv_cache_bytes = options->kv_cache_bytes,
        .timeout_ns = or_else(options->step_timeout_ns, DEFAULT_TIMEOUT_S * NS_PER_S),
    };
    snprintf(setup->cpu_isa, sizeof setup->cpu_isa, "%s",
             options->cpu_isa ? options->cpu_isa : "auto");
    if (options->device == DEVICE_CUDA) {
        return FAIL(error, "--device cuda: this build has only the CPU back end; use --device cpu");
    }
    if (rank_count > MAX_RANKS || setup->queue_depth > MAX_QUEUE_DEPTH) {
        return FAIL(error, "--tensor-parallel-size is at most %d, and --num-scheduler-steps %d",
                    MAX_RANKS, MAX_QUEUE_DEPTH);
    }
    return shard_check(config, rank_count, error) &&
           resolve_limits(options, config, &setup->limits, error) &&
           path_format(setup->model_directory, error, "%s", options->model_directory);
}
