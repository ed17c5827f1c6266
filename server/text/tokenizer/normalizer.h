/* Rewrites text before it is split into words, in the steps that a tokenizer.json lists. */
#pragma once

#include "engine/base/buffer.h"
#include "engine/base/error.h"

#include <cjson/cJSON.h>

enum {
    NORMALIZER_MAX_STEPS = 8,
    NORMALIZER_MAX_TEXT_BYTES = 15
};

struct normalizer_step {
    const struct normalizer_type *type;
    char pattern[NORMALIZER_MAX_TEXT_BYTES + 1];
    char content[NORMALIZER_MAX_TEXT_BYTES + 1];
};

/* Holds no memory of its own. */
struct normalizer {
    struct normalizer_step steps[NORMALIZER_MAX_STEPS];
    int step_count;
};

/* Reads the "normalizer", which may be NULL, into a zeroed one. */
MUST_CHECK bool normalizer_load(struct normalizer *normalizer, const cJSON *description,
                                struct error *error);

/* Rewrites valid UTF-8 that is not empty. False: no room, or out of memory. */
MUST_CHECK bool normalizer_apply(const struct normalizer *normalizer, struct buffer *text);
