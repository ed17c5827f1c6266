/* utf8proc decomposes and composes. The step between, putting marks in order, is done here, since
 * utf8proc's is quadratic: a prompt of one letter and a million accents would stall it. */
#include "server/text/tokenizer/nfc.h"

#include <stdlib.h>
#include <string.h>
#include <utf8proc.h>

enum {
    MAX_DECOMPOSITION = 4,
    CLASS_COUNT = 256,
    HANGUL_O_YAE = 0x11a7, /* composes with nothing, but utf8proc drops it after a syllable */
};

static int combining_class(int32_t character) {
    return utf8proc_get_property(character)->combining_class;
}

/* A stable counting sort by combining class. */
static bool sort_marks(int32_t *marks, size_t count) {
    int32_t *sorted = malloc(count * sizeof *sorted);
    if (!sorted) {
        return false;
    }
    uint32_t starts[CLASS_COUNT + 1] = {0};
    for (size_t at = 0; at < count; at++) {
        starts[combining_class(marks[at]) + 1]++;
    }
    for (int class = 1; class < CLASS_COUNT; class ++) {
        starts[class] += starts[class - 1];
    }
    for (size_t at = 0; at < count; at++) {
        sorted[starts[combining_class(marks[at])]++] = marks[at];
    }
    memcpy(marks, sorted, count * sizeof *marks);
    free(sorted);
    return true;
}

static bool order_marks(int32_t *characters, size_t count) {
    for (size_t start = 0, end = 0; start < count; start = ++end) {
        while (end < count && combining_class(characters[end]) > 0) {
            end++;
        }
        if (end - start > 1 && !sort_marks(characters + start, end - start)) {
            return false;
        }
    }
    return true;
}

/* Moves decomposed characters to `normalized`, as composed UTF-8. */
static bool compose(struct buffer *characters, struct buffer *normalized) {
    int32_t *decomposed = (int32_t *)characters->data;
    size_t count = characters->length / sizeof *decomposed;
    if (characters->failed || !order_marks(decomposed, count)) {
        return false;
    }
    if (count > 0) {
        size_t bytes = utf8proc_reencode(decomposed, count, UTF8PROC_COMPOSE | UTF8PROC_STABLE);
        buffer_append(normalized, decomposed, bytes);
    }
    buffer_clear(characters);
    return true;
}

static bool append_normalized(const char *text, size_t length, struct buffer *characters,
                              struct buffer *normalized) {
    for (size_t at = 0; at < length;) {
        int32_t character;
        int32_t parts[MAX_DECOMPOSITION];
        at += utf8proc_iterate((const uint8_t *)text + at, length - at, &character);
        if (character == HANGUL_O_YAE && !compose(characters, normalized)) {
            return false;
        }
        size_t count =
            utf8proc_decompose_char(character, parts, COUNT_OF(parts), UTF8PROC_DECOMPOSE, NULL);
        buffer_append(characters, parts, count * sizeof *parts);
    }
    return compose(characters, normalized);
}

/* Only the runs outside ASCII can change, each with the one character before it. */
bool nfc_normalize(const char *text, size_t length, struct buffer *normalized) {
    buffer_clear(normalized);
    struct buffer characters = buffer_make(SIZE_MAX);
    bool ok = true;
    size_t copied = 0;
    for (size_t at = 0; ok && at < length; at++) {
        if ((uint8_t)text[at] < 0x80) {
            continue;
        }
        size_t start = at > 0 ? at - 1 : 0;
        while (at < length && (uint8_t)text[at] >= 0x80) {
            at++;
        }
        buffer_append(normalized, text + copied, start - copied);
        ok = append_normalized(text + start, at - start, &characters, normalized);
        copied = at;
    }
    buffer_append(normalized, text + copied, length - copied);
    buffer_free(&characters);
    return ok && !normalized->failed;
}
