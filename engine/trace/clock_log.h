/* How another host's clock stands to the front's. Two clocks drift apart by some microseconds each
 * second, so the offset is measured again and again, and a trace is moved along the line between
 * the measurements at its two ends. Zeroed memory is the log, or the map, of the front's host. */
#pragma once

#include <stdatomic.h>
#include <stdint.h>

enum {
    CLOCK_LOG_SAMPLES = 512
};

struct clock_sample {
    int64_t at_ns;     /* on the host's own clock */
    int64_t offset_ns; /* which this turns into the front's */
    int64_t error_ns;  /* the true offset is no farther off */
};

/* The newest samples. It has one writer. */
struct clock_log {
    _Atomic int64_t count;
    struct clock_sample samples[CLOCK_LOG_SAMPLES];
};

struct clock_map {
    struct clock_sample first, last;
};

/* The most that two clocks part in a span: 100 parts a million, two ordinary crystals' worst. */
static inline int64_t clock_drift_ns(int64_t span_ns) {
    return span_ns / 10000;
}

void clock_log_add(struct clock_log *log, const struct clock_sample *sample);

/* The sample that says most about a moment on the front's clock. Its error includes what the
 * clocks can have drifted between the two. */
struct clock_sample clock_log_find(const struct clock_log *log, int64_t front_ns);

/* From the host's clock to the front's. */
int64_t clock_map_apply(const struct clock_map *map, int64_t time_ns);
