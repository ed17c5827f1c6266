/* How much of a step its thread really ran, and what kept it off the core otherwise. */
#pragma once

#include <stdint.h>

/* A descriptor is -1 where the kernel does not tell. */
struct usage_meter {
    int schedstat_fd;
    int cgroup_fd;
    int64_t cpu_ns; /* these three as last read */
    int64_t run_queue_ns;
    int64_t throttled_ns;
};

struct usage {
    int64_t cpu_ns;
    int32_t run_queue_us;
    int32_t throttled_us;
};

/* All four are for the thread that is measured. */
void usage_open(struct usage_meter *meter);
void usage_close(struct usage_meter *meter);
void usage_begin(struct usage_meter *meter);
struct usage usage_end(struct usage_meter *meter, int64_t elapsed_ns);
