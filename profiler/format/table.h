/* profiler_out_{rank}.txt: a trace's operations by time. A zeroed table is empty. */
#pragma once

#include "engine/base/error.h"
#include "engine/trace/trace.h"

struct operation_table {
    int64_t step_count;
    struct operation_row {
        enum trace_kind kind;
        int64_t calls;
        int64_t time_ns;
        double bytes;
        double flops;
    } rows[TRACE_KIND_COUNT];
};

void table_add(struct operation_table *table, const struct trace_event *event, int32_t calls,
               int64_t bytes, int64_t flops);

/* Sorts the rows. */
MUST_CHECK bool table_write(struct operation_table *table, const char *path, struct error *error);
