/* The KV cache's blocks: who holds them, and which full ones can be found again by their tokens.
 *
 * A cached block is named by a prefix id, which stands for all the tokens up to the block's end and
 * is never used twice. A look-up compares the parent's id and the block's tokens themselves, so a
 * hash collision can cost time but never give a wrong hit. */
#pragma once

#include "engine/base/error.h"

enum {
    NO_BLOCK = -1,
    EMPTY_PREFIX = 1
};

struct block_pool;

MUST_CHECK struct block_pool *block_pool_create(int32_t block_count, int32_t block_size);
void block_pool_destroy(struct block_pool *pool);

/* Blocks that nobody holds, cached ones included. */
int32_t block_pool_free_count(const struct block_pool *pool);
int32_t block_pool_holders(const struct block_pool *pool, int32_t block);

/* Takes a free block: an uncached one if there is any, else the one least recently released. */
int32_t block_pool_allocate(struct block_pool *pool);
void block_pool_hold(struct block_pool *pool, int32_t block);
void block_pool_release(struct block_pool *pool, int32_t block);

/* The block that continues `*prefix` with these tokens, or NO_BLOCK. A hit extends `*prefix`. */
int32_t block_pool_find(const struct block_pool *pool, uint64_t *prefix, const int32_t *tokens);

/* Offers a held, full block to the cache, and extends `*prefix` by its tokens. */
void block_pool_cache(struct block_pool *pool, int32_t block, uint64_t *prefix,
                      const int32_t *tokens);

/* Empties the cache. Blocks that are held stay so. */
void block_pool_forget(struct block_pool *pool);

/* Checks the pool's lists, and its counts against `holders`, which has one for each block. */
MUST_CHECK bool block_pool_audit(const struct block_pool *pool, const int32_t *holders,
                                 struct error *error);
