/* Attention over a segment of the paged cache, for a tile of queries that share a KV head: scores,
 * softmax, and the weighted sum of values. Keys and values are always read back from the cache, and
 * summed by absolute position, so a row's result does not depend on how its sequence was chunked.
 */

enum {
    SCORE_VECTORS = LANES < KV_TILE_TOKENS ? 2 : 1,
    VALUE_GROUP = 2 * LANES
};

/* Steps through a head's tiles without dividing. */
struct tile_cursor {
    const struct kv_head *head;
    int32_t block;
    int32_t tile;
};

INLINE struct tile_cursor cursor_at(const struct kv_head *head, int32_t position) {
    int32_t tile = position / KV_TILE_TOKENS;
    return (struct tile_cursor){head, tile / head->tiles_per_block, tile % head->tiles_per_block};
}

INLINE bf16_pair *next_tile(struct tile_cursor *cursor) {
    const struct kv_head *head = cursor->head;
    bf16_pair *keys = head->base + head->blocks[cursor->block] * head->block_stride +
                      cursor->tile * kv_tile_pairs(head->head_size, LANES);
    if (++cursor->tile == head->tiles_per_block) {
        cursor->tile = 0;
        cursor->block++;
    }
    return keys;
}

/* From a tile's keys to the values of the group that starts at `element`. */
INLINE int64_t values_offset(const struct kv_head *head, int32_t element) {
    return (head->head_size + element) / 2 * KV_TILE_TOKENS;
}

INLINE bf16_pair make_pair(float first, float second) {
    return bf16_from_float(first) | (bf16_pair)bf16_from_float(second) << 16;
}

static void store_kv(const struct kv_head *head, int32_t position, const float *key,
                     const float *value) {
    int32_t token = position % KV_TILE_TOKENS;
    int32_t size = head->head_size;
    struct tile_cursor cursor = cursor_at(head, position);
    bf16_pair *keys = next_tile(&cursor);
    for (int32_t pair = 0; pair < size / 2; pair++) {
        keys[pair * KV_TILE_TOKENS + token] = make_pair(key[2 * pair], key[2 * pair + 1]);
    }
    for (int32_t element = 0; element < size; element += VALUE_GROUP) {
        floats first = load_up_to(value + element, size - element, 0);
        int32_t left = size - element - LANES;
        floats second = left > 0 ? load_up_to(value + element + LANES, left, 0) : splat(0);
        bf16_pair *values = keys + values_offset(head, element) + token * LANES;
        for (int lane = 0; lane < LANES; lane++) {
            values[lane] = make_pair(first[lane], second[lane]);
        }
    }
}

struct attention_pass {
    const struct attention_tile *tile;
    const struct kv_head *head;
    int32_t length;
    struct tile_cursor start;
    struct tile_cursor following;
    int32_t following_length;
    float (*scores)[SEGMENT_TOKENS];
    float *sums;
};

/* Blocks are scattered, so the hardware cannot guess what comes next. To keep memory busy
 * throughout, scoring fetches the next keys and these keys' values, and weighing fetches the keys
 * of the following segment. */
INLINE void score_keys(int rows, const struct attention_pass *pass, const bf16_pair *keys,
                       const bf16_pair *upcoming, int32_t first) {
    floats sums[TILE_ROWS][SCORE_VECTORS] = {0};
    int64_t to_values = values_offset(pass->head, 0);
    const float *queries = (const float *)pass->tile->queries;
    for (int32_t pairs = pass->head->head_size / 2; pairs > 0; pairs--) {
        __builtin_prefetch(upcoming, 0, 2);
        __builtin_prefetch(keys + to_values, 0, 2);
        UNROLL
        for (int half = 0; half < 2; half++, queries += TILE_ROWS) {
            OPAQUE(keys);
            floats columns[SCORE_VECTORS];
            UNROLL
            for (int vector = 0; vector < SCORE_VECTORS; vector++) {
                columns[vector] = load_half(keys + vector * LANES, half);
            }
            UNROLL
            for (int row = 0; row < rows; row++) {
                floats query = splat(queries[row]);
                UNROLL
                for (int vector = 0; vector < SCORE_VECTORS; vector++) {
                    ACCUMULATE(sums[row][vector], query, columns[vector]);
                }
            }
        }
        keys += KV_TILE_TOKENS;
        upcoming += KV_TILE_TOKENS;
    }
    UNROLL
    for (int row = 0; row < rows; row++) {
        UNROLL
        for (int vector = 0; vector < SCORE_VECTORS; vector++) {
            store(pass->scores[row] + first + vector * LANES, sums[row][vector]);
        }
    }
}

INLINE void score_all(int rows, const struct attention_pass *pass) {
    struct tile_cursor cursor = pass->start;
    const bf16_pair *keys = next_tile(&cursor);
    for (int32_t first = 0; first < pass->length; first += KV_TILE_TOKENS) {
        const bf16_pair *upcoming =
            first + KV_TILE_TOKENS < pass->length ? next_tile(&cursor) : keys;
        for (int32_t token = 0; token < KV_TILE_TOKENS; token += SCORE_VECTORS * LANES) {
            score_keys(rows, pass, keys + token, upcoming, first + token);
        }
        keys = upcoming;
    }
}

/* One group of every row's output. It stops at the last row's own token: the rest of that tile is
 * another sequence's leavings, and even a zero weight would let a NaN through. */
INLINE void weigh_values(int rows, const struct attention_pass *pass, int32_t element) {
    floats sums[TILE_ROWS][2] = {0};
    struct tile_cursor cursor = pass->start;
    struct tile_cursor following = pass->following;
    int64_t offset = values_offset(pass->head, element);
    for (int32_t first = 0; first < pass->length; first += KV_TILE_TOKENS) {
        const bf16_pair *values = next_tile(&cursor) + offset;
        const bf16_pair *upcoming = first < pass->following_length
                                        ? next_tile(&following) + element / 2 * KV_TILE_TOKENS
                                        : values;
        int64_t end = min_i64(first + KV_TILE_TOKENS, pass->length);
        for (int64_t token = first; token < end; token++, values += LANES, upcoming += LANES) {
            __builtin_prefetch(upcoming, 0, 2);
            floats columns[2] = {load_half(values, 0), load_half(values, 1)};
            UNROLL
            for (int row = 0; row < rows; row++) {
                floats weight = splat(pass->scores[row][token]);
                ACCUMULATE(sums[row][0], weight, columns[0]);
                ACCUMULATE(sums[row][1], weight, columns[1]);
            }
        }
    }
    _Alignas(CACHE_LINE_BYTES) float results[TILE_ROWS][VALUE_GROUP];
    UNROLL
    for (int row = 0; row < rows; row++) {
        store(results[row], sums[row][0]);
        store(results[row] + LANES, sums[row][1]);
    }
    int32_t size = pass->head->head_size;
    for (int row = 0; row < rows; row++) {
        float *values = pass->sums + row * (SUM_VALUES + size) + SUM_VALUES + element;
        for (int32_t at = 0; at < VALUE_GROUP; at += LANES) {
            store_up_to(values + at, size - element - at, load(results[row] + at));
        }
    }
}

static void attend(const struct attention_tile *tile, const struct kv_segment *segment,
                   const struct kv_segment *following, float *sums) {
    _Alignas(CACHE_LINE_BYTES) float scores[TILE_ROWS][SEGMENT_TOKENS];
    struct attention_pass pass = {
        .tile = tile,
        .head = &segment->head,
        .length = segment->length,
        .start = cursor_at(&segment->head, segment->first),
        .following = cursor_at(&following->head, following->first),
        .following_length = following->length,
        .scores = scores,
        .sums = sums,
    };
    WITH_CONSTANT_ROWS(tile->rows, score_all, &pass)

    int32_t size = segment->head.head_size;
    int32_t padded = round_up(pass.length, LANES);
    for (int32_t row = 0; row < tile->rows; row++, sums += SUM_VALUES + size) {
        int32_t first_seen = min_i64(tile->oldest[row] - segment->first, padded);
        int32_t end_seen = max_i64(tile->positions[row] + 1 - segment->first, 0);
        for (int32_t token = 0; token < first_seen; token++) {
            scores[row][token] = -INFINITY;
        }
        for (int32_t token = end_seen; token < padded; token++) {
            scores[row][token] = -INFINITY;
        }
        sums[SUM_LARGEST] = largest(scores[row], padded);
        sums[SUM_WEIGHT] = exponentiate(scores[row], padded, sums[SUM_LARGEST],
                                        attention_scale(size), scores[row]);
    }
    for (int32_t element = 0; element < size; element += VALUE_GROUP) {
        WITH_CONSTANT_ROWS(tile->rows, weigh_values, &pass, element)
    }
}
