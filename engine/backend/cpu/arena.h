/* Zeroed memory on huge pages, handed out in order and freed all at once. Pages are committed as
 * they are first touched. A zeroed struct is an empty arena. */
#pragma once

#include "engine/base/error.h"

struct arena {
    struct arena_region *newest;
    int64_t bytes; /* handed out */
};

/* Aligned to a cache line. */
MUST_CHECK void *arena_allocate(struct arena *arena, int64_t bytes, struct error *error);

/* The longest stretch of memory that has been handed out. The arena must not be empty. */
const char *arena_largest_run(const struct arena *arena, int64_t *bytes);

void arena_free(struct arena *arena);
