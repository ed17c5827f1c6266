#include "server/hub/progress.h"

#include "engine/base/clock.h"
#include "engine/base/log.h"

#include <stdio.h>
#include <unistd.h>

#define BAR "===================="
#define BAR_PERIOD_NS (100 * NS_PER_MS)
#define LINE_PERIOD_NS (10 * NS_PER_S)
#define BYTES_PER_MB 1e6

struct progress progress_start(const char *name, int64_t done_bytes, int64_t total_bytes) {
    bool small = total_bytes < BYTES_PER_MB;
    log_info("%s %s (%.1f %s)", done_bytes > 0 ? "Resuming" : "Downloading", name,
             total_bytes / (small ? 1e3 : BYTES_PER_MB), small ? "kB" : "MB");
    bool terminal = isatty(STDERR_FILENO);
    int64_t now_ns = clock_now_ns();
    return (struct progress){
        .name = name,
        .total_bytes = total_bytes,
        .start_bytes = done_bytes,
        .start_ns = now_ns,
        .next_report_ns = terminal && !small ? now_ns : now_ns + LINE_PERIOD_NS,
        .terminal = terminal,
    };
}

void progress_update(struct progress *progress, int64_t done_bytes) {
    int64_t now_ns = clock_now_ns();
    bool completes_bar = progress->line_open && done_bytes == progress->total_bytes;
    if (now_ns < progress->next_report_ns && !completes_bar) {
        return;
    }
    progress->next_report_ns = now_ns + (progress->terminal ? BAR_PERIOD_NS : LINE_PERIOD_NS);
    progress->start_bytes = min_i64(progress->start_bytes, done_bytes);
    double share = (double)done_bytes / max_i64(progress->total_bytes, 1);
    double seconds = (double)max_i64(now_ns - progress->start_ns, 1) / NS_PER_S;
    double rate = max_i64(done_bytes - progress->start_bytes, 1) / seconds;
    char figures[96];
    snprintf(figures, sizeof figures, "%3d%%, %.0f of %.0f MB, %.1f MB/s, %.0f s left",
             (int)(100 * share), done_bytes / BYTES_PER_MB, progress->total_bytes / BYTES_PER_MB,
             rate / BYTES_PER_MB, (progress->total_bytes - done_bytes) / rate);
    if (progress->terminal) {
        int width = sizeof BAR - 1;
        fprintf(stderr, "\r[%-*.*s] %s\033[K", width, (int)(width * share), BAR, figures);
        progress->line_open = true;
    } else {
        log_info("%s: %s", progress->name, figures);
    }
}

void progress_pause(struct progress *progress) {
    if (progress->line_open) {
        fputc('\n', stderr);
    }
    progress->line_open = false;
}
