#include "engine/engine.h"

#include "engine/base/file.h"
#include "engine/base/log.h"
#include "engine/rank/process.h"
#include "engine/scheduler/scheduler.h"
#include "engine/setup.h"

#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/eventfd.h>
#include <sys/timerfd.h>
#include <unistd.h>

/* What an epoll event stands for, where it is not a rank's socket. */
enum {
    SOURCE_DOORBELL = MAX_RANKS,
    SOURCE_TIMER,
    SOURCE_COUNT
};

static const int64_t TICK_NS = 250 * NS_PER_MS;
static const int64_t EXIT_GRACE_NS = 2 * NS_PER_S;

struct engine {
    struct engine_listener listener;
    engine_reply_handler *reply_handler;
    void *reply_context;
    struct link_setup setup;
    struct scheduler_options scheduler_options;
    struct scheduler *scheduler; /* NULL until every rank is ready */
    struct link link;
    struct trace_ring *trace;

    int epoll_fd;
    int timer_fd; /* ticks while the ranks are starting or owe something; an idle engine sleeps */
    bool ticking;
    bool failed;
    uint32_t orders_seen_taken;
    int64_t stalled_ns; /* in ticks, so that a suspended machine does not count */

    int32_t launched_count;
    int32_t ready_count;
    struct rank_process processes[MAX_RANKS];
    struct engine_rank ranks[MAX_RANKS];
};

/* --- The ranks' processes */

static bool watch(const struct engine *engine, int descriptor, uint32_t source,
                  struct error *error) {
    struct epoll_event event = {.events = EPOLLIN, .data.u32 = source};
    return epoll_ctl(engine->epoll_fd, EPOLL_CTL_ADD, descriptor, &event) == 0 ||
           FAIL_ERRNO(error, "cannot watch the ranks");
}

static void set_ticking(struct engine *engine, bool ticking) {
    if (ticking != engine->ticking) {
        struct timespec period = clock_timespec(ticking ? TICK_NS : 0);
        timerfd_settime(engine->timer_fd, 0, &(struct itimerspec){period, period}, NULL);
        engine->ticking = ticking;
    }
}

static bool launch(struct engine *engine, struct error *error) {
    engine->trace = aligned_alloc(CACHE_LINE_BYTES, sizeof *engine->trace);
    if (!engine->trace) {
        return FAIL_MEMORY(error);
    }
    atomic_init(&engine->trace->written, 0);
    bool ok = link_create(&engine->link, &engine->setup, error) &&
              watch(engine, engine->link.doorbell_fd, SOURCE_DOORBELL, error) &&
              watch(engine, engine->timer_fd, SOURCE_TIMER, error);
    while (ok && engine->launched_count < engine->setup.rank_count) {
        int32_t rank = engine->launched_count++;
        ok = process_launch(&engine->processes[rank], rank, error) &&
             watch(engine, engine->processes[rank].socket_fd, rank, error);
    }
    set_ticking(engine, true);
    return ok;
}

struct engine *engine_create(const struct engine_options *options,
                             const struct model_config *config,
                             const struct engine_listener *listener, struct error *error) {
    struct engine *engine = calloc(1, sizeof *engine);
    if (!engine) {
        error_set(error, "out of memory");
        return NULL;
    }
    engine->listener = *listener;
    engine->link = LINK_CLOSED;
    engine->epoll_fd = epoll_create1(EPOLL_CLOEXEC);
    engine->timer_fd = timerfd_create(CLOCK_MONOTONIC, TFD_CLOEXEC | TFD_NONBLOCK);
    if (!setup_resolve(options, config, &engine->setup, error) || !launch(engine, error)) {
        engine_destroy(engine);
        return NULL;
    }
    engine->scheduler_options = (struct scheduler_options){
        .limits = engine->setup.limits,
        .vocab_size = config->vocab_size,
        .block_count = INT32_MAX,
        .queue_depth = engine->setup.queue_depth,
        .prefix_caching = options->prefix_caching,
        .chunked_prefill = options->chunked_prefill,
        .on_output = listener->on_output,
        .context = listener->context,
    };
    return engine;
}

static void post(struct engine *engine, struct order *order, enum order_kind kind) {
    order->kind = kind;
    counter_add(&engine->link.shared->orders_posted, 1);
    set_ticking(engine, true);
}

void engine_destroy(struct engine *engine) {
    if (!engine) {
        return;
    }
    struct order *order =
        engine->scheduler && !engine->failed ? link_free_order(&engine->link) : NULL;
    int64_t deadline_ns = order ? clock_now_ns() + EXIT_GRACE_NS : 0;
    if (order) {
        post(engine, order, ORDER_EXIT);
    }
    for (int32_t rank = 0; rank < engine->launched_count; rank++) {
        struct error ending;
        process_wait(&engine->processes[rank], deadline_ns, &ending);
        process_kill(&engine->processes[rank]);
    }
    scheduler_destroy(engine->scheduler);
    link_close(&engine->link);
    file_close(&engine->epoll_fd);
    file_close(&engine->timer_fd);
    free(engine->trace);
    free(engine);
}

/* The poorest rank sizes the KV pool. */
static bool note_ready(struct engine *engine, int32_t rank, const struct message *message,
                       struct error *error) {
    struct scheduler_options *options = &engine->scheduler_options;
    engine->ranks[rank] = message->ready.description;
    options->block_count = min_i64(options->block_count, message->ready.block_count);
    options->limits.max_rows = min_i64(options->limits.max_rows, message->ready.max_rows);
    if (++engine->ready_count < engine->setup.rank_count) {
        return true;
    }
    engine->scheduler = scheduler_create(options, error);
    if (!engine->scheduler) {
        return false;
    }
    int32_t tokens = options->block_count * options->limits.block_size;
    log_info("%d rank%s on %s; KV cache of %d tokens", engine->ready_count,
             engine->ready_count == 1 ? "" : "s", engine->ranks[0].device_name, tokens);
    if (tokens < options->limits.max_model_len) {
        log_warning("the KV cache holds %d tokens, short of the context of %d, so longer requests "
                    "are refused; raise --kv-cache-memory-bytes",
                    tokens, options->limits.max_model_len);
    }
    engine->listener.on_ready(engine->listener.context);
    return true;
}

static bool hear_rank(struct engine *engine, int32_t rank, struct error *error) {
    struct rank_process *process = &engine->processes[rank];
    if (!process->connected) {
        return process_accept(process, &engine->link, error) &&
               (!process->connected || watch(engine, process->socket_fd, rank, error));
    }
    struct message message;
    ssize_t bytes = process_receive(process, &message);
    if (bytes == NO_MESSAGE) {
        return true;
    }
    if (bytes == SOCKET_CLOSED) {
        error_set(error, "rank %d closed its connection", rank);
        process_wait(process, clock_now_ns() + EXIT_GRACE_NS, error);
        return false;
    }
    if (message.kind == MESSAGE_REPLY) {
        engine->reply_handler(engine->reply_context, rank, message.reply, bytes);
        return true;
    }
    return message.kind == MESSAGE_READY
               ? note_ready(engine, rank, &message, error)
               : FAIL(error, "rank %d: %s", rank, message.failure.message);
}

/* Catches a rank that ends before it connects, and one that hangs. A peer that waits in a
 * collective can name the culprit, so it gets two ticks' start. */
static bool tick(struct engine *engine, struct error *error) {
    uint64_t expirations;
    if (read(engine->timer_fd, &expirations, sizeof expirations) < 0) {
        return true;
    }
    struct link_shared *shared = engine->link.shared;
    int32_t slowest = 0;
    for (int32_t rank = 0; rank < engine->setup.rank_count; rank++) {
        if (!engine->processes[rank].connected &&
            process_wait(&engine->processes[rank], 0, error)) {
            return false;
        }
        if (!counter_reached(&shared->orders_taken[rank],
                             counter_read(&shared->orders_taken[slowest]))) {
            slowest = rank;
        }
    }
    uint32_t taken = counter_read(&shared->orders_taken[slowest]);
    bool owing = taken != counter_read(&shared->orders_posted);
    engine->stalled_ns =
        owing && taken == engine->orders_seen_taken ? engine->stalled_ns + TICK_NS : 0;
    engine->orders_seen_taken = taken;
    set_ticking(engine, owing || !engine->scheduler);
    return engine->stalled_ns <= engine->setup.timeout_ns + 2 * TICK_NS ||
           FAIL(error, "rank %d did not finish a step within %g s (--step-timeout)", slowest,
                (double)engine->setup.timeout_ns / NS_PER_S);
}

/* --- Steps */

static void plan_ahead(struct engine *engine) {
    for (struct order *order; (order = link_free_order(&engine->link));) {
        struct plan *plan = (struct plan *)order->body;
        int64_t start_ns = clock_now_ns();
        if (!scheduler_plan(engine->scheduler, plan)) {
            return;
        }
        trace_record(engine->trace, TRACE_SCHEDULE, plan->step, start_ns, plan->chunk_count,
                     plan->row_count);
        post(engine, order, ORDER_STEP);
    }
}

/* Takes the oldest step in flight, if the ranks have finished it. */
static bool take_step(struct engine *engine) {
    int64_t step = scheduler_counts(engine->scheduler).applied_steps + 1;
    if (!counter_reached(&engine->link.shared->steps_done, step)) {
        return false;
    }
    int64_t start_ns = clock_now_ns();
    int32_t sample_count = scheduler_apply(engine->scheduler, link_samples(&engine->link, step));
    engine->listener.on_step_done(engine->listener.context);
    trace_record(engine->trace, TRACE_PROCESS_OUTPUT, step, start_ns, sample_count, 0);

    struct scheduler_counts counts = scheduler_counts(engine->scheduler);
    int64_t now_ns = clock_now_ns();
    trace_record(engine->trace, TRACE_QUEUE, step, now_ns, counts.running, counts.waiting);
    trace_record(engine->trace, TRACE_KV_CACHE, step, now_ns, counts.blocks_in_use,
                 counts.preemptions);
    return true;
}

bool engine_poll(struct engine *engine, struct error *error) {
    struct epoll_event events[SOURCE_COUNT];
    int count = epoll_wait(engine->epoll_fd, events, SOURCE_COUNT, 0);
    for (int index = 0; index < count && !engine->failed; index++) {
        uint32_t source = events[index].data.u32;
        eventfd_t rings;
        if (source == SOURCE_DOORBELL) {
            eventfd_read(engine->link.doorbell_fd, &rings);
        } else {
            engine->failed =
                source == SOURCE_TIMER ? !tick(engine, error) : !hear_rank(engine, source, error);
        }
    }
    if (engine->scheduler && !engine->failed) {
        while (take_step(engine)) {
        }
        plan_ahead(engine);
    }
    return !engine->failed;
}

int engine_fd(const struct engine *engine) {
    return engine->epoll_fd;
}

/* Planning waits for the next poll, so that requests which arrive together start together. */
struct sequence *engine_submit(struct engine *engine, const struct engine_request *request,
                               struct error *error) {
    if (!engine->scheduler) {
        error_set(error, "the model is still loading");
        return NULL;
    }
    link_ring_doorbell(&engine->link);
    return scheduler_submit(engine->scheduler, request, error);
}

void engine_cancel(struct engine *engine, struct sequence *sequence) {
    link_ring_doorbell(&engine->link);
    scheduler_cancel(engine->scheduler, sequence);
}

struct engine_status engine_status(const struct engine *engine) {
    struct scheduler_counts counts = {.max_sequence_tokens = engine->setup.limits.max_model_len};
    if (engine->scheduler) {
        counts = scheduler_counts(engine->scheduler);
    }
    return (struct engine_status){
        .ready = engine->scheduler && !engine->failed,
        .vocab_size = engine->setup.config.vocab_size,
        .max_model_len = engine->setup.limits.max_model_len,
        .max_sequence_tokens = counts.max_sequence_tokens,
        .rank_count = engine->setup.rank_count,
        .ranks = engine->ranks,
        .planned_steps = counts.planned_steps,
        .finished_steps = counts.applied_steps,
        .running = counts.running,
        .waiting = counts.waiting,
        .block_count = engine->scheduler ? engine->scheduler_options.block_count : 0,
        .blocks_in_use = counts.blocks_in_use,
        .preemptions = counts.preemptions,
    };
}

bool engine_broadcast(struct engine *engine, const void *command, size_t bytes,
                      struct error *error) {
    struct order *order = link_free_order(&engine->link);
    if (!order) {
        return FAIL(error, "the ranks have not yet taken their earlier commands");
    }
    order->command_bytes = bytes;
    memcpy(order->body, command, bytes);
    post(engine, order, ORDER_COMMAND);
    return true;
}

void engine_on_reply(struct engine *engine, engine_reply_handler *handler, void *context) {
    engine->reply_handler = handler;
    engine->reply_context = context;
}

struct trace_ring *engine_trace(struct engine *engine) {
    return engine->trace;
}
