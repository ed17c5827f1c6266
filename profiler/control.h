/* The front's side of profiling: one state machine that starts and stops every rank's recording and
 * writes the manifest.
 *
 * The engine's thread owns it. That thread calls profiler_poll whenever profiler_fd is readable;
 * listeners run inside profiler_poll or engine_poll, never inside the call that asked. */
#pragma once

#include "engine/base/buffer.h"
#include "engine/base/json.h"
#include "engine/engine.h"

struct profiler_options {
    const char *directory;
    const char *instance_id; /* NULL: the launch time in ns */
};

enum profiler_state {
    PROFILER_IDLE,
    PROFILER_RECORDING,
    PROFILER_WRITING
};

/* What a start may ask for. Pointer-free. */
struct profile_request {
    char prefix[129];  /* of the rank files' names, or empty */
    int64_t max_steps; /* 0: until stopped */
    int64_t max_bytes; /* of one rank's uncompressed JSON */
};

struct profiler_listener {
    void *context;
    /* Every rank has the start command. */
    void (*on_started)(void *context, const char *id);
    /* The profile has ended, whether by a stop or by a limit. `failure` names the rank and the
     * cause where a file could not be written, and is NULL otherwise. */
    void (*on_written)(void *context, const char *manifest_json, const char *failure);
};

struct profiler;

MUST_CHECK struct profiler *profiler_create(const struct profiler_options *options,
                                            struct engine *engine,
                                            const struct profiler_listener *listener,
                                            struct error *error);

/* Before the engine's. To keep a recording, first stop it and poll until it is idle. Takes NULL. */
void profiler_destroy(struct profiler *profiler);

int profiler_fd(const struct profiler *profiler);
void profiler_poll(struct profiler *profiler);

enum profiler_state profiler_state(const struct profiler *profiler);

/* Reads a start's body, which may be NULL. On failure `*field` names the member at fault. Any
 * thread may call. */
MUST_CHECK bool profile_request_parse(const cJSON *body, struct profile_request *request,
                                      const char **field, struct error *error);

/* Only when idle and the engine is ready. Fails where the folder cannot be written. */
MUST_CHECK bool profiler_start(struct profiler *profiler, const struct profile_request *request,
                               struct error *error);

/* Ends the recording, if there is one; on_written follows unless the state is idle. */
void profiler_stop(struct profiler *profiler);

/* The newest profile's id and, once it is written, its manifest; NULL where there is none. */
const char *profiler_last_id(const struct profiler *profiler);
const char *profiler_last_manifest(const struct profiler *profiler);

/* Appends the body of GET /profile_status. */
void profiler_append_status(const struct profiler *profiler, struct buffer *json);
