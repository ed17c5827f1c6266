#include "engine/base/utf8.h"

#include <utf8proc.h>

size_t utf8_valid_length(const char *text, size_t length) {
    const utf8proc_uint8_t *bytes = (const utf8proc_uint8_t *)text;
    size_t at = 0;
    while (at < length) {
        utf8proc_int32_t code_point;
        utf8proc_ssize_t width =
            bytes[at] < 0x80 ? 1 : utf8proc_iterate(bytes + at, length - at, &code_point);
        if (width < 0) {
            break;
        }
        at += width;
    }
    return at;
}

size_t utf8_character_count(const char *text, size_t length) {
    size_t count = 0;
    for (size_t at = 0; at < length; at++) {
        count += (text[at] & 0xc0) != 0x80;
    }
    return count;
}
