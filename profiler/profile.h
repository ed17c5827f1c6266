/* One profile: what the front tells the ranks about it, where its files go, and its manifest. */
#pragma once

#include "engine/base/buffer.h"
#include "profiler/capture/recorder.h"

enum {
    INSTANCE_ID_BYTES = 65,
    PREFIX_BYTES = 129
};

/* Pointer-free: it is the start command. The ranks answer with each `struct recorder_report`. */
struct profile {
    char root[PATH_MAX]; /* absolute */
    char id[24];
    char instance_id[INSTANCE_ID_BYTES];
    char prefix[PREFIX_BYTES];
    struct trace_base base;
    int64_t first_step;
    int64_t last_step;
    int64_t max_bytes;
};

struct profile_command {
    bool stop; /* after profile.last_step */
    struct profile profile;
};

/* Whether text may be part of a file's name: `A-Za-z0-9._-`, the first alphanumeric. */
bool profile_name_is_valid(const char *name, size_t max_bytes);

/* Checks that every file's name fits, and makes the profile's folders. */
MUST_CHECK bool profile_make_folders(const struct profile *profile, struct error *error);

/* The recording of a rank, or of the FRONT. */
struct recording profile_recording(const struct profile *profile, int32_t rank);

struct profile_outcome {
    int32_t rank_count;
    const struct engine_rank *ranks;
    const struct recorder_report *reports; /* of each rank */
    struct recorder_report front;
    const char *ended_by;
};

/* Links the ranks' files into the root, and writes the manifest, to `manifest` and to disk. Fails
 * with the first thing that went wrong, a rank's file included; `manifest` is whole all the same.
 */
MUST_CHECK bool profile_finish(const struct profile *profile, const struct profile_outcome *outcome,
                               struct buffer *manifest, struct error *error);
