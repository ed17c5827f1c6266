/* The JSON of what a GPU adds to a rank's trace. */
#include "profiler/format/events.h"

/* NVML's reasons for a low clock, but for those that mean idleness or somebody's own setting. */
static const struct {
    const char *member;
    int64_t bits;
} THROTTLE_REASONS[] = {
    {",\"throttled\":", 0x4 | 0x8 | 0x20 | 0x40 | 0x80},
    {",\"power_cap\":", 0x4},
    {",\"thermal\":", 0x20 | 0x40},
    {",\"power_brake\":", 0x80},
};

void write_clocks(struct trace_writer *writer, const struct trace_event *event,
                  const struct event_format *format) {
    struct output *output = &writer->output;
    begin_counter(writer, format->name, event->start_ns);
    put_field(output, "\"sm_mhz\":", trace_pair_first(event->values[0]));
    put_field(output, ",\"memory_mhz\":", trace_pair_second(event->values[0]));
    for (size_t row = 0; row < COUNT_OF(THROTTLE_REASONS); row++) {
        put_field(output, THROTTLE_REASONS[row].member,
                  (event->values[1] & THROTTLE_REASONS[row].bits) != 0);
    }
    end_span(writer);
}

static void put_triple(struct output *output, const char *before, const int32_t values[3]) {
    put_field(output, before, values[0]);
    put_field(output, ",", values[1]);
    put_field(output, ",", values[2]);
    put_text(output, "]");
}

void put_gpu_arguments(struct trace_writer *writer, const char *operation) {
    struct output *output = &writer->output;
    const struct device_event *event = writer->gpu_work;
    if (operation) {
        put_text(output, ",\"op\":\"");
        put_text(output, operation);
        put_text(output, "\"");
    }
    put_text(output, event->in_graph ? ",\"graph\":true" : "");
    if (event->kind == DEVICE_KERNEL) {
        put_triple(output, ",\"grid\":[", event->grid);
        put_triple(output, ",\"block\":[", event->block);
    }
}

/* One end of the arrow from a launch to its work. */
static void write_flow(struct trace_writer *writer, const struct device_event *event,
                       int64_t correlation) {
    struct output *output = &writer->output;
    bool starts = event->kind == DEVICE_LAUNCH;
    int32_t pid = starts ? writer->source->description.pid : writer->source->rank;
    put_text(output, starts ? ",\n{\"ph\":\"s\"" : ",\n{\"ph\":\"f\",\"bp\":\"e\"");
    put_field(output, ",\"cat\":\"ac2g\",\"name\":\"ac2g\",\"id\":", correlation);
    put_field(output, ",\"pid\":", pid);
    put_field(output, ",\"tid\":", starts ? pid : DEVICE_STREAM);
    put_start(writer, event->span.start_ns);
    put_text(output, "}");
    writer->event_count++;
}

static void write_host_side(struct trace_writer *writer, const struct device_event *event,
                            int64_t correlation) {
    if (event->kind == DEVICE_OPERATION) {
        begin_span(writer, "cpu_op", trace_kind_name(event->span.kind));
        place_host_span(writer, &event->span);
        put_field(&writer->output, ",\"layer\":", event->span.layer);
    } else {
        bool is_runtime = strncmp(event->name, "cuda", strlen("cuda")) == 0;
        begin_span(writer, is_runtime ? "cuda_runtime" : "cuda_driver", event->name);
        place_host_span(writer, &event->span);
        put_field(&writer->output, ",\"correlation\":", correlation);
    }
    end_span(writer);
}

static void write_work(struct trace_writer *writer, const struct device_event *event,
                       int64_t correlation) {
    struct trace_event span = event->span;
    if (!event->is_principal && !trace_is_collective(span.kind)) {
        span.values[0] = span.values[1] = 0;
    }
    writer->gpu_work = event;
    writer->gpu_correlation = correlation;
    if (span.kind == TRACE_LAUNCH) {
        span.values[0] = event->copied_bytes;
        write_kernel(writer, &span, &(struct event_format){0});
    } else {
        trace_writer_add(writer, &span, span.end_ns);
    }
    writer->gpu_work = NULL;
}

void trace_writer_add_device(struct trace_writer *writer, const struct device_event *event,
                             int64_t correlation) {
    writer->span_is_open = false;
    if (event->kind == DEVICE_OPERATION || event->kind == DEVICE_LAUNCH) {
        write_host_side(writer, event, correlation);
    } else {
        write_work(writer, event, correlation);
    }
    if (event->kind != DEVICE_OPERATION) {
        write_flow(writer, event, correlation);
    }
    output_flush_if_due(&writer->output);
}
