#include "profiler/format/writer.h"

#include "engine/base/json.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <zlib.h>

enum {
    FLUSH_BYTES = 256 * 1024,
    STREAM = 1
};

struct trace_writer {
    gzFile file;
    int write_errno; /* of the first failure, or 0 */
    struct buffer text;
    struct trace_source source;
    struct trace_base base;
};

struct event_format {
    const char *name;
    void (*write)(struct trace_writer *writer, const struct trace_event *event,
                  const struct event_format *format);
    const char *value_names[2];
};

static void append_microseconds(struct buffer *text, const char *key, int64_t ns) {
    ns = max_i64(ns, 0);
    buffer_printf(text, ",\"%s\":%" PRId64 ".%03d", key, ns / NS_PER_US, (int)(ns % NS_PER_US));
}

/* A span up to the inside of its args. The device is a process of its own, numbered as the rank. */
static void begin_span(struct trace_writer *writer, const struct trace_event *event,
                       const char *category, const char *name, bool on_device) {
    int32_t pid = writer->source.description.pid;
    buffer_printf(&writer->text,
                  ",\n{\"ph\":\"X\",\"cat\":\"%s\",\"name\":\"%s\",\"pid\":%d,\"tid\":%d", category,
                  name, on_device ? writer->source.rank : pid, on_device ? STREAM : pid);
    append_microseconds(&writer->text, "ts", event->start_ns - writer->base.monotonic_ns);
    append_microseconds(&writer->text, "dur", event->end_ns - event->start_ns);
    buffer_printf(&writer->text, ",\"args\":{\"step\":%" PRIu32, event->step);
    if (on_device) {
        buffer_printf(&writer->text,
                      ",\"device\":%d,\"stream\":%d,\"correlation\":%" PRIu32 ",\"layer\":%d",
                      writer->source.rank, STREAM, event->step, event->layer);
    }
}

static void end_with_values(struct trace_writer *writer, const struct trace_event *event,
                            const struct event_format *format) {
    for (size_t index = 0; index < COUNT_OF(event->values) && format->value_names[index]; index++) {
        buffer_printf(&writer->text, ",\"%s\":%" PRId64, format->value_names[index],
                      event->values[index]);
    }
    buffer_append_text(&writer->text, "}}");
}

static void write_step(struct trace_writer *writer, const struct trace_event *event,
                       const struct event_format *format) {
    char name[32];
    snprintf(name, sizeof name, "%s#%" PRIu32, format->name, event->step);
    begin_span(writer, event, "user_annotation", name, false);
    end_with_values(writer, event, format);
}

static void write_execute(struct trace_writer *writer, const struct trace_event *event,
                          const struct event_format *format) {
    char name[96];
    snprintf(name, sizeof name, "%s_context_%d(%d)_generation_%d(%d)", format->name,
             trace_pair_first(event->values[0]), trace_pair_second(event->values[0]),
             trace_pair_first(event->values[1]), trace_pair_second(event->values[1]));
    begin_span(writer, event, "user_annotation", name, false);
    end_with_values(writer, event, format);
}

/* The one host event that a step's device work is correlated with. */
static void write_launch(struct trace_writer *writer, const struct trace_event *event,
                         const struct event_format *format) {
    begin_span(writer, event, "cpu_op", format->name, false);
    buffer_printf(&writer->text, ",\"correlation\":%" PRIu32 "}}", event->step);
}

static void write_host(struct trace_writer *writer, const struct trace_event *event,
                       const struct event_format *format) {
    begin_span(writer, event, "cpu_op", format->name, false);
    end_with_values(writer, event, format);
}

static void write_kernel(struct trace_writer *writer, const struct trace_event *event,
                         const struct event_format *format) {
    begin_span(writer, event, "kernel", format->name, true);
    end_with_values(writer, event, format);
}

static void write_collective(struct trace_writer *writer, const struct trace_event *event,
                             const struct event_format *format) {
    bool gathers = event->kind == TRACE_ALL_GATHER;
    int64_t ranks = writer->source.rank_count;
    int64_t elements = trace_pair_first(event->values[0]);
    int32_t element_bytes = trace_pair_second(event->values[0]);
    begin_span(writer, event, "kernel", format->name, true);
    buffer_printf(
        &writer->text,
        ",\"bytes\":%" PRId64 ",\"flops\":%" PRId64
        ",\"Collective name\":\"%s\",\"In msg nelems\":%" PRId64 ",\"Out msg nelems\":%" PRId64
        ",\"Group size\":%" PRId64 ",\"dtype\":\"%s\",\"Seq\":%" PRId64 "}}",
        ranks * elements * element_bytes, gathers ? 0 : (ranks - 1) * elements,
        gathers ? "allgather" : "allreduce", elements, gathers ? ranks * elements : elements, ranks,
        element_bytes == sizeof(float) ? "Float" : "BFloat16", event->values[1]);
}

static void write_counter(struct trace_writer *writer, const struct trace_event *event,
                          const struct event_format *format) {
    buffer_printf(&writer->text, ",\n{\"ph\":\"C\",\"name\":\"%s\",\"pid\":%d,\"tid\":0",
                  format->name, writer->source.description.pid);
    append_microseconds(&writer->text, "ts", event->start_ns - writer->base.monotonic_ns);
    buffer_printf(&writer->text, ",\"args\":{\"%s\":%" PRId64 ",\"%s\":%" PRId64 "}}",
                  format->value_names[0], event->values[0], format->value_names[1],
                  event->values[1]);
}

static const struct event_format FORMATS[TRACE_KIND_COUNT] = {
    [TRACE_STEP] = {"ProfilerStep", write_step, {NULL}},
    [TRACE_EXECUTE] = {"execute", write_execute, {NULL}},
    [TRACE_LAUNCH] = {"launch_step", write_launch, {NULL}},
    [TRACE_EMBED] = {"embed", write_kernel, {"bytes", "flops"}},
    [TRACE_ATTENTION_NORM] = {"attention_norm", write_kernel, {"bytes", "flops"}},
    [TRACE_QKV_PROJECTION] = {"qkv_proj", write_kernel, {"bytes", "flops"}},
    [TRACE_STORE_KV] = {"store_kv", write_kernel, {"bytes", "flops"}},
    [TRACE_ATTENTION] = {"attention", write_kernel, {"bytes", "flops"}},
    [TRACE_OUTPUT_PROJECTION] = {"o_proj", write_kernel, {"bytes", "flops"}},
    [TRACE_MLP_NORM] = {"mlp_norm", write_kernel, {"bytes", "flops"}},
    [TRACE_UP_PROJECTION] = {"up_proj", write_kernel, {"bytes", "flops"}},
    [TRACE_DOWN_PROJECTION] = {"down_proj", write_kernel, {"bytes", "flops"}},
    [TRACE_FINAL_NORM] = {"final_norm", write_kernel, {"bytes", "flops"}},
    [TRACE_HEAD] = {"lm_head", write_kernel, {"bytes", "flops"}},
    [TRACE_SAMPLE] = {"sample", write_kernel, {"bytes", "flops"}},
    [TRACE_ALL_REDUCE] = {"all_reduce", write_collective, {NULL}},
    [TRACE_ALL_GATHER] = {"all_gather", write_collective, {NULL}},
    [TRACE_SCHEDULE] = {"schedule", write_host, {"sequences", "tokens"}},
    [TRACE_PROCESS_OUTPUT] = {"process_output", write_host, {"samples"}},
    [TRACE_QUEUE] = {"sequences", write_counter, {"running", "waiting"}},
    [TRACE_KV_CACHE] = {"kv_cache", write_counter, {"blocks_in_use", "preemptions"}},
};

static void flush(struct trace_writer *writer) {
    struct buffer *text = &writer->text;
    if (writer->write_errno == 0 &&
        (text->failed || gzwrite(writer->file, text->data, text->length) == 0)) {
        writer->write_errno = text->failed ? ENOMEM : errno;
    }
    buffer_clear(text);
}

static void name_lane(struct buffer *text, int32_t pid, int32_t tid, const char *process,
                      const char *thread) {
    buffer_printf(text,
                  "\n{\"ph\":\"M\",\"name\":\"process_name\",\"pid\":%d,\"tid\":0,\"ts\":0,"
                  "\"args\":{\"name\":\"%s\"}},"
                  "\n{\"ph\":\"M\",\"name\":\"thread_name\",\"pid\":%d,\"tid\":%d,\"ts\":0,"
                  "\"args\":{\"name\":\"%s\"}}",
                  pid, process, pid, tid, thread);
}

static void write_header(struct trace_writer *writer) {
    struct buffer *text = &writer->text;
    const struct trace_source *source = &writer->source;
    const struct engine_rank *description = &source->description;
    buffer_append_text(text, "{\"schemaVersion\": 1, ");
    if (source->rank != FRONT) {
        /* HolisticTraceAnalysis finds the rank by a pattern that needs the space. */
        buffer_printf(
            text,
            "\"distributedInfo\": {\"backend\": \"shm\", \"rank\": %d, \"world_size\": %d}, "
            "\"deviceProperties\": [{\"id\": %d, \"name\": ",
            source->rank, source->rank_count, source->rank);
        json_append_text(text, description->device_name);
        buffer_append_text(text, "}], ");
    }
    buffer_printf(text,
                  "\"displayTimeUnit\": \"ms\", \"baseTimeNanoseconds\": %" PRId64
                  ", \"traceEvents\": [",
                  writer->base.wall_ns);
    if (source->rank == FRONT) {
        name_lane(text, description->pid, description->pid, "front", "event loop");
        return;
    }
    char process[64];
    snprintf(process, sizeof process, "rank %d host", source->rank);
    name_lane(text, description->pid, description->pid, process, "step loop");
    buffer_append_text(text, ",");
    snprintf(process, sizeof process, "rank %d device (%s)", source->rank, description->device);
    name_lane(text, source->rank, STREAM, process, "stream 1");
}

struct trace_writer *trace_writer_open(int descriptor, const struct trace_source *source,
                                       struct trace_base base, struct error *error) {
    struct trace_writer *writer = calloc(1, sizeof *writer);
    /* The fastest level: events are so alike that it already shrinks them tenfold. */
    gzFile file = writer ? gzdopen(fcntl(descriptor, F_DUPFD_CLOEXEC, 0), "wb1") : NULL;
    if (!file) {
        error_set_errno(error, "cannot start gzip");
        free(writer);
        return NULL;
    }
    gzbuffer(file, FLUSH_BYTES / 4);
    *writer = (struct trace_writer){
        .file = file, .text = buffer_make(2 * FLUSH_BYTES), .source = *source, .base = base};
    write_header(writer);
    return writer;
}

void trace_writer_add(struct trace_writer *writer, const struct trace_event *event) {
    const struct event_format *format = &FORMATS[event->kind];
    format->write(writer, event, format);
    if (writer->text.length >= FLUSH_BYTES) {
        flush(writer);
    }
}

bool trace_writer_close(struct trace_writer *writer, int64_t dropped_events, struct error *error) {
    buffer_printf(&writer->text, "\n], \"droppedEvents\": %" PRId64 "}\n", dropped_events);
    flush(writer);
    bool closed = gzclose(writer->file) == Z_OK;
    errno = writer->write_errno ? writer->write_errno : errno;
    bool ok = (closed && writer->write_errno == 0) || FAIL_ERRNO(error, "a write failed");
    buffer_free(&writer->text);
    free(writer);
    return ok;
}
