#pragma once

#include <stddef.h>

#define UTF8_BOM "\xef\xbb\xbf"
#define UTF8_BOM_BYTES 3

/* The length of the longest prefix of `text` that is valid UTF-8. */
size_t utf8_valid_length(const char *text, size_t length);

/* How many characters valid UTF-8 holds. */
size_t utf8_character_count(const char *text, size_t length);
