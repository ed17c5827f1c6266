/* A sequence's life in a nutshell, and how it travels as trace events: cut into TRACE_REQUEST_PART
 * events of 16 bytes each, followed by a TRACE_REQUEST that spans the life. */
#pragma once

#include "engine/trace/trace.h"

enum {
    REQUEST_ID_BYTES = 129
};

enum request_ending {
    ENDING_UNFINISHED,
    ENDING_STOP,
    ENDING_LENGTH,
    ENDING_ABORT
};

/* A moment that has not come is 0. */
struct request_record {
    int64_t submitted_ns;
    int64_t scheduled_ns; /* the start of its first step */
    int64_t last_token_ns;
    uint32_t first_step;
    uint32_t last_step;
    int32_t choice;
    int32_t prompt_tokens;
    int32_t cached_tokens;
    int32_t output_tokens;
    enum request_ending ending;
    char id[REQUEST_ID_BYTES]; /* last, so that the parts may end with it */
};

enum {
    REQUEST_PART_BYTES = sizeof((struct trace_event){0}.values),
    MAX_REQUEST_PARTS = (sizeof(struct request_record) - 1) / REQUEST_PART_BYTES + 1
};

/* A part's `layer` is its index. */
union request_parts {
    struct request_record record;
    int64_t values[MAX_REQUEST_PARTS][2];
};

static inline const char *ending_name(enum request_ending ending) {
    return (const char *[]){"unfinished", "stop", "length", "abort"}[ending];
}
