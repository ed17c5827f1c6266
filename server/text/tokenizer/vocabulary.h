/* Tokens by id and by spelling. A byte-level vocabulary spells each byte as one printable character
 * (a space is "Ġ"). A SentencePiece one spells a space as "▁" and a lone byte as "<0x0A>". So a
 * token has both a spelling and the bytes that it stands for. */
#pragma once

#include "engine/base/buffer.h"
#include "engine/base/error.h"

#include <cjson/cJSON.h>

#define METASPACE "▁"

enum {
    VOCABULARY_MAX_TOKENS = 1 << 22
};

/* Offsets into the vocabulary's text. An id that no token has is all zeros. */
struct token {
    uint32_t spelling_offset;
    uint32_t spelling_length;
    uint32_t bytes_offset;
    uint32_t bytes_length;
    bool special;
    bool added_only; /* not in the model's own vocabulary, so BPE never gives it */
};

struct vocabulary {
    bool byte_level;      /* or else SentencePiece's */
    struct token *tokens; /* [size] */
    int32_t size;
    int32_t *slots; /* [slot_mask + 1]: an open hash table of ids by spelling; -1 is free */
    uint32_t slot_mask;
    struct buffer text;
};

/* Reads the model's "vocab" and the "added_tokens" into a zeroed vocabulary, which must be freed
 * even after a failure. */
MUST_CHECK bool vocabulary_load(struct vocabulary *vocabulary, const cJSON *vocab,
                                const cJSON *added_tokens, bool byte_level, struct error *error);
void vocabulary_free(struct vocabulary *vocabulary);

/* Makes a SentencePiece token stand for what another spelling does. False: out of memory. */
MUST_CHECK bool vocabulary_decode_as(struct vocabulary *vocabulary, int32_t id,
                                     const struct buffer *spelling);

/* The id of a spelling, or -1. */
int32_t vocabulary_find(const struct vocabulary *vocabulary, const char *spelling, size_t length);

/* NULL where no token has this id. */
const struct token *vocabulary_token(const struct vocabulary *vocabulary, int64_t id);

/* Appends the spelling of any bytes, one by one. */
void vocabulary_spell(const struct vocabulary *vocabulary, const char *bytes, size_t length,
                      struct buffer *spelling);
