#include "engine/base/host.h"

#include "engine/base/file.h"

#include <sched.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum {
    MAX_FILE_BYTES = 4096
};

/* A cgroup limit is "max", a number, or a number and the period that divides it. */
static int64_t read_limit(const char *group, const char *name) {
    char path[PATH_MAX];
    struct error ignored;
    struct buffer text = buffer_make(MAX_FILE_BYTES);
    int64_t limit = INT64_MAX;
    if (path_format(path, &ignored, "/sys/fs/cgroup%s/%s", group, name) &&
        file_read(path, &text, &ignored)) {
        char *end;
        int64_t amount = strtoll(text.data, &end, 10);
        limit = amount > 0 ? divide_up(amount, max_i64(strtoll(end, NULL, 10), 1)) : limit;
    }
    buffer_free(&text);
    return limit;
}

/* The tightest limit of our cgroup (v2) and those above it. */
static int64_t cgroup_limit(const char *name) {
    struct error ignored;
    struct buffer text = buffer_make(MAX_FILE_BYTES);
    int64_t limit = read_limit("", name);
    char *group = file_read("/proc/self/cgroup", &text, &ignored) ? strstr(text.data, "0::") : NULL;
    if (group) {
        group += strlen("0::");
        for (char *end = strchr(group, '\n'); end && end > group; end = strrchr(group, '/')) {
            *end = '\0';
            limit = min_i64(limit, read_limit(group, name));
        }
    }
    buffer_free(&text);
    return limit;
}

int32_t host_core_count(void) {
    cpu_set_t allowed;
    bool known = sched_getaffinity(0, sizeof allowed, &allowed) == 0;
    return min_i64(known ? CPU_COUNT(&allowed) : sysconf(_SC_NPROCESSORS_ONLN),
                   cgroup_limit("cpu.max"));
}

int64_t host_memory_bytes(void) {
    return min_i64(sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGESIZE), cgroup_limit("memory.max"));
}
