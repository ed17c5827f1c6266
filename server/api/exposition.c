#include "server/api/exposition.h"

#include <string.h>

void histogram_observe(struct histogram *histogram, const double *bounds, double value) {
    int bucket = 0;
    while (bounds[bucket] != 0 && value > bounds[bucket]) {
        bucket++;
    }
    histogram->counts[bucket]++;
    histogram->sum += value;
}

void exposition_append_label(struct buffer *labels, const char *name, const char *value) {
    buffer_printf(labels, "%s=\"", name);
    for (; *value; value++) {
        buffer_printf(labels, "%s%c", strchr("\\\"\n", *value) ? "\\" : "",
                      *value == '\n' ? 'n' : *value);
    }
    buffer_append_text(labels, "\"");
}

void exposition_declare(struct exposition *out, const char *name, const char *type,
                        const char *help) {
    buffer_printf(&out->text, "# HELP %s %s\n# TYPE %s %s\n", name, help, name, type);
}

void exposition_add(struct exposition *out, const char *name, const char *more_labels,
                    double value) {
    buffer_printf(&out->text, "%s{%s%s} %.15g\n", name, out->labels, more_labels, value);
}

void exposition_add_histogram(struct exposition *out, const char *name,
                              const struct histogram *histogram, const double *bounds) {
    struct buffer *text = &out->text;
    long long count = 0;
    int bucket = 0;
    for (; bounds[bucket] != 0; bucket++) {
        /* Queries match a bound by its spelling, and vLLM's whole ones end in ".0". */
        const char *ending = bounds[bucket] == (double)(int64_t)bounds[bucket] ? ".0" : "";
        count += histogram->counts[bucket];
        buffer_printf(text, "%s_bucket{%s,le=\"%.15g%s\"} %lld\n", name, out->labels,
                      bounds[bucket], ending, count);
    }
    count += histogram->counts[bucket];
    buffer_printf(text, "%s_bucket{%s,le=\"+Inf\"} %lld\n", name, out->labels, count);
    buffer_printf(text, "%s_sum{%s} %.15g\n", name, out->labels, histogram->sum);
    buffer_printf(text, "%s_count{%s} %lld\n", name, out->labels, count);
}
