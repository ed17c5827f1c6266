#include "engine/base/buffer.h"

#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

void buffer_free(struct buffer *buffer) {
    free(buffer->data);
    *buffer = buffer_make(buffer->max_bytes);
}

void buffer_clear(struct buffer *buffer) {
    buffer_truncate(buffer, 0);
    buffer->failed = false;
}

void buffer_truncate(struct buffer *buffer, size_t length) {
    buffer->length = length;
    if (buffer->data) {
        buffer->data[length] = '\0';
    }
}

/* Returns where `extra` more bytes and a NUL can go, or NULL. */
static char *reserve(struct buffer *buffer, size_t extra) {
    if (buffer->failed || extra > buffer->max_bytes - buffer->length) {
        buffer->failed = true;
        return NULL;
    }
    size_t needed = buffer->length + extra + 1;
    if (needed > buffer->capacity) {
        size_t capacity = max_i64(needed, max_i64(2 * buffer->capacity, 64));
        char *data = realloc(buffer->data, capacity);
        if (!data) {
            buffer->failed = true;
            return NULL;
        }
        buffer->data = data;
        buffer->capacity = capacity;
    }
    return buffer->data + buffer->length;
}

void buffer_append(struct buffer *buffer, const void *bytes, size_t length) {
    char *end = reserve(buffer, length);
    if (!end) {
        return;
    }
    if (length > 0) {
        memcpy(end, bytes, length);
    }
    buffer_truncate(buffer, buffer->length + length);
}

void buffer_append_text(struct buffer *buffer, const char *text) {
    buffer_append(buffer, text, strlen(text));
}

void buffer_printf(struct buffer *buffer, const char *format, ...) {
    char small[512];
    va_list arguments;
    va_start(arguments, format);
    size_t length = vsnprintf(small, sizeof small, format, arguments);
    va_end(arguments);
    if (length < sizeof small) {
        buffer_append(buffer, small, length);
        return;
    }
    char *end = reserve(buffer, length);
    if (end) {
        va_start(arguments, format);
        vsnprintf(end, length + 1, format, arguments);
        va_end(arguments);
        buffer->length += length;
    }
}

void buffer_append_replacing(struct buffer *buffer, const char *bytes, size_t length,
                             const char *pattern, const char *content) {
    size_t width = strlen(pattern);
    size_t done = 0;
    for (size_t at = 0; at + width <= length; at++) {
        if (at >= done && bytes[at] == pattern[0] && memcmp(bytes + at, pattern, width) == 0) {
            buffer_append(buffer, bytes + done, at - done);
            buffer_append_text(buffer, content);
            done = at + width;
        }
    }
    buffer_append(buffer, bytes + done, length - done);
}

void buffer_move(struct buffer *buffer, struct buffer *source) {
    buffer_append(buffer, source->data, source->length);
    buffer->failed |= source->failed;
    buffer_clear(source);
}
