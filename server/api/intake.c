#include "server/api/intake.h"

#include "engine/base/file.h"

#include <errno.h>
#include <pthread.h>
#include <stdlib.h>
#include <sys/eventfd.h>

enum {
    MAX_CALLS = 1 << 16,
    MAX_BODY_BYTES = 256 << 20 /* of all calls together */
};

STAILQ_HEAD(call_queue, call);

struct intake {
    pthread_t thread;
    bool is_running;
    int done_event;
    int32_t count;
    size_t body_bytes;

    pthread_mutex_t lock; /* guards the rest */
    pthread_cond_t has_work;
    struct call_queue waiting;
    struct call_queue done;
    bool stopping;
};

static struct call *take_first(struct call_queue *queue) {
    struct call *call = STAILQ_FIRST(queue);
    if (call) {
        STAILQ_REMOVE_HEAD(queue, in_intake);
    }
    return call;
}

static void *work(void *context) {
    struct intake *intake = context;
    pthread_setname_np(pthread_self(), "intake");
    pthread_mutex_lock(&intake->lock);
    while (!intake->stopping) {
        struct call *call = take_first(&intake->waiting);
        if (!call) {
            pthread_cond_wait(&intake->has_work, &intake->lock);
            continue;
        }
        pthread_mutex_unlock(&intake->lock);
        call_prepare(call);
        pthread_mutex_lock(&intake->lock);
        STAILQ_INSERT_TAIL(&intake->done, call, in_intake);
        eventfd_write(intake->done_event, 1);
    }
    pthread_mutex_unlock(&intake->lock);
    return NULL;
}

struct intake *intake_create(struct error *error) {
    struct intake *intake = malloc(sizeof *intake);
    if (!intake) {
        error_set(error, "out of memory");
        return NULL;
    }
    *intake = (struct intake){.done_event = eventfd(0, EFD_NONBLOCK | EFD_CLOEXEC),
                              .lock = PTHREAD_MUTEX_INITIALIZER,
                              .has_work = PTHREAD_COND_INITIALIZER,
                              .waiting = STAILQ_HEAD_INITIALIZER(intake->waiting),
                              .done = STAILQ_HEAD_INITIALIZER(intake->done)};
    if (intake->done_event >= 0) {
        errno = pthread_create(&intake->thread, NULL, work, intake);
        intake->is_running = errno == 0;
    }
    if (!intake->is_running) {
        error_set_errno(error, "cannot start the intake thread");
        intake_destroy(intake);
        return NULL;
    }
    return intake;
}

void intake_stop(struct intake *intake) {
    if (intake->is_running) {
        pthread_mutex_lock(&intake->lock);
        intake->stopping = true;
        pthread_cond_signal(&intake->has_work);
        pthread_mutex_unlock(&intake->lock);
        pthread_join(intake->thread, NULL);
        intake->is_running = false;
    }
    STAILQ_CONCAT(&intake->done, &intake->waiting);
}

void intake_destroy(struct intake *intake) {
    if (!intake) {
        return;
    }
    intake_stop(intake);
    for (struct call *call; (call = intake_pop(intake));) {
        call_destroy(call);
    }
    file_close(&intake->done_event);
    free(intake);
}

int intake_fd(const struct intake *intake) {
    return intake->done_event;
}

int32_t intake_count(const struct intake *intake) {
    return intake->count;
}

bool intake_has_room(const struct intake *intake, size_t body_bytes) {
    return intake->count < MAX_CALLS && intake->body_bytes + body_bytes <= MAX_BODY_BYTES;
}

void intake_push(struct intake *intake, struct call *call) {
    intake->count++;
    intake->body_bytes += call->body_bytes;
    pthread_mutex_lock(&intake->lock);
    STAILQ_INSERT_TAIL(&intake->waiting, call, in_intake);
    pthread_mutex_unlock(&intake->lock);
    pthread_cond_signal(&intake->has_work);
}

struct call *intake_pop(struct intake *intake) {
    pthread_mutex_lock(&intake->lock);
    struct call *call = take_first(&intake->done);
    if (!call) {
        eventfd_t ignored;
        eventfd_read(intake->done_event, &ignored);
    }
    pthread_mutex_unlock(&intake->lock);
    if (call) {
        intake->count--;
        intake->body_bytes -= call->body_bytes;
    }
    return call;
}
