#include "engine/base/host.h"

#include "engine/base/file.h"

#include <fcntl.h>
#include <sched.h>
#include <stdio.h>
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

/* The path of our cgroup (v2), from the top; empty where there is none. */
static void find_group(char group[PATH_MAX]) {
    struct error ignored;
    struct buffer text = buffer_make(MAX_FILE_BYTES);
    const char *row =
        file_read("/proc/self/cgroup", &text, &ignored) ? strstr(buffer_text(&text), "0::") : NULL;
    const char *path = row ? row + strlen("0::") : "";
    snprintf(group, PATH_MAX, "%.*s", (int)strcspn(path, "\n"), path);
    buffer_free(&text);
}

/* The tightest limit of our cgroup and those above it. */
static int64_t cgroup_limit(const char *name) {
    char group[PATH_MAX];
    find_group(group);
    int64_t limit = INT64_MAX;
    for (char *end = strchr(group, '\0'); end; end = strrchr(group, '/')) {
        *end = '\0';
        limit = min_i64(limit, read_limit(group, name));
    }
    return limit;
}

int host_open_cgroup_file(const char *name) {
    char group[PATH_MAX];
    char path[PATH_MAX];
    find_group(group);
    snprintf(path, sizeof path, "/sys/fs/cgroup%s/%s", group, name);
    return open(path, O_RDONLY | O_CLOEXEC);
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
