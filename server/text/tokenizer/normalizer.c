#include "server/text/tokenizer/normalizer.h"

#include "engine/base/json.h"
#include "server/text/tokenizer/nfc.h"

#include <string.h>

static bool compose(const struct normalizer_step *step, const struct buffer *text,
                    struct buffer *out) {
    (void)step;
    return nfc_normalize(text->data, text->length, out);
}

static bool prepend(const struct normalizer_step *step, const struct buffer *text,
                    struct buffer *out) {
    buffer_append_text(out, step->content);
    buffer_append(out, text->data, text->length);
    return !out->failed;
}

static bool replace(const struct normalizer_step *step, const struct buffer *text,
                    struct buffer *out) {
    buffer_append_replacing(out, text->data, text->length, step->pattern, step->content);
    return !out->failed;
}

static const struct normalizer_type {
    const char *name;
    bool has_pattern;
    const char *content_field; /* or NULL */
    bool (*apply)(const struct normalizer_step *, const struct buffer *text, struct buffer *out);
} TYPES[] = {
    {"NFC", false, NULL, compose},
    {"Prepend", false, "prepend", prepend},
    {"Replace", true, "content", replace},
};

static bool read_text(const cJSON *object, const char *name, char *text, struct error *error) {
    const char *given = json_get_string(object, name);
    if (!given || !given[0] || strlen(given) > NORMALIZER_MAX_TEXT_BYTES) {
        return FAIL(error, "only a \"%s\" of 1 to %d bytes is supported", name,
                    NORMALIZER_MAX_TEXT_BYTES);
    }
    memcpy(text, given, strlen(given) + 1);
    return true;
}

static bool add_step(struct normalizer *normalizer, const struct normalizer_type *type,
                     const cJSON *description, struct error *error) {
    if (normalizer->step_count == NORMALIZER_MAX_STEPS) {
        return FAIL(error, "more than the limit of %d steps", NORMALIZER_MAX_STEPS);
    }
    struct normalizer_step *step = &normalizer->steps[normalizer->step_count++];
    step->type = type;
    return (!type->has_pattern ||
            read_text(json_get(description, "pattern"), "String", step->pattern, error)) &&
           (!type->content_field ||
            read_text(description, type->content_field, step->content, error));
}

bool normalizer_load(struct normalizer *normalizer, const cJSON *description, struct error *error) {
    const char *name = json_get_string(description, "type");
    if (!description || (name && strcmp(name, "Sequence") == 0)) {
        const cJSON *members = json_get(description, "normalizers");
        const cJSON *member;
        cJSON_ArrayForEach (member, members) {
            if (!normalizer_load(normalizer, member, error)) {
                return false;
            }
        }
        return true;
    }
    for (size_t row = 0; name && row < COUNT_OF(TYPES); row++) {
        if (strcmp(name, TYPES[row].name) == 0) {
            return add_step(normalizer, &TYPES[row], description, error) ||
                   FAIL_CONTEXT(error, "%s", name);
        }
    }
    return FAIL(error, "%.80s is not supported (only NFC, Prepend, Replace and Sequence)",
                name ? name : "null");
}

bool normalizer_apply(const struct normalizer *normalizer, struct buffer *text) {
    bool ok = !text->failed;
    for (int index = 0; ok && index < normalizer->step_count; index++) {
        const struct normalizer_step *step = &normalizer->steps[index];
        struct buffer rewritten = buffer_make(text->max_bytes);
        ok = step->type->apply(step, text, &rewritten);
        buffer_free(text);
        *text = rewritten;
    }
    return ok;
}
