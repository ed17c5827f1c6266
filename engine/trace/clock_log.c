#include "engine/trace/clock_log.h"

#include "engine/base/macros.h"

#include <stdlib.h>

enum {
    READABLE_SAMPLES = CLOCK_LOG_SAMPLES - 8 /* the rest are left to the writer */
};

void clock_log_add(struct clock_log *log, const struct clock_sample *sample) {
    log->samples[log->count % CLOCK_LOG_SAMPLES] = *sample;
    log->count++;
}

struct clock_sample clock_log_find(const struct clock_log *log, int64_t front_ns) {
    struct clock_sample best = {0};
    int64_t count = log->count;
    int64_t oldest = max_i64(count - READABLE_SAMPLES, 0);
    for (int64_t index = oldest; index < count; index++) {
        struct clock_sample sample = log->samples[index % CLOCK_LOG_SAMPLES];
        sample.error_ns += clock_drift_ns(llabs(sample.at_ns + sample.offset_ns - front_ns));
        if (index == oldest || sample.error_ns < best.error_ns) {
            best = sample;
        }
    }
    return best;
}

int64_t clock_map_apply(const struct clock_map *map, int64_t time_ns) {
    const struct clock_sample *first = &map->first;
    const struct clock_sample *last = &map->last;
    if (time_ns >= last->at_ns) {
        return time_ns + last->offset_ns;
    }
    if (time_ns <= first->at_ns) {
        return time_ns + first->offset_ns;
    }
    double share = (double)(time_ns - first->at_ns) / (double)(last->at_ns - first->at_ns);
    return time_ns + first->offset_ns + (int64_t)(share * (last->offset_ns - first->offset_ns));
}
