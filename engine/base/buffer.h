/* A growing run of bytes with a maximum size. An append that would pass the maximum, or that finds
 * no memory, does nothing and sets `failed`, as do all later ones: build first and check once. */
#pragma once

#include "engine/base/macros.h"

#include <stdbool.h>
#include <stddef.h>

struct buffer {
    char *data; /* NULL until the first append; then always followed by a NUL */
    size_t length;
    size_t capacity;
    size_t max_bytes;
    bool failed;
};

static inline struct buffer buffer_make(size_t max_bytes) {
    return (struct buffer){.max_bytes = max_bytes};
}

/* Frees the bytes and leaves an empty buffer with the same maximum. */
void buffer_free(struct buffer *buffer);

/* Empties the buffer and forgets a failure, keeping the memory. */
void buffer_clear(struct buffer *buffer);

/* Keeps the first `length` bytes, which must not be more than there are. */
void buffer_truncate(struct buffer *buffer, size_t length);

void buffer_append(struct buffer *buffer, const void *bytes, size_t length);
void buffer_append_text(struct buffer *buffer, const char *text);
void buffer_printf(struct buffer *buffer, const char *format, ...) PRINTF_LIKE(2);

/* Appends `bytes` with `content` in place of each `pattern`, which must not be empty. */
void buffer_append_replacing(struct buffer *buffer, const char *bytes, size_t length,
                             const char *pattern, const char *content);

/* Appends all of `source`, and its failure if it has one, and clears it. */
void buffer_move(struct buffer *buffer, struct buffer *source);

/* The contents as a C string; never NULL. */
static inline const char *buffer_text(const struct buffer *buffer) {
    return buffer->data ? buffer->data : "";
}
