/* Finds added tokens, such as <|im_start|>, which are cut out of a text before it is split. */
#pragma once

#include "engine/base/buffer.h"

struct added_token {
    int32_t id;
    bool lstrip;      /* takes the white space before it */
    bool rstrip;      /* and after it */
    bool single_word; /* matches only where no word character touches it */
};

/* A trie of the tokens' texts. Zeroed, it is empty. */
struct added_tokens {
    struct buffer nodes;
    uint32_t roots[256]; /* by first byte; 0 is none */
};

struct added_match {
    size_t start;
    size_t end;
    int32_t id;
};

/* `content` must not be empty. False: out of memory. */
MUST_CHECK bool added_tokens_insert(struct added_tokens *tokens, const char *content, size_t length,
                                    struct added_token token);
void added_tokens_free(struct added_tokens *tokens);

/* The leftmost token from `from` on, and of those the longest. With none, the id is -1 and the
 * match is empty, at the end of the text. */
struct added_match added_tokens_find(const struct added_tokens *tokens, const char *text,
                                     size_t length, size_t from);
