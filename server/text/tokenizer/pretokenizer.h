/* Splits text into words, which BPE never merges across. Every supported pre-tokenizer is a stage
 * that cuts at the matches of one regular expression, and hands the pieces to the next. */
#pragma once

#include "engine/base/error.h"

#include <cjson/cJSON.h>

#define PCRE2_CODE_UNIT_WIDTH 8
#include <pcre2.h>

enum {
    PRETOKENIZER_MAX_STAGES = 16
};

struct pretokenizer_stage {
    pcre2_code *pattern; /* NULL: no cuts */
    bool drop_matches;
    bool drop_gaps;
    bool add_prefix_space;
};

struct pretokenizer {
    struct pretokenizer_stage stages[PRETOKENIZER_MAX_STAGES];
    int stage_count;
    bool has_byte_level;
    pcre2_match_context *limits;
};

/* Reads the "pre_tokenizer" into a zeroed one, which must be freed even after a failure. */
MUST_CHECK bool pretokenizer_load(struct pretokenizer *pretokenizer, const cJSON *description,
                                  struct error *error);
void pretokenizer_free(struct pretokenizer *pretokenizer);

/* Returns false to stop. */
typedef bool word_handler(void *context, const char *word, size_t length);

/* Hands over the words of valid UTF-8, none of them empty. Fails where the handler stops, and then
 * leaves the message to it. */
MUST_CHECK bool pretokenizer_split(const struct pretokenizer *pretokenizer, const char *text,
                                   size_t length, word_handler *handler, void *context,
                                   struct error *error);
