/* Turns a stretch of one event ring into a trace file, on a thread of its own.
 *
 * While recording it copies the ring to a nameless spool file, as it is, so memory stays fixed. The
 * JSON is made after the end, and the file appears by rename. The traced thread only tells it where
 * in the ring to start and stop. */
#pragma once

#include "profiler/format/writer.h"

#include <limits.h>

/* Pointer-free, so that it can be sent to the ranks. */
struct recording {
    char directory[PATH_MAX]; /* exists; takes the temporary files */
    char path[PATH_MAX];
    struct trace_base base;
    int64_t first_step;
    int64_t last_step; /* a rank's recording ends by itself after this step, */
    int64_t max_bytes; /* or before the one that might take its JSON past this */
};

/* A recording passes through these in order. */
enum recorder_phase {
    RECORDER_IDLE,
    RECORDER_STARTED,
    RECORDER_ENDED,
    RECORDER_WRITTEN
};

struct recorder_report {
    enum recorder_phase phase;
    int64_t last_step; /* from RECORDER_ENDED on */
    bool over_budget;
    int64_t events; /* the rest, from RECORDER_WRITTEN on */
    int64_t dropped;
    int64_t file_bytes;
    bool failed;
    struct error error;
};

/* Called on the recorder's thread, as each phase is reached. */
typedef void recorder_listener(void *context, const struct recorder_report *report);

struct recorder;

MUST_CHECK struct recorder *recorder_create(const struct trace_ring *ring,
                                            const struct trace_source *source,
                                            recorder_listener *listener, void *context,
                                            struct error *error);

/* Abandons a recording that has not ended; finishes one that is being written. Takes NULL. */
void recorder_destroy(struct recorder *recorder);

/* For the ring's writer; neither waits. Start only once the last recording is written. A stop after
 * the end does nothing. */
void recorder_start(struct recorder *recorder, const struct recording *recording);
void recorder_stop(struct recorder *recorder, int64_t last_step);

/* The newest report of the newest recording. */
struct recorder_report recorder_report(struct recorder *recorder);
