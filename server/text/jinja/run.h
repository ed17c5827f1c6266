/* One compilation or one render: its memory, its limits and its way out.
 *
 * Everything that a run allocates lives in its arena until jinja_release, and it holds nothing
 * else. A failure can therefore jump straight back to jinja_try, and no function in this folder
 * returns an error. One thread owns a run. */
#pragma once

#include "engine/base/error.h"

#include <setjmp.h>
#include <stddef.h>

enum {
    JINJA_MAX_STEPS = 20000000,
    JINJA_BYTES_PER_STEP = 32, /* work on text counts too, so that steps bound time */
    JINJA_MAX_DEPTH = 500,     /* of statements, expressions, macro calls and values together */
    JINJA_MAX_MEMORY_MIB = 256,
};

struct run {
    struct block *blocks;
    char *spare; /* the unused end of a block */
    size_t spare_bytes;
    size_t held_bytes;
    size_t steps;
    int depth;
    int line; /* the one being worked on, or 0 before the first */
    struct error *error;
    jmp_buf escape;
};

/* A growing array in the arena. What was appended never changes or goes away, even when the array
 * moves, so values may point into it. */
struct store {
    char *data;
    size_t length; /* in bytes */
    size_t capacity;
};

/* Calls `work` on a zeroed run; false if it failed. Release the run either way. */
MUST_CHECK bool jinja_try(struct run *run, void (*work)(struct run *, void *), void *context,
                          struct error *error);
void jinja_release(struct run *run);

_Noreturn void jinja_fail(struct run *run, const char *format, ...) PRINTF_LIKE(2);

/* Zeroed memory. */
void *jinja_allocate(struct run *run, size_t bytes) __attribute__((returns_nonnull));
void jinja_append(struct run *run, struct store *store, const void *bytes, size_t length);

static inline void jinja_spend(struct run *run, size_t steps) {
    run->steps += steps;
    if (run->steps > JINJA_MAX_STEPS) {
        jinja_fail(run, "the template passed the limit of %d steps", JINJA_MAX_STEPS);
    }
}

static inline void jinja_spend_bytes(struct run *run, size_t bytes) {
    jinja_spend(run, 1 + bytes / JINJA_BYTES_PER_STEP);
}

/* Every recursive function stands between these two. */
static inline void jinja_enter(struct run *run) {
    jinja_spend(run, 1);
    if (++run->depth > JINJA_MAX_DEPTH) {
        jinja_fail(run, "the template passed the limit of %d levels of nesting", JINJA_MAX_DEPTH);
    }
}

static inline void jinja_leave(struct run *run) {
    run->depth--;
}
