#include "server/completion/prompt.h"

#include "engine/base/utf8.h"
#include "server/completion/chat.h"
#include "server/text/detokenizer.h"

#include <string.h>

enum {
    DEFAULT_TEXT_TOKENS = 16,
    MAX_TEXT_BYTES = 32 << 20
};

static struct prompt prompt_make(const struct served_model *model) {
    return (struct prompt){
        .ids = buffer_make((model->max_sequence_tokens - 1) * sizeof(int32_t)),
        .ids_json = buffer_make(SIZE_MAX),
        .echo = buffer_make(MAX_TEXT_BYTES),
        .offsets = buffer_make(SIZE_MAX),
    };
}

static bool encode(struct prompt *prompt, const char *text, size_t length,
                   const struct served_model *model, const struct settings *settings,
                   struct error *error) {
    if (!model->tokenizer) {
        return FAIL(error, "the model has no tokenizer; send token ids");
    }
    if (!tokenizer_encode(model->tokenizer, text, length, settings->add_special_tokens,
                          &prompt->ids, error)) {
        return false;
    }
    for (int32_t i = 0; i < prompt_length(prompt); i++) {
        if (prompt_ids(prompt)[i] >= model->config.vocab_size) {
            return FAIL(error, "holds token %d, which the tokenizer has but the model lacks",
                        prompt_ids(prompt)[i]);
        }
    }
    return true;
}

static bool read_ids(struct prompt *prompt, const cJSON *list, int32_t vocab_size,
                     struct error *error) {
    if (!cJSON_IsArray(list)) {
        return FAIL(error, "expected a string, a list of token ids, or a list of either");
    }
    for (const cJSON *item = list->child; item && !prompt->ids.failed; item = item->next) {
        int32_t token;
        if (!token_id_read(item, vocab_size, &token, error)) {
            return false;
        }
        buffer_append(&prompt->ids, &token, sizeof token);
    }
    return !prompt->ids.failed;
}

static bool refuse_tokens(const struct prompt *prompt, const char *field,
                          const struct served_model *model, struct refusal *refusal) {
    if (prompt->ids.failed) {
        refusal->code = CODE_TOO_LONG;
        error_set(&refusal->error,
                  "too long; the maximum context length is %d tokens, for the prompt and at least "
                  "one token of output",
                  model->max_sequence_tokens);
    }
    return REFUSE(refusal, field, "%s: %s", field, refusal->error.message);
}

static bool choose_max_tokens(struct prompt *prompt, const struct served_model *model,
                              const struct settings *settings, struct refusal *refusal) {
    int32_t room = model->max_sequence_tokens - prompt_length(prompt);
    prompt->max_tokens = settings->max_tokens;
    if (settings->max_tokens == NO_MAX_TOKENS) {
        int32_t usual = settings->kind == REQUEST_TEXT ? DEFAULT_TEXT_TOKENS : INT32_MAX;
        prompt->max_tokens = min_i64(room, min_i64(usual, settings->default_max_tokens));
    }
    if (prompt->max_tokens > room) {
        refusal->code = CODE_TOO_LONG;
        return REFUSE(refusal, "max_tokens",
                      "max_tokens: %d is too many; the maximum context length is %d tokens, and "
                      "the prompt's %d leave %d",
                      prompt->max_tokens, model->max_sequence_tokens, prompt_length(prompt), room);
    }
    return settings->sampling.min_tokens <= prompt->max_tokens ||
           REFUSE(refusal, "min_tokens", "min_tokens: expected at most max_tokens, which is %d",
                  prompt->max_tokens);
}

static void decode_echo(struct prompt *prompt, const struct tokenizer *tokenizer) {
    struct detokenizer detokenizer = detokenizer_make(tokenizer, false);
    for (int32_t i = 0; i < prompt_length(prompt); i++) {
        detokenizer_push(&detokenizer, prompt_ids(prompt)[i], &prompt->echo);
    }
    detokenizer_finish(&detokenizer, &prompt->echo);
}

/* A token whose text is not next in the echo, such as an added BOS, takes up no room in it. */
static void find_offsets(struct prompt *prompt, const struct tokenizer *tokenizer) {
    struct detokenizer detokenizer = detokenizer_make(tokenizer, false);
    struct buffer piece = buffer_make(MAX_TEXT_BYTES);
    const char *echo = buffer_text(&prompt->echo);
    size_t at = 0;
    int32_t characters = 0;
    for (int32_t i = 0; i < prompt_length(prompt); i++) {
        buffer_append(&prompt->offsets, &characters, sizeof characters);
        buffer_clear(&piece);
        if (tokenizer) {
            detokenizer_push(&detokenizer, prompt_ids(prompt)[i], &piece);
        }
        const char *text = buffer_text(&piece);
        bool added_space = text[0] == ' ' && echo[at] != ' '; /* by SentencePiece */
        size_t length = piece.length - added_space;
        if (length <= prompt->echo.length - at &&
            memcmp(echo + at, text + added_space, length) == 0) {
            characters += utf8_character_count(echo + at, length);
            at += length;
        }
    }
    prompt->echo_characters = utf8_character_count(echo, prompt->echo.length);
    buffer_free(&piece);
}

/* What follows once the ids, and the echo's text if it is wanted, are known. */
static bool finish(struct prompt *prompt, const char *field, const struct served_model *model,
                   const struct settings *settings, struct refusal *refusal) {
    if (prompt_length(prompt) == 0) {
        return REFUSE(refusal, field, "%s: is empty; at least one token is needed", field);
    }
    if (!choose_max_tokens(prompt, model, settings, refusal)) {
        return false;
    }
    if (settings->echo) {
        find_offsets(prompt, model->tokenizer);
    }
    for (int32_t i = 0; settings->return_token_ids && i < prompt_length(prompt); i++) {
        buffer_printf(&prompt->ids_json, "%s%d", i > 0 ? "," : "", prompt_ids(prompt)[i]);
    }
    return !(prompt->echo.failed || prompt->offsets.failed || prompt->ids_json.failed) ||
           REFUSE(refusal, field, "%s: too large to send back", field);
}

bool prompt_read(struct prompt *prompt, const cJSON *value, const struct served_model *model,
                 const struct settings *settings, struct refusal *refusal) {
    *prompt = prompt_make(model);
    const char *text = cJSON_GetStringValue(value);
    if (!(text ? encode(prompt, text, strlen(text), model, settings, &refusal->error)
               : read_ids(prompt, value, model->config.vocab_size, &refusal->error))) {
        return refuse_tokens(prompt, "prompt", model, refusal);
    }
    if (settings->echo && text) {
        buffer_append_text(&prompt->echo, text);
    } else if (settings->echo && model->tokenizer) {
        decode_echo(prompt, model->tokenizer);
    }
    return finish(prompt, "prompt", model, settings, refusal);
}

bool prompt_read_chat(struct prompt *prompt, cJSON *body, const struct served_model *model,
                      const struct settings *settings, struct refusal *refusal) {
    *prompt = prompt_make(model);
    struct buffer text = buffer_make(MAX_TEXT_BYTES);
    bool ok =
        chat_render(model->chat_template, body, settings->add_generation_prompt, &text, refusal) &&
        (encode(prompt, buffer_text(&text), text.length, model, settings, &refusal->error) ||
         refuse_tokens(prompt, "messages", model, refusal));
    buffer_free(&text);
    return ok && finish(prompt, "messages", model, settings, refusal);
}

void prompt_free(struct prompt *prompt) {
    buffer_free(&prompt->ids);
    buffer_free(&prompt->ids_json);
    buffer_free(&prompt->echo);
    buffer_free(&prompt->offsets);
}
