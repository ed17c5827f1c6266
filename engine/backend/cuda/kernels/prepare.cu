/* Turns a plan into what every layer's kernels read: a description of each row, and attention's
 * tasks. It runs on the device so that a captured step fits any plan. */
#include "engine/backend/cuda/kernels/reduce.cuh"
#include "engine/backend/cuda/kernels/workspace.cuh"

namespace {

constexpr int WARPS = 4;
constexpr int MIN_SPLIT_TILES = 2; /* as many as a block has in flight at once */

__device__ plan_chunk chunk_of_row(const plan *plan, int32_t row) {
    const plan_chunk *chunks = plan_chunks(plan);
    int32_t low = 0;
    int32_t high = plan->chunk_count;
    while (high - low > 1) {
        int32_t middle = (low + high) / 2;
        (chunks[middle].first_row <= row ? low : high) = middle;
    }
    return chunks[low];
}

/* By one warp. */
__device__ void describe_row(const step &step, int32_t row) {
    step_row described = {PADDING, PADDING, PADDING};
    if (row < step.plan->row_count) {
        plan_chunk chunk = chunk_of_row(step.plan, row);
        int32_t token = plan_tokens(step.plan)[row];
        int32_t position = chunk.position + row - chunk.first_row;
        described = {token >= 0 ? token : step.slots[plan_slot_of_token(token)].last_token,
                     position,
                     plan_blocks(step.plan)[chunk.block_table + position / step.limits.block_size]};
    }
    if (lane_index() == 0) {
        step.step_rows[row] = described;
    }
    /* The angle is a float product, as in `transformers`: at far positions its rounding matters. */
    int32_t pairs = step.head_size / 2;
    float *cosines = step.rotations + int64_t{row} * step.head_size;
    for (int32_t pair = lane_index(); pair < pairs; pair += WARP_SIZE) {
        float frequency = step.rope_frequencies ? step.rope_frequencies[pair] : 0;
        sincosf(described.position * frequency, &cosines[pairs + pair], &cosines[pair]);
    }
}

/* One warp lists `count_of(chunk)` tasks for each chunk, and marks the rest of `limit` as none. */
template <typename Count, typename Finish>
__device__ void list_tasks(const plan *plan, attention_task *tasks, int32_t limit, Count count_of,
                           Finish finish) {
    int32_t listed = 0;
    for (int32_t first = 0; first < plan->chunk_count; first += WARP_SIZE) {
        bool exists = first + lane_index() < plan->chunk_count;
        plan_chunk chunk = exists ? plan_chunks(plan)[first + lane_index()] : plan_chunk{};
        int32_t count = exists ? count_of(chunk) : 0;
        int32_t end = listed + warp_running_sum(count);
        for (int32_t index = 0; index < count; index++) {
            attention_task task = {};
            task.blocks = plan_blocks(plan) + chunk.block_table;
            task.first_row = chunk.first_row;
            task.position = chunk.position;
            finish(task, chunk, index, count);
            tasks[end - count + index] = task;
        }
        listed = __shfl_sync(ALL_LANES, end, WARP_SIZE - 1);
    }
    for (int32_t index = listed + lane_index(); index < limit; index += WARP_SIZE) {
        tasks[index] = {};
    }
}

__device__ void list_prefill_tasks(const step &step) {
    auto count_of = [&](const plan_chunk &chunk) -> int32_t {
        int32_t queries = step.decodes(chunk.row_count) ? 0 : chunk.row_count * step.group_size();
        return divide_up(queries, PREFILL_QUERIES);
    };
    auto finish = [&](attention_task &task, const plan_chunk &chunk, int32_t index, int32_t count) {
        task.first_query = (count - 1 - index) * PREFILL_QUERIES;
        task.query_count =
            min(chunk.row_count * step.group_size() - task.first_query, PREFILL_QUERIES);
        task.split_count = 1;
    };
    list_tasks(step.plan, step.prefill_tasks, step.prefill_task_limit(), count_of, finish);
}

/* Rows are split into tasks of about one length, the shortest that spare_splits() allows: one long
 * row fills the device, and a large batch of like rows is not split at all. */
__device__ void list_decode_tasks(const step &step) {
    auto tiles_of = [&](const plan_chunk &chunk) {
        return step.decodes(chunk.row_count) ? chunk.position / TILE_KEYS + 1 : 0;
    };
    int32_t tiles = 0;
    for (int32_t index = lane_index(); index < step.plan->chunk_count; index += WARP_SIZE) {
        tiles += tiles_of(plan_chunks(step.plan)[index]);
    }
    tiles = warp_reduce<add>(tiles);
    int32_t split_tiles = max_i64(divide_up(tiles, step.spare_splits()), MIN_SPLIT_TILES);
    auto count_of = [&](const plan_chunk &chunk) -> int32_t {
        return divide_up(tiles_of(chunk), split_tiles);
    };
    auto finish = [&](attention_task &task, const plan_chunk &, int32_t index, int32_t count) {
        task.query_count = step.group_size();
        task.split = index;
        task.split_count = count;
    };
    list_tasks(step.plan, step.decode_tasks, step.decode_task_limit(), count_of, finish);
}

} // namespace

/* A warp for each list of tasks, and then one for each row. */
__global__ void prepare_step_kernel(const step step) {
    int32_t row = thread_index() / WARP_SIZE - 2;
    if (row == -2) {
        list_prefill_tasks(step);
    } else if (row == -1) {
        list_decode_tasks(step);
    } else if (row < step.rows) {
        describe_row(step, row);
    }
}

int64_t kernels_workspace_bytes(const kernel_context *context) {
    return step(context).workspace_bytes;
}

int launch_prepare_step(const kernel_context *context) {
    int64_t blocks = divide_up(2 + context->rows, WARPS);
    return launch<prepare_step_kernel>({context->stream, blocks, WARPS * WARP_SIZE, 0},
                                       step(context));
}
