/* How a model is divided among ranks: each axis of its weights has a range on each rank. */
#pragma once

#include "engine/backend/backend.h"

enum axis {
    AXIS_HIDDEN, /* never divided */
    AXIS_QUERY,
    AXIS_KV,
    AXIS_MLP,
    AXIS_VOCAB, /* the same count on every rank, so the last ones may run past the total */
    AXIS_POSITIONS,
    AXIS_COUNT
};

struct range {
    int32_t first;
    int32_t count;
    int32_t total;
};

struct shard {
    struct range axes[AXIS_COUNT];
    struct backend_shape shape;
};

MUST_CHECK bool shard_check(const struct model_config *config, int32_t rank_count,
                            struct error *error);

/* Attention is divided by KV heads, unevenly where it must be. With more ranks than KV heads, some
 * ranks hold the same KV head and divide its query heads. */
struct shard shard_of(const struct model_config *config, int32_t rank, int32_t rank_count);
