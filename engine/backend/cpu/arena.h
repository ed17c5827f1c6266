/* Zeroed memory on huge pages, handed out in order and freed all at once. Pages are committed as
 * they are first touched. A zeroed struct is an empty arena. */
#pragma once

#include "engine/base/error.h"

struct arena {
    struct arena_region *newest;
};

/* Aligned to a cache line. */
MUST_CHECK void *arena_allocate(struct arena *arena, int64_t bytes, struct error *error);
void arena_free(struct arena *arena);
