/* One rank's weights on its device. */
#pragma once

#include "engine/model/shard.h"

struct layer_weights {
    struct norm attention_norm;
    struct matrix qkv;
    struct head_norms head_norms;
    struct matrix attention_output;
    struct norm mlp_norm;
    struct matrix up; /* with the gate, where there is one */
    struct matrix down;
};

struct weights {
    struct embedding tokens;
    struct embedding positions;
    struct layer_weights *layers; /* free() it; the back end owns all the rest */
    struct norm final_norm;
    struct matrix head;
};

/* Loads from `directory`, or where that is NULL makes random weights, which depend on the seed and
 * not on the sharding. */
MUST_CHECK bool weights_load(const struct model_config *config, const struct shard *shard,
                             const char *directory, uint64_t seed, struct backend *backend,
                             struct weights *weights, struct error *error);
