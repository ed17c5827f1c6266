/* A large text file, gzipped or not, that is written fast and appears by rename.
 *
 * Between two calls of output_flush_if_due, at most OUTPUT_SLACK_BYTES may be put: the put
 * functions check nothing. The first failure is kept for output_close. */
#pragma once

#include "engine/base/error.h"

#include <limits.h>
#include <string.h>
#include <zlib.h>

enum {
    OUTPUT_FLUSH_BYTES = 128 << 10,
    OUTPUT_SLACK_BYTES = 16 << 10
};

struct output {
    char *end; /* of the text */
    int descriptor;
    gzFile file;
    int write_errno;
    char path[PATH_MAX];
    char partial_path[PATH_MAX];
    char text[OUTPUT_FLUSH_BYTES + OUTPUT_SLACK_BYTES];
};

/* Until it is closed the file is `partial_path`, which is replaced if it exists. */
MUST_CHECK bool output_open(struct output *output, const char *path, const char *partial_path,
                            bool gzip, struct error *error);

/* Puts the file in place if it is `whole` and every write worked; else leaves nothing. */
MUST_CHECK bool output_close(struct output *output, bool whole, int64_t *file_bytes,
                             struct error *error);

void output_flush_if_due(struct output *output);

static inline void put_text(struct output *output, const char *text) {
    output->end = mempcpy(output->end, text, strlen(text));
}

void put_number(struct output *output, int64_t number);

/* As microseconds, with three decimals. */
void put_time(struct output *output, int64_t ns);

/* As a JSON string; up to a kilobyte of valid UTF-8. */
void put_string(struct output *output, const char *text);

/* For what is rare: it is ten times slower than the others. */
void put_format(struct output *output, const char *format, ...) PRINTF_LIKE(2);

/* A number and the text before it: `put_field(output, ",\"step\":", 3)`. */
static inline void put_field(struct output *output, const char *before, int64_t number) {
    put_text(output, before);
    put_number(output, number);
}
