/* JSON through cJSON, with its silent failures closed. Any thread may call. */
#pragma once

#include "engine/base/buffer.h"
#include "engine/base/error.h"

#include <cjson/cJSON.h>

enum {
    JSON_MAX_DEPTH = 64,
    JSON_MAX_VALUES = 2000000
};

/* Parses one whole document, after a byte-order mark if there is one; free it with cJSON_Delete.
 * Refuses, by line and column, what cJSON would cut short or let through: invalid UTF-8, \u0000,
 * bad escapes and trailing text. Refuses a document past the two limits before building any of it.
 * A number that is not a short integer keeps its spelling in `valuestring`, so 64-bit integers
 * stay exact and 1.0 can be told from 1. */
MUST_CHECK cJSON *json_parse(const char *text, size_t length, struct error *error);

/* As json_parse, for a file of up to 256 MiB; errors name the path. */
MUST_CHECK cJSON *json_read_file(const char *path, struct error *error);

/* The same for `directory`/`name`; a file that is not there gives true and NULL. */
MUST_CHECK bool json_read_optional(const char *directory, const char *name, cJSON **document,
                                   struct error *error);

/* The member with exactly this name, and of two the later, as in Python. NULL where it is absent or
 * null, or `object` is no object. */
const cJSON *json_get(const cJSON *object, const char *name);

/* The member's text; NULL where it is absent or no string. */
const char *json_get_string(const cJSON *object, const char *name);

/* Whether `value` is a whole number that fits, and if so which, exactly. */
MUST_CHECK bool json_to_int64(const cJSON *value, int64_t *number);

/* Appends valid UTF-8, which may hold NUL, as a quoted string. */
void json_append_string(struct buffer *out, const char *text, size_t length);

/* The same for a C string; NULL gives null. */
void json_append_text(struct buffer *out, const char *text);
