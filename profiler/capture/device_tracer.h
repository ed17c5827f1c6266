/* What a GPU adds to a rank's profile: its kernels, copies and launches, each labelled with the
 * step and the operation that it belongs to, and its clocks. A back end's module exports the table
 * as DEVICE_TRACER_SYMBOL. A process has one tracer, which any thread may call, one at a time. */
#pragma once

#include "engine/backend/backend.h"
#include "engine/base/buffer.h"

#define DEVICE_TRACER_SYMBOL "device_tracer"

enum device_event_kind {
    DEVICE_OPERATION, /* on the host: enqueueing an operation, outside a graph */
    DEVICE_LAUNCH,    /* on the host: a call that enqueued device work */
    DEVICE_KERNEL,
    DEVICE_COPY,
    DEVICE_FILL,
    DEVICE_CLOCKS /* an instant */
};

struct device_event {
    enum device_event_kind kind;
    const char *name; /* plain ASCII, until the next start */
    /* This event's times on the host's clock, with its operation's mark. Work outside the marked
     * operations has the kind TRACE_LAUNCH. Of an operation's kernels the longest has the mark's
     * bytes and FLOPs, and the others 0. */
    struct trace_event span;
    uint32_t correlation; /* of a launch and its work; from 1 in each recording */
    bool in_graph;
    int64_t copied_bytes;
    int32_t grid[3], block[3];
    struct {
        uint32_t multiprocessor_mhz, memory_mhz;
        uint64_t throttle_reasons; /* NVML's bits; `name` has them in words */
    } clocks;
};

typedef void device_event_sink(void *context, const struct device_event *event);

struct device_tracer {
    /* Appends the device's own members of `deviceProperties`, each after a comma. */
    void (*describe)(const struct backend *backend, struct buffer *json);

    /* Records the steps that begin from now on. False says why kernels cannot be traced, and the
     * recording goes on with the clocks alone. */
    bool (*start)(const struct backend *backend, struct error *error);
    /* To be called often while recording, off the step path. Returns the events so far. */
    int64_t (*poll)(void);
    /* Once the last wanted step has finished on the device: ends the recording, hands over the
     * events of those steps and forgets them all. Returns how many were lost. */
    int64_t (*finish)(int64_t first_step, int64_t last_step, device_event_sink *sink,
                      void *context);

    /* cudaProfilerStart and cudaProfilerStop, for a profiler that runs this process. */
    void (*set_outer_profiler)(const struct backend *backend, bool on);

    /* Needs no back end. Calls `report` for the driver, each GPU, NCCL, CUPTI and NVML; the text of
     * what is missing gives the remedy. */
    void (*diagnose)(void (*report)(void *context, const char *subject, bool ok, const char *text),
                     void *context);
};
