/* One step of a large, ragged batch, over a cache that the host wrote and that is otherwise NaN. */
#include "engine/base/bfloat16.h"
#include "tests/gpu/ops/bench.h"

#include <math.h>
#include <string.h>

enum {
    SLOTS = 48,
    MAX_ROWS = 256,
    MAX_LENGTH = 2048,
    SHORT_LENGTH = 70
};

/* Of the weighted mean of the values' sizes: each weight is rounded to bfloat16, as is the sum. */
static const double TOLERANCE = 0x1p-7;

/* The first sequence is long and has `first_rows` rows; the others are short and have one. */
static const struct batch_case {
    int32_t heads, kv_heads, head_size, block_size, window, multiprocessors;
    int32_t sequences, first_length, first_rows, padding;
} CASES[] = {
    {8, 2, 128, 16, 0, 132, 1, 1345, 1, 1},   /* split as finely as it may be */
    {4, 1, 64, 48, 0, 3, 35, 2048, 1, 5},     /* into a few long parts, among unsplit rows */
    {16, 1, 128, 32, 200, 108, 3, 900, 1, 0}, /* a window leaves some of its tasks no keys */
    {12, 1, 64, 16, 1, 108, 4, 300, 1, 0},
    {20, 1, 64, 16, 0, 132, 5, 200, 1, 3},   /* a group too large for the decode kernel */
    {6, 2, 128, 16, 0, 132, 3, 200, 50, 0},  /* tasks that begin in the middle of a group */
    {1, 1, 64, 16, 100, 132, 2, 350, 150, 0} /* a window inside one task */
};

struct batch {
    const struct batch_case *c;
    struct bench *bench;
    struct mirror kv, qkv, output;
    uint16_t *final_kv; /* the cache as the step must leave it */
};

/* `head` counts the keys' heads, and then the values'. */
static int64_t cache_offset(const struct batch *batch, const struct plan_chunk *chunk,
                            int32_t position, int32_t head) {
    const struct batch_case *c = batch->c;
    int64_t block = plan_blocks(batch->bench->plan)[chunk->block_table + position / c->block_size];
    int64_t part = (block * c->kv_heads + head % c->kv_heads) * 2 + head / c->kv_heads;
    return (part * c->block_size + position % c->block_size) * c->head_size;
}

static uint16_t *qkv_head(const struct batch *batch, int64_t row, int32_t head) {
    const struct batch_case *c = batch->c;
    return (uint16_t *)batch->qkv.host + (row * (c->heads + 2 * c->kv_heads) + head) * c->head_size;
}

static void randomise(struct bench *bench, uint16_t *values, int64_t count) {
    for (int64_t index = 0; index < count; index++) {
        values[index] = bf16_from_float(3 * roll_signed(&bench->dice));
    }
}

/* Blocks are handed out shuffled. */
static void add_chunks(const struct batch *batch) {
    const struct batch_case *c = batch->c;
    struct plan *plan = batch->bench->plan;
    for (int32_t sequence = 0; sequence < c->sequences; sequence++) {
        int32_t rows = sequence ? 1 : c->first_rows;
        int32_t length = sequence ? roll(&batch->bench->dice, 1, SHORT_LENGTH) : c->first_length;
        plan_chunks(plan)[plan->chunk_count++] =
            (struct plan_chunk){plan->row_count, rows, length - rows, plan->block_count};
        plan->row_count += rows;
        plan->block_count += divide_up(length, c->block_size);
    }
    memset(plan_tokens(plan), 0, plan->row_count * sizeof(int32_t));
    for (int32_t index = 0; index < plan->block_count; index++) {
        int32_t other = roll(&batch->bench->dice, 0, index);
        plan_blocks(plan)[index] = plan_blocks(plan)[other];
        plan_blocks(plan)[other] = index;
    }
}

/* Earlier tokens go in the cache, and the chunk's own in its rows. */
static void add_tokens(const struct batch *batch, const struct plan_chunk *chunk) {
    const struct batch_case *c = batch->c;
    for (int32_t position = 0; position < chunk->position + chunk->row_count; position++) {
        int32_t row = chunk->first_row + position - chunk->position;
        for (int32_t head = 0; head < 2 * c->kv_heads; head++) {
            int64_t offset = cache_offset(batch, chunk, position, head);
            uint16_t *to = position < chunk->position ? (uint16_t *)batch->kv.host + offset
                                                      : qkv_head(batch, row, c->heads + head);
            randomise(batch->bench, to, c->head_size);
            memcpy(batch->final_kv + offset, to, c->head_size * sizeof *to);
        }
    }
}

static void check_head(const struct batch *batch, const struct plan_chunk *chunk, int32_t row,
                       int32_t head) {
    const struct batch_case *c = batch->c;
    const uint16_t *query = qkv_head(batch, row, head);
    int32_t kv_head = head / (c->heads / c->kv_heads);
    int32_t position = chunk->position + row - chunk->first_row;
    double sums[MAX_HEAD_SIZE] = {0};
    double sizes[MAX_HEAD_SIZE] = {0};
    double total = 0;
    for (int32_t seen = position; seen >= 0 && (!c->window || seen > position - c->window);
         seen--) {
        const uint16_t *key = batch->final_kv + cache_offset(batch, chunk, seen, kv_head);
        const uint16_t *value =
            batch->final_kv + cache_offset(batch, chunk, seen, c->kv_heads + kv_head);
        double score = 0;
        for (int32_t at = 0; at < c->head_size; at++) {
            score += (double)bf16_to_float(query[at]) * bf16_to_float(key[at]);
        }
        double weight = exp(score / sqrt(c->head_size));
        total += weight;
        for (int32_t at = 0; at < c->head_size; at++) {
            double term = weight * bf16_to_float(value[at]);
            sums[at] += term;
            sizes[at] += fabs(term);
        }
    }
    const uint16_t *output =
        (uint16_t *)batch->output.host + (row * c->heads + head) * c->head_size;
    for (int32_t at = 0; at < c->head_size; at++) {
        REQUIRE(fabs(bf16_to_float(output[at]) * total - sums[at]) <= TOLERANCE * sizes[at],
                "case %td, row %d, head %d: value %d is %g and should be %g", c - CASES, row, head,
                at, bf16_to_float(output[at]), sums[at] / total);
    }
}

/* Attention runs twice, since a launch must leave its counters as it found them. */
static void run_step(struct batch *batch) {
    struct kernel_context *context = &batch->bench->context;
    struct mirror again = bench_mirror(batch->bench, batch->output.bytes);
    context->kv = batch->kv.device;
    context->kv_block_count = batch->bench->plan->block_count;
    bench_begin(batch->bench, batch->c->padding);
    assert_false(launch_store_kv(context, 0, &(struct head_norms){0}, batch->qkv.device));
    assert_false(
        launch_attention(context, 0, batch->c->window, batch->qkv.device, batch->output.device));
    assert_false(launch_attention(context, 0, batch->c->window, batch->qkv.device, again.device));
    bench_finish(batch->bench);
    REQUIRE(!memcmp(batch->kv.host, batch->final_kv, batch->kv.bytes), "the cache is wrong");
    REQUIRE(!memcmp(again.host, batch->output.host, again.bytes), "a second launch differs");
}

static void check_batch(const struct batch_case *c) {
    struct bench *bench = bench_create((struct kernel_context){
        .limits = {SLOTS, MAX_ROWS, MAX_LENGTH, c->block_size},
        .head_count = c->heads,
        .kv_head_count = c->kv_heads,
        .head_size = c->head_size,
        .multiprocessor_count = c->multiprocessors,
    });
    struct batch batch = {.c = c, .bench = bench};
    const struct plan *plan = bench->plan;
    add_chunks(&batch);
    int64_t head_bytes = (plan->row_count + c->padding) * c->head_size * sizeof(uint16_t);
    batch.qkv = bench_mirror(bench, (c->heads + 2 * c->kv_heads) * head_bytes);
    batch.output = bench_mirror(bench, c->heads * head_bytes);
    batch.kv = bench_mirror(bench, plan->block_count * kernels_kv_block_bytes(&bench->context));
    batch.final_kv = bench_mirror(bench, batch.kv.bytes).host;
    randomise(bench, batch.qkv.host, batch.qkv.bytes / sizeof(uint16_t));
    const struct plan_chunk *chunks = plan_chunks(plan);
    for (int32_t index = 0; index < plan->chunk_count; index++) {
        add_tokens(&batch, &chunks[index]);
    }
    run_step(&batch);
    for (const struct plan_chunk *chunk = chunks; chunk < chunks + plan->chunk_count; chunk++) {
        for (int32_t index = 0; index < chunk->row_count * c->heads; index++) {
            check_head(&batch, chunk, chunk->first_row + index / c->heads, index % c->heads);
        }
    }
    bench_destroy(bench);
}

void case_batched_attention(void **state) {
    (void)state;
    for (size_t index = 0; index < COUNT_OF(CASES); index++) {
        check_batch(&CASES[index]);
    }
}
