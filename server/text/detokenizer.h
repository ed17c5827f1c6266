/* Token ids to text, one at a time. What it appends is always valid UTF-8: the first bytes of a
 * character wait for the rest, and bytes that can never be one become U+FFFD. The pieces join to
 * what `tokenizers` decodes from all the ids at once. */
#pragma once

#include "server/text/tokenizer.h"

/* Holds no memory of its own, and may be copied. */
struct detokenizer {
    const struct tokenizer *tokenizer;
    bool skip_special_tokens;
    uint8_t pending_length;
    char pending[4];
};

struct detokenizer detokenizer_make(const struct tokenizer *tokenizer, bool skip_special_tokens);

/* An id that the tokenizer does not have gives no text. */
void detokenizer_push(struct detokenizer *detokenizer, int32_t id, struct buffer *text);

/* Ends the text: an unfinished character becomes U+FFFD. */
void detokenizer_finish(struct detokenizer *detokenizer, struct buffer *text);
