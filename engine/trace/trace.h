/* Trace events, and the ring that holds the newest of them.
 *
 * A ring has one writer, which is always recording: a probe is a clock read and a 40-byte store,
 * with no lock, string, allocation or I/O. The writer knows nothing of its readers and never waits
 * for them; a reader that falls behind learns how much it lost. Zeroed memory, shared or not, is an
 * empty ring. */
#pragma once

#include "engine/base/clock.h"
#include "engine/base/macros.h"
#include "engine/trace/clock_log.h"

#include <stdatomic.h>
#include <stdbool.h>
#include <stddef.h>

enum {
    TRACE_RING_EVENTS = 1 << 20, /* half a minute of 30 layers at 100 steps a second: 40 MiB */
    FRONT_RING_HALVINGS = 3,     /* the front has 5 events a step and about 8 a request: 5 MiB */
    NO_LAYER = -1
};

/* Stored by number only while a profile records. Each group's comment gives its two values. */
enum trace_kind {
    /* A rank's host side. */
    TRACE_STEP,    /* CPU time in ns; trace_pair(us in the run queue, us throttled) */
    TRACE_EXECUTE, /* prefill and decode, each as trace_pair(requests, tokens) */
    TRACE_LAUNCH,  /* trace_pair(rows, whether any is prefill), KV blocks in use */
    /* Device work: bytes moved, floating-point operations. */
    TRACE_EMBED,
    TRACE_ATTENTION_NORM,
    TRACE_QKV_PROJECTION,
    TRACE_STORE_KV,
    TRACE_ATTENTION,
    TRACE_OUTPUT_PROJECTION,
    TRACE_MLP_NORM,
    TRACE_UP_PROJECTION,
    TRACE_DOWN_PROJECTION,
    TRACE_FINAL_NORM,
    TRACE_HEAD,
    TRACE_SAMPLE,
    TRACE_LAYER,   /* all of a layer's */
    TRACE_FORWARD, /* all of a step's */
    /* Collectives: trace_pair(elements that a rank puts in, bytes of one), sequence number. */
    TRACE_ALL_REDUCE,
    TRACE_ALL_GATHER,
    TRACE_GPU_CLOCKS, /* trace_pair(SM MHz, memory MHz), NVML's reasons; never in a ring */
    /* The front. */
    TRACE_SCHEDULE,       /* sequences, tokens */
    TRACE_IN_FLIGHT,      /* a step, while it is the oldest: the front's CPU time in ns */
    TRACE_PROCESS_OUTPUT, /* samples */
    TRACE_QUEUE,          /* running, waiting */
    TRACE_KV_CACHE,       /* blocks in use, preemptions so far */
    /* A sequence's life. The first value is trace_pair(its lane, the parts or the tokens). */
    TRACE_REQUEST_PART, /* both values are bytes of the next kind's record */
    TRACE_REQUEST,
    TRACE_PREFILL,
    TRACE_DECODE,    /* trace_pair(steps before its last, longest gap in us) */
    TRACE_PREEMPTED, /* whether by a restart of the ranks */
    TRACE_KIND_COUNT
};

struct trace_event {
    int64_t start_ns;
    int64_t end_ns; /* 0 while it is open */
    int64_t values[2];
    uint32_t step;
    int16_t layer;
    uint16_t kind;
};

/* Where the forward pass launches a kind of operation, and on what. */
struct trace_site {
    char file[32];
    char function[32];
    int32_t line;        /* 0 until the first launch */
    int32_t width;       /* of a row of the input */
    int32_t weight_rows; /* of a linear's matrix, or 0 */
    int16_t input_bytes; /* of one value */
    int16_t weight_bytes;
};

/* What holds for all of a rank's events. Each part is written once; what is 0 is unknown. */
struct trace_notes {
    int64_t peak_bytes_per_s;
    int64_t peak_flops_per_s;
    int64_t weights_bytes;
    int64_t workspace_bytes;
    int64_t kv_block_bytes;
    int64_t host_count; /* of all the ranks */
    struct {
        char uuid[48]; /* as nvidia-smi writes it */
        char pci_address[32];
        int32_t major, minor; /* compute capability */
        int32_t multiprocessor_count;
        int64_t memory_bytes;
    } gpu;
    struct trace_site sites[TRACE_KIND_COUNT];
};

struct trace_ring {
    _Alignas(CACHE_LINE_BYTES) _Atomic uint64_t written;
    /* Of all the spans that were ever closed, by kind. */
    _Atomic int64_t total_counts[TRACE_KIND_COUNT];
    _Atomic int64_t total_ns[TRACE_KIND_COUNT];
    _Atomic int64_t finished_step; /* all of its events are in */
    bool skips_operations;         /* nobody will read them; steps and collectives still count */
    int32_t halvings; /* of TRACE_RING_EVENTS, set before the first event; the rest is untouched */
    struct trace_notes notes;
    /* A relay writes these two, where the rank is on another host than the front. */
    struct clock_log clock;
    _Atomic int64_t mirrored_ns; /* in the front's copy: the time there when it was last true */
    /* The place after the newest holds the open span, which shows where a hung writer is. */
    _Alignas(CACHE_LINE_BYTES) struct trace_event events[TRACE_RING_EVENTS];
};

static inline bool trace_is_collective(enum trace_kind kind) {
    return kind == TRACE_ALL_REDUCE || kind == TRACE_ALL_GATHER;
}

static inline bool trace_is_device_work(enum trace_kind kind) {
    return kind >= TRACE_EMBED && kind <= TRACE_ALL_GATHER;
}

static inline int64_t trace_pair(int32_t first, int32_t second) {
    return (int64_t)first << 32 | second;
}

static inline int32_t trace_pair_first(int64_t pair) {
    return pair >> 32;
}

static inline int32_t trace_pair_second(int64_t pair) {
    return pair & INT32_MAX;
}

static inline uint64_t trace_position(const struct trace_ring *ring) {
    return atomic_load_explicit(&ring->written, memory_order_acquire);
}

static inline int64_t trace_capacity(const struct trace_ring *ring) {
    return TRACE_RING_EVENTS >> ring->halvings;
}

/* The index into `events` of a position. */
static inline size_t trace_slot(const struct trace_ring *ring, uint64_t position) {
    return position & (trace_capacity(ring) - 1);
}

/* At most one span is open, and nothing else is recorded until it is closed. */
static inline void trace_open(struct trace_ring *ring, const struct trace_event *event) {
    atomic_thread_fence(
        memory_order_release); /* a reader that sees this store sees `written` too */
    ring->events[trace_slot(ring, trace_position(ring))] = *event;
}

/* With one writer, a sum needs no locked instruction. */
static inline void trace_add(_Atomic int64_t *total, int64_t amount) {
    atomic_store_explicit(total, atomic_load_explicit(total, memory_order_relaxed) + amount,
                          memory_order_relaxed);
}

static inline void trace_close(struct trace_ring *ring, int64_t end_ns) {
    uint64_t position = trace_position(ring);
    struct trace_event *event = &ring->events[trace_slot(ring, position)];
    event->end_ns = end_ns;
    trace_add(&ring->total_counts[event->kind], 1);
    trace_add(&ring->total_ns[event->kind], end_ns - event->start_ns);
    atomic_store_explicit(&ring->written, position + 1, memory_order_release);
}

/* Records a span of a whole step's that began at `start_ns` and ends now. */
static inline void trace_record(struct trace_ring *ring, enum trace_kind kind, int64_t step,
                                int64_t start_ns, int64_t first, int64_t second) {
    trace_open(ring, &(struct trace_event){.start_ns = start_ns,
                                           .values = {first, second},
                                           .step = step,
                                           .layer = NO_LAYER,
                                           .kind = kind});
    trace_close(ring, clock_now_ns());
}

struct trace_reader {
    const struct trace_ring *ring;
    uint64_t position;
    int64_t dropped; /* overwritten before they were read */
};

/* Copies up to `capacity` of the events before position `end`, and returns how many. Any thread may
 * call while the writer writes. */
size_t trace_read(struct trace_reader *reader, uint64_t end, struct trace_event *events,
                  size_t capacity);

/* Copies the span that is open at the reader's position, if one is. */
bool trace_read_open(const struct trace_reader *reader, struct trace_event *event);

/* A site is noted before its first event, so the copy is whole for those that have been read. */
void trace_read_notes(const struct trace_reader *reader, struct trace_notes *notes);
