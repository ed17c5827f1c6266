/* The profile folder, with what earlier runs left in it. `root` is its absolute path. Nothing that
 * is named from outside, and no link, leads out of it. Any thread may call; all but the first call
 * may take long, so not the engine's. */
#pragma once

#include "engine/base/json.h"

#include <limits.h>

enum store_result {
    STORE_OK,
    STORE_MISSING,
    STORE_FAILED
};

/* Turns a start's `output_dir`, absolute or relative to the root, into an absolute path; or says
 * why it is refused. It makes nothing. */
MUST_CHECK bool store_place_output(const char *root, const char *wanted, char path[PATH_MAX],
                                   struct error *error);

/* The manifests, newest first, as an array; NULL for want of memory. */
MUST_CHECK cJSON *store_list(const char *root);

/* A profile's manifest and its real folder; NULL where there is no such profile. */
MUST_CHECK cJSON *store_find(const char *root, const char *id, char directory[PATH_MAX]);

/* Opens a file that the profile's manifest lists, making it first where it is the merged trace or
 * the report. */
MUST_CHECK enum store_result store_open(const char *root, const char *id, const char *name,
                                        int *descriptor, struct error *error);

/* Deletes automatic profiles until they fit in `max_bytes`: the oldest first, but each hour's first
 * and worst only after all others, and never the newest. */
void store_trim(const char *root, int64_t max_bytes);
