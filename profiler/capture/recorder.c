#include "profiler/capture/recorder.h"

#include "engine/base/counter.h"
#include "engine/base/file.h"

#include <errno.h>
#include <fcntl.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/resource.h>
#include <unistd.h>

enum {
    BATCH_EVENTS = 4096,
    NICENESS = 5
};
static const int64_t DRAIN_PERIOD_NS = 20 * NS_PER_MS;
static const uint64_t NO_END = INT64_MAX;

/* What the traced thread has asked for. */
struct orders {
    bool start;
    bool closing;
    uint64_t start_position;
    uint64_t end_position;
    uint64_t readable_position;
    int64_t last_step;
};

struct recorder {
    const struct trace_ring *ring;
    struct trace_source source;
    recorder_listener *listener;
    void *context;
    pthread_t thread;
    struct recording recording; /* written before `orders.start` is set */

    struct counter wakes;
    pthread_mutex_t lock; /* never held across I/O */
    struct orders orders;
    struct recorder_report published;

    /* The thread's own. */
    uint32_t wakes_seen;
    struct recorder_report report;
    struct trace_reader reader;
    int spool_fd;
    int64_t spooled_events;
    struct trace_event batch[BATCH_EVENTS];
};

static void publish(struct recorder *recorder, enum recorder_phase phase) {
    recorder->report.phase = phase;
    pthread_mutex_lock(&recorder->lock);
    recorder->published = recorder->report;
    pthread_mutex_unlock(&recorder->lock);
    recorder->listener(recorder->context, &recorder->report);
}

/* Sleeps until the orders change or the time is up, and returns them. */
static struct orders await_orders(struct recorder *recorder, int64_t timeout_ns) {
    counter_sleep(&recorder->wakes, recorder->wakes_seen + 1, timeout_ns);
    pthread_mutex_lock(&recorder->lock);
    recorder->wakes_seen = counter_read(&recorder->wakes);
    struct orders orders = recorder->orders;
    recorder->orders.start = false;
    /* Under the lock, so that it is never past a stop that has not been seen. */
    orders.readable_position = min_i64(trace_position(recorder->ring), orders.end_position);
    pthread_mutex_unlock(&recorder->lock);
    return orders;
}

/* --- Recording */

static void fail_spool(struct recorder *recorder) {
    error_set_errno(&recorder->report.error, "cannot write in %s", recorder->recording.directory);
    recorder->report.failed = true;
}

static void open_spool(struct recorder *recorder) {
    struct recorder_report *report = &recorder->report;
    char path[PATH_MAX];
    recorder->spooled_events = 0;
    report->failed =
        !path_format(path, &report->error, "%s/.spool-XXXXXX", recorder->recording.directory);
    recorder->spool_fd = report->failed ? -1 : mkostemp(path, O_CLOEXEC);
    if (recorder->spool_fd >= 0) {
        unlink(path);
    } else if (!report->failed) {
        fail_spool(recorder);
    }
}

/* Whether a limit ends the recording at this event. The budget is counted in events, of which every
 * rank has as many, so all end on the same step. */
static bool reaches_limit(struct recorder *recorder, const struct trace_event *event) {
    int64_t most_bytes =
        TRACE_HEADER_MAX_BYTES + ++recorder->spooled_events * TRACE_EVENT_MAX_BYTES;
    if (most_bytes > recorder->recording.max_bytes) {
        recorder->report.over_budget = true;
        recorder->report.last_step = min_i64(recorder->report.last_step, event->step - 1);
        return true;
    }
    return event->step > recorder->report.last_step ||
           (event->step == recorder->report.last_step && event->kind == TRACE_STEP);
}

/* Spools the events before `end`. Returns whether a limit was reached. After a failed write it goes
 * on counting, so that this rank still ends with the others. */
static bool drain(struct recorder *recorder, uint64_t end) {
    struct recorder_report *report = &recorder->report;
    bool limited = false;
    while (!limited && recorder->reader.position < end) {
        size_t count = trace_read(&recorder->reader, end, recorder->batch, BATCH_EVENTS);
        for (size_t index = 0; recorder->source.rank != FRONT && !limited && index < count;
             index++) {
            limited = reaches_limit(recorder, &recorder->batch[index]);
        }
        if (!report->failed &&
            !file_write_all(recorder->spool_fd, recorder->batch, count * sizeof *recorder->batch)) {
            fail_spool(recorder);
        }
    }
    return limited;
}

/* False where the recorder is closing first. */
static bool record(struct recorder *recorder, struct orders orders) {
    recorder->reader =
        (struct trace_reader){.ring = recorder->ring, .position = orders.start_position};
    for (; !orders.closing; orders = await_orders(recorder, DRAIN_PERIOD_NS)) {
        recorder->report.last_step = orders.last_step;
        if (drain(recorder, orders.readable_position) || orders.end_position != NO_END) {
            return true;
        }
    }
    return false;
}

/* --- Writing */

static bool convert(struct recorder *recorder, int descriptor, struct error *error) {
    struct recorder_report *report = &recorder->report;
    struct trace_writer *writer =
        trace_writer_open(descriptor, &recorder->source, recorder->recording.base, error);
    if (!writer) {
        return false;
    }
    ssize_t bytes;
    for (off_t at = 0;
         (bytes = pread(recorder->spool_fd, recorder->batch, sizeof recorder->batch, at)) > 0;
         at += bytes) {
        for (size_t index = 0; index < bytes / sizeof *recorder->batch; index++) {
            const struct trace_event *event = &recorder->batch[index];
            if (event->step >= recorder->recording.first_step && event->step <= report->last_step) {
                trace_writer_add(writer, event);
                report->events++;
            }
        }
    }
    bool read_all = bytes == 0 || FAIL_ERRNO(error, "cannot read the spool");
    return trace_writer_close(writer, report->dropped, error) && read_all;
}

static bool write_file(struct recorder *recorder, struct error *error) {
    const struct recording *recording = &recorder->recording;
    char partial[PATH_MAX];
    if (!path_format(partial, error, "%s/.%d.partial", recording->directory,
                     recorder->source.rank)) {
        return false;
    }
    int descriptor = open(partial, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0666);
    if (descriptor < 0) {
        return FAIL_ERRNO(error, "cannot write in %s", recording->directory);
    }
    bool ok = convert(recorder, descriptor, error) || FAIL_CONTEXT(error, "%s", recording->path);
    if (ok && (fsync(descriptor) != 0 || rename(partial, recording->path) != 0)) {
        ok = FAIL_ERRNO(error, "cannot write %s", recording->path);
    }
    if (ok) {
        recorder->report.file_bytes = lseek(descriptor, 0, SEEK_END);
    } else {
        unlink(partial);
    }
    close(descriptor);
    return ok;
}

static void *recorder_main(void *argument) {
    struct recorder *recorder = argument;
    struct recorder_report *report = &recorder->report;
    pthread_setname_np(pthread_self(), "recorder");
    setpriority(PRIO_PROCESS, gettid(), getpriority(PRIO_PROCESS, 0) + NICENESS);
    for (struct orders orders; !(orders = await_orders(recorder, NO_DEADLINE)).closing;) {
        if (!orders.start) {
            continue;
        }
        *report = (struct recorder_report){0};
        publish(recorder, RECORDER_STARTED);
        open_spool(recorder);
        if (!record(recorder, orders)) {
            file_close(&recorder->spool_fd);
            break;
        }
        report->dropped = recorder->reader.dropped;
        publish(recorder, RECORDER_ENDED);
        report->failed = report->failed || !write_file(recorder, &report->error);
        file_close(&recorder->spool_fd);
        publish(recorder, RECORDER_WRITTEN);
    }
    return NULL;
}

struct recorder *recorder_create(const struct trace_ring *ring, const struct trace_source *source,
                                 recorder_listener *listener, void *context, struct error *error) {
    struct recorder *recorder = aligned_alloc(_Alignof(struct recorder), sizeof *recorder);
    if (!recorder) {
        error_set(error, "out of memory");
        return NULL;
    }
    *recorder = (struct recorder){
        .ring = ring,
        .source = *source,
        .listener = listener,
        .context = context,
        .lock = PTHREAD_MUTEX_INITIALIZER,
    };
    errno = pthread_create(&recorder->thread, NULL, recorder_main, recorder);
    if (errno != 0) {
        error_set_errno(error, "cannot start the profiler's thread");
        free(recorder);
        return NULL;
    }
    return recorder;
}

static void unlock_and_wake(struct recorder *recorder) {
    pthread_mutex_unlock(&recorder->lock);
    counter_add(&recorder->wakes, 1);
}

void recorder_destroy(struct recorder *recorder) {
    if (recorder) {
        pthread_mutex_lock(&recorder->lock);
        recorder->orders.closing = true;
        unlock_and_wake(recorder);
        pthread_join(recorder->thread, NULL);
        free(recorder);
    }
}

void recorder_start(struct recorder *recorder, const struct recording *recording) {
    pthread_mutex_lock(&recorder->lock);
    recorder->recording = *recording;
    recorder->published.phase = RECORDER_IDLE;
    recorder->orders = (struct orders){
        .start = true,
        .start_position = trace_position(recorder->ring),
        .end_position = NO_END,
        .last_step = recording->last_step,
    };
    unlock_and_wake(recorder);
}

void recorder_stop(struct recorder *recorder, int64_t last_step) {
    pthread_mutex_lock(&recorder->lock);
    if (recorder->orders.end_position == NO_END) {
        recorder->orders.end_position = trace_position(recorder->ring);
        recorder->orders.last_step = min_i64(recorder->orders.last_step, last_step);
    }
    unlock_and_wake(recorder);
}

struct recorder_report recorder_report(struct recorder *recorder) {
    pthread_mutex_lock(&recorder->lock);
    struct recorder_report report = recorder->published;
    pthread_mutex_unlock(&recorder->lock);
    return report;
}
