/* One model's part of Hugging Face's cache, which huggingface_hub reads and writes too:
 *
 *     models--OWNER--NAME/blobs/ETAG               a whole, verified file
 *                         blobs/ETAG.incomplete    one on its way
 *                         snapshots/COMMIT/FILE    a relative link to its blob
 *                         .no_exist/COMMIT/FILE    the hub said that there is no such file
 *                         trees/COMMIT.json        every file of a commit; left by `hf download`
 *                         refs/REVISION            a commit
 *     .locks/models--OWNER--NAME/ETAG.lock         held by whoever writes that blob
 *
 * Every name that becomes part of a path must first pass its test below. */
#pragma once

#include "engine/base/error.h"

#include <limits.h>
#include <stddef.h>

enum {
    SHA1_DIGITS = 40,
    SHA256_DIGITS = 64,
};

struct hub_cache {
    char folder[PATH_MAX];
    char locks[PATH_MAX];
    char commit[SHA1_DIGITS + 1]; /* the snapshot that calls refer to; empty until it is known */
};

enum hub_presence {
    HUB_PRESENT,
    HUB_ABSENT,  /* the commit is known to have no such file */
    HUB_MISSING, /* it is known to have one, which is not cached */
    HUB_UNKNOWN,
};

bool hub_is_model_id(const char *text);
bool hub_is_revision(const char *text);
bool hub_is_file_name(const char *text);
bool hub_is_hash(const char *text, size_t digits);

/* Reads which commit the revision stood for when it was last fetched, if ever. Writes nothing. */
MUST_CHECK bool hub_cache_open(struct hub_cache *cache, const char *root, const char *model,
                               const char *revision, struct error *error);

/* The path of a file of the snapshot. */
MUST_CHECK bool hub_cache_path(const struct hub_cache *cache, const char *name, char path[PATH_MAX],
                               struct error *error);

enum hub_presence hub_cache_look_up(const struct hub_cache *cache, const char *name);

/* Waits for a blob's lock. `descriptor` starts as -1 and is the caller's to close, even after a
 * failure. That releases the lock, as does the end of the process. */
MUST_CHECK bool hub_cache_lock(const struct hub_cache *cache, const char *etag, int *descriptor,
                               struct error *error);

/* Call with the blob's lock held. */
MUST_CHECK bool hub_cache_link(const struct hub_cache *cache, const char *name, const char *etag,
                               struct error *error);

MUST_CHECK bool hub_cache_note_absent(const struct hub_cache *cache, const char *name,
                                      struct error *error);
MUST_CHECK bool hub_cache_note_revision(const struct hub_cache *cache, const char *revision,
                                        struct error *error);
