/* What this process may use of its machine, a container's limits included. */
#pragma once

#include <stdint.h>

int32_t host_core_count(void);
int64_t host_memory_bytes(void);
