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

/* Which pieces get a space before them, unless they start with one. */
enum prefix_scheme {
    PREFIX_NEVER,
    PREFIX_FIRST, /* of the whole text, so not one that follows an added token */
    PREFIX_ALWAYS
};

struct pretokenizer_stage {
    pcre2_code *pattern; /* NULL: no cuts */
    bool drop_matches;
    bool drop_gaps;
    const char *space; /* how it writes a space; NULL unless it must be the last stage */
    enum prefix_scheme prefix;
};

struct pretokenizer {
    struct pretokenizer_stage stages[PRETOKENIZER_MAX_STAGES];
    int stage_count;
    bool has_byte_level;
    pcre2_match_context *limits;
};

/* Reads the "pre_tokenizer", which may be NULL, into a zeroed one, which must be freed even after a
 * failure. */
MUST_CHECK bool pretokenizer_load(struct pretokenizer *pretokenizer, const cJSON *description,
                                  struct error *error);
void pretokenizer_free(struct pretokenizer *pretokenizer);

/* Returns false to stop. */
typedef bool word_handler(void *context, const char *word, size_t length);

/* Hands over the words of valid UTF-8, none of them empty. Fails where the handler stops, and then
 * leaves the message to it. */
MUST_CHECK bool pretokenizer_split(const struct pretokenizer *pretokenizer, const char *text,
                                   size_t length, bool is_first, word_handler *handler,
                                   void *context, struct error *error);
