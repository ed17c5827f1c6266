/* Writes events as gzipped Chrome trace JSON, in the dialect of PyTorch's profiler. */
#pragma once

#include "engine/engine.h"
#include "engine/trace/trace.h"

/* No event's JSON is longer, nor a trace's header and metadata. */
enum {
    TRACE_EVENT_MAX_BYTES = 400,
    TRACE_HEADER_MAX_BYTES = 2048,
    FRONT = -1
};

/* Whose trace it is. */
struct trace_source {
    int32_t rank; /* or FRONT */
    int32_t rank_count;
    struct engine_rank description;
};

/* One moment on two clocks. Every trace of a profile counts its time from it. */
struct trace_base {
    int64_t wall_ns;
    int64_t monotonic_ns;
};

struct trace_writer;

/* The descriptor stays the caller's. */
MUST_CHECK struct trace_writer *trace_writer_open(int descriptor, const struct trace_source *source,
                                                  struct trace_base base, struct error *error);
void trace_writer_add(struct trace_writer *writer, const struct trace_event *event);

/* Ends the document, frees the writer, and reports the first write that failed. */
MUST_CHECK bool trace_writer_close(struct trace_writer *writer, int64_t dropped_events,
                                   struct error *error);
