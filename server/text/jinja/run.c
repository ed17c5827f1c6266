#include "server/text/jinja/run.h"

#include <sanitizer/asan_interface.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum {
    BLOCK_BYTES = 32 << 10,
    ALIGNMENT = 8,
    MAX_MEMORY_BYTES = JINJA_MAX_MEMORY_MIB << 20,
};

struct block {
    struct block *next;
    char bytes[];
};

bool jinja_try(struct run *run, void (*work)(struct run *, void *), void *context,
               struct error *error) {
    run->error = error;
    if (setjmp(run->escape) != 0) {
        return false;
    }
    work(run, context);
    return true;
}

void jinja_release(struct run *run) {
    while (run->blocks) {
        struct block *block = run->blocks;
        run->blocks = block->next;
        free(block);
    }
}

void jinja_fail(struct run *run, const char *format, ...) {
    char cause[640];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(cause, sizeof cause, format, arguments);
    va_end(arguments);
    error_set(run->error, "%s (template line %d)", cause, run->line > 0 ? run->line : 1);
    longjmp(run->escape, 1);
}

static char *add_block(struct run *run, size_t bytes) {
    if (bytes > MAX_MEMORY_BYTES - run->held_bytes) {
        jinja_fail(run, "the template passed the limit of %d MiB of memory", JINJA_MAX_MEMORY_MIB);
    }
    struct block *block = malloc(sizeof *block + bytes);
    if (!block) {
        jinja_fail(run, "out of memory");
    }
    block->next = run->blocks;
    run->blocks = block;
    run->held_bytes += bytes;
    return block->bytes;
}

/* A large request gets a block to itself. In a shared one, AddressSanitizer is told which bytes
 * are in use. */
static char *take(struct run *run, size_t bytes) {
    if (bytes > BLOCK_BYTES / 8) {
        return add_block(run, bytes);
    }
    size_t padded = round_up(bytes + 1, ALIGNMENT);
    if (padded > run->spare_bytes) {
        run->spare = add_block(run, BLOCK_BYTES);
        run->spare_bytes = BLOCK_BYTES;
        ASAN_POISON_MEMORY_REGION(run->spare, BLOCK_BYTES);
    }
    char *taken = run->spare;
    run->spare += padded;
    run->spare_bytes -= padded;
    ASAN_UNPOISON_MEMORY_REGION(taken, bytes);
    return taken;
}

void *jinja_allocate(struct run *run, size_t bytes) {
    return memset(take(run, bytes), 0, bytes);
}

void jinja_append(struct run *run, struct store *store, const void *bytes, size_t length) {
    if (length == 0) {
        return;
    }
    jinja_spend(run, length / JINJA_BYTES_PER_STEP);
    size_t needed = store->length + length;
    if (!store->data || needed > store->capacity) {
        store->capacity = needed + max_i64(needed / 2, 32);
        char *data = take(run, store->capacity);
        store->data = store->data ? memcpy(data, store->data, store->length) : data;
    }
    memcpy(store->data + store->length, bytes, length);
    store->length = needed;
}
