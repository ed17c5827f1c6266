/* What this process may use of its machine, a container's limits included. */
#pragma once

#include <stdint.h>

int32_t host_core_count(void);
int64_t host_memory_bytes(void);

/* A file of this process's cgroup (v2), to read; -1 where there is none. */
int host_open_cgroup_file(const char *name);
