#include "server/completion/logprobs.h"

#include "engine/base/utf8.h"

#include <math.h>

#define IMPOSSIBLE_LOGPROB (-9999.0f) /* JSON has no infinity */

struct logprobs logprobs_make(const struct settings *settings, const struct tokenizer *tokenizer,
                              size_t max_bytes) {
    struct buffer list = buffer_make(max_bytes);
    return (struct logprobs){settings, tokenizer, list, list, list, list};
}

void logprobs_free(struct logprobs *logprobs) {
    buffer_free(&logprobs->tokens);
    buffer_free(&logprobs->values);
    buffer_free(&logprobs->alternatives);
    buffer_free(&logprobs->offsets);
}

static struct buffer *next_item(struct buffer *list) {
    if (list->length > 0) {
        buffer_append(list, ",", 1);
    }
    return list;
}

/* Nine digits, so that the same float is read back. */
static void append_value(struct buffer *out, float logprob) {
    buffer_printf(out, "%.9g", fmaxf(logprob, IMPOSSIBLE_LOGPROB));
}

static const char *token_bytes(const struct logprobs *logprobs, int32_t token, size_t *length) {
    *length = 0;
    return logprobs->tokenizer ? tokenizer_token_bytes(logprobs->tokenizer, token, length) : "";
}

/* Spellings are the keys of an object, so tokens with no text, or with part of a character, each
 * need one of their own. */
static void append_spelling(const struct logprobs *logprobs, struct buffer *out, int32_t token) {
    size_t length;
    const char *bytes = token_bytes(logprobs, token, &length);
    if (length == 0 || logprobs->settings->spell_tokens_as_ids) {
        buffer_printf(out, "\"token_id:%d\"", token);
    } else if (utf8_valid_length(bytes, length) == length) {
        json_append_string(out, bytes, length);
    } else {
        buffer_append_text(out, "\"bytes:");
        for (size_t i = 0; i < length; i++) {
            buffer_printf(out, "\\\\x%02x", (unsigned char)bytes[i]);
        }
        buffer_append_text(out, "\"");
    }
}

/* Leaves the object open. */
static void append_chat_entry(const struct logprobs *logprobs, struct buffer *out, int32_t token,
                              float logprob) {
    buffer_append_text(out, "{\"token\":");
    append_spelling(logprobs, out, token);
    buffer_append_text(out, ",\"logprob\":");
    append_value(out, logprob);
    buffer_append_text(out, ",\"bytes\":[");
    size_t length;
    const char *bytes = token_bytes(logprobs, token, &length);
    for (size_t i = 0; i < length; i++) {
        buffer_printf(out, "%s%d", i > 0 ? "," : "", (unsigned char)bytes[i]);
    }
    buffer_append_text(out, "]");
}

static void add_chat(struct logprobs *logprobs, const struct sample *sample) {
    struct buffer *out = next_item(&logprobs->tokens);
    append_chat_entry(logprobs, out, sample->token, sample->logprob);
    buffer_append_text(out, ",\"top_logprobs\":[");
    for (int32_t i = 0; i < sample->top_count; i++) {
        append_chat_entry(logprobs, out, sample->top[i].token, sample->top[i].logprob);
        buffer_append_text(out, i + 1 < sample->top_count ? "}," : "}");
    }
    buffer_append_text(out, "]}");
}

static void append_member(const struct logprobs *logprobs, struct buffer *out, int32_t token,
                          float logprob) {
    append_spelling(logprobs, out, token);
    buffer_append_text(out, ":");
    append_value(out, logprob);
}

/* The token itself is always among its alternatives. */
static void add_text(struct logprobs *logprobs, const struct sample *sample, int64_t offset) {
    append_spelling(logprobs, next_item(&logprobs->tokens), sample->token);
    append_value(next_item(&logprobs->values), sample->logprob);
    buffer_printf(next_item(&logprobs->offsets), "%lld", (long long)offset);

    struct buffer *out = next_item(&logprobs->alternatives);
    buffer_append_text(out, "{");
    append_member(logprobs, out, sample->token, sample->logprob);
    for (int32_t i = 0; i < sample->top_count; i++) {
        if (sample->top[i].token != sample->token) {
            buffer_append_text(out, ",");
            append_member(logprobs, out, sample->top[i].token, sample->top[i].logprob);
        }
    }
    buffer_append_text(out, "}");
}

void logprobs_add(struct logprobs *logprobs, const struct sample *sample, int64_t offset) {
    if (logprobs->settings->kind == REQUEST_CHAT) {
        add_chat(logprobs, sample);
    } else {
        add_text(logprobs, sample, offset);
    }
}

void logprobs_add_unscored(struct logprobs *logprobs, int32_t token) {
    append_spelling(logprobs, next_item(&logprobs->tokens), token);
    buffer_append_text(next_item(&logprobs->values), "null");
    buffer_append_text(next_item(&logprobs->alternatives), "null");
    buffer_append_text(next_item(&logprobs->offsets), "0");
}

static void take_list(struct buffer *list, const char *before, struct buffer *json) {
    buffer_append_text(json, before);
    buffer_move(json, list);
}

void logprobs_take(struct logprobs *logprobs, struct buffer *json) {
    if (logprobs->settings->kind == REQUEST_CHAT) {
        take_list(&logprobs->tokens, "{\"refusal\":null,\"content\":[", json);
    } else {
        take_list(&logprobs->tokens, "{\"tokens\":[", json);
        take_list(&logprobs->values, "],\"token_logprobs\":[", json);
        take_list(&logprobs->alternatives, "],\"top_logprobs\":[", json);
        take_list(&logprobs->offsets, "],\"text_offset\":[", json);
    }
    buffer_append_text(json, "]}");
}
