#include "engine/backend/cpu/arena.h"

#include <stdlib.h>
#include <sys/mman.h>

#ifdef __SANITIZE_ADDRESS__
#include <sanitizer/asan_interface.h>
enum {
    GUARD_BYTES = 256
};
#else
#define ASAN_POISON_MEMORY_REGION(address, bytes)
#define ASAN_UNPOISON_MEMORY_REGION(address, bytes)
enum {
    GUARD_BYTES = 0
};
#endif

enum {
    HUGE_PAGE_BYTES = 2 << 20,
    REGION_BYTES = 256 << 20
};

struct arena_region {
    struct arena_region *older;
    char *mapping;
    int64_t size;
    int64_t used;
};

static bool add_region(struct arena *arena, int64_t bytes, struct error *error) {
    int64_t size = round_up(max_i64(bytes, REGION_BYTES), HUGE_PAGE_BYTES) + HUGE_PAGE_BYTES;
    char *mapping = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (mapping == MAP_FAILED) {
        return FAIL_ERRNO(error, "cannot reserve %.1f GiB of memory", (double)size / (1 << 30));
    }
    struct arena_region *region = malloc(sizeof *region);
    if (!region) {
        munmap(mapping, size);
        return FAIL_MEMORY(error);
    }
    madvise(mapping, size, MADV_HUGEPAGE); /* small pages are slower, but work */
    *region = (struct arena_region){
        .older = arena->newest,
        .mapping = mapping,
        .size = size,
        .used = -(uintptr_t)mapping % HUGE_PAGE_BYTES,
    };
    arena->newest = region;
    return true;
}

void *arena_allocate(struct arena *arena, int64_t bytes, struct error *error) {
    int64_t taken = round_up(bytes + GUARD_BYTES, CACHE_LINE_BYTES);
    bool fits = arena->newest && taken <= arena->newest->size - arena->newest->used;
    if (!fits && !add_region(arena, taken, error)) {
        return NULL;
    }
    char *memory = arena->newest->mapping + arena->newest->used;
    arena->newest->used += taken;
    arena->bytes += bytes;
    ASAN_POISON_MEMORY_REGION(memory + bytes, taken - bytes);
    return memory;
}

const char *arena_largest_run(const struct arena *arena, int64_t *bytes) {
    const struct arena_region *largest = arena->newest;
    for (const struct arena_region *region = largest->older; region; region = region->older) {
        largest = region->used > largest->used ? region : largest;
    }
    int64_t skipped = -(uintptr_t)largest->mapping % HUGE_PAGE_BYTES;
    *bytes = largest->used - skipped;
    ASAN_UNPOISON_MEMORY_REGION(largest->mapping, largest->used); /* the guards are part of it */
    return largest->mapping + skipped;
}

void arena_free(struct arena *arena) {
    while (arena->newest) {
        struct arena_region *region = arena->newest;
        arena->newest = region->older;
        ASAN_UNPOISON_MEMORY_REGION(region->mapping, region->used);
        munmap(region->mapping, region->size);
        free(region);
    }
}
