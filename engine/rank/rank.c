#include "engine/rank/rank.h"

#include "engine/backend/cpu/cpu.h"
#include "engine/base/file.h"
#include "engine/base/log.h"
#include "engine/model/model.h"
#include "engine/rank/link.h"

#include <errno.h>
#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

struct rank {
    int32_t number;
    int socket_fd;
    struct link link;
    struct trace_ring *trace;
    struct backend *backend;
    struct model *model;
    const struct rank_hooks *hooks;
    void *hook_context;
    bool doorbell_due;
    pthread_t control_thread;
    atomic_bool leaving;
};

static void send_message(const struct rank *rank, const struct message *message,
                         size_t body_bytes) {
    /* If this fails the front is gone, which the control thread sees. */
    send(rank->socket_fd, message, offsetof(struct message, reply) + body_bytes, MSG_NOSIGNAL);
}

void rank_reply(struct rank *rank, const void *reply, size_t bytes) {
    struct message message = {.kind = MESSAGE_REPLY};
    memcpy(message.reply, reply, bytes);
    send_message(rank, &message, bytes);
}

/* The step loop may be loading, computing or stuck in a collective when the front goes away. This
 * thread ends the process all the same; a rank holds nothing that needs saving. */
static void *control_main(void *argument) {
    struct rank *rank = argument;
    pthread_setname_np(pthread_self(), "control");
    char byte;
    TEMP_FAILURE_RETRY(recv(rank->socket_fd, &byte, 1, 0));
    if (!atomic_load(&rank->leaving)) {
        _exit(EXIT_SUCCESS);
    }
    return NULL;
}

static bool join_front(struct rank *rank, const char *socket_name, struct error *error) {
    struct sockaddr_un address = {.sun_family = AF_UNIX};
    snprintf(address.sun_path + 1, sizeof address.sun_path - 1, "%s", socket_name);
    socklen_t length = offsetof(struct sockaddr_un, sun_path) + 1 + strlen(address.sun_path + 1);
    rank->socket_fd = socket(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0);
    if (rank->socket_fd < 0 || connect(rank->socket_fd, (struct sockaddr *)&address, length) != 0) {
        return FAIL_ERRNO(error, "cannot reach the front");
    }
    if (!link_join(&rank->link, rank->socket_fd, error)) {
        return false;
    }
    rank->trace = link_trace(&rank->link, rank->number);
    errno = pthread_create(&rank->control_thread, NULL, control_main, rank);
    return errno == 0 || FAIL_ERRNO(error, "cannot start a thread");
}

static bool load(struct rank *rank, struct error *error) {
    const struct link_setup *setup = &rank->link.shared->setup;
    struct shard shard = shard_of(&setup->config, rank->number, setup->rank_count);
    float frequencies[MAX_HEAD_SIZE / 2];
    model_rope_frequencies(&setup->config, frequencies);
    struct backend_options backend_options = {
        .rank = rank->number,
        .rank_count = setup->rank_count,
        .shape = shard.shape,
        .limits = setup->limits,
        .rope_frequencies = setup->config.rope.kind == ROPE_NONE ? NULL : frequencies,
        .threads = setup->threads,
        .cpu_isa = setup->cpu_isa,
        .collective_memory = link_collective_memory(&rank->link),
        .timeout_ns = setup->timeout_ns,
        .trace = rank->trace,
    };
    struct model_options model_options = {
        .config = &setup->config,
        .shard = &shard,
        .directory = setup->dummy_weights ? NULL : setup->model_directory,
        .seed = setup->seed,
        .rank_count = setup->rank_count,
        .max_rows = setup->limits.max_rows,
    };
    rank->backend = cpu_backend_create(&backend_options, error);
    rank->model = rank->backend ? model_load(&model_options, rank->backend, error) : NULL;
    return rank->model != NULL;
}

static bool get_ready(struct rank *rank, struct error *error) {
    const struct link_setup *setup = &rank->link.shared->setup;
    struct message message = {.kind = MESSAGE_READY, .ready.block_count = setup->block_count};
    if (!rank->backend->ops->allocate_kv(rank->backend, setup->kv_cache_bytes,
                                         &message.ready.block_count, error)) {
        return false;
    }
    struct engine_rank *description = &message.ready.description;
    description->pid = getpid();
    gethostname(description->host, sizeof description->host - 1);
    snprintf(description->device, sizeof description->device, "%s", rank->backend->device);
    snprintf(description->device_name, sizeof description->device_name, "%s", rank->backend->name);

    struct rank_facts facts = {rank->number, setup->rank_count, *description, rank->trace};
    rank->hook_context = rank->hooks->create(rank, &facts, error);
    if (rank->hook_context) {
        send_message(rank, &message, sizeof message.ready);
    }
    return rank->hook_context != NULL;
}

/* The front may take this very core when it wakes. So where another step is queued, it is woken
 * from within that step, when the other threads have work to go on with. */
static void ring_if_due(struct rank *rank) {
    if (rank->doorbell_due) {
        link_ring_doorbell(&rank->link);
    }
    rank->doorbell_due = false;
}

static bool run_step(struct rank *rank, const struct plan *plan, struct error *error) {
    struct backend *backend = rank->backend;
    int64_t start_ns = clock_now_ns();
    backend->ops->begin_step(backend, plan);
    trace_record(rank->trace, TRACE_LAUNCH, plan->step, start_ns, 0, 0);
    ring_if_due(rank);
    model_forward(rank->model, plan);
    const struct sample *samples = backend->ops->finish_step(backend, error);
    if (!samples) {
        return false;
    }
    trace_record(
        rank->trace, TRACE_EXECUTE, plan->step, start_ns,
        trace_pair(plan->chunk_count - plan->decode_count, plan->row_count - plan->decode_count),
        trace_pair(plan->decode_count, plan->decode_count));
    if (rank->number == 0) {
        memcpy(link_samples(&rank->link, plan->step), samples,
               plan->sample_count * sizeof *samples);
    }
    trace_record(rank->trace, TRACE_STEP, plan->step, start_ns, 0, 0);
    if (rank->number == 0) {
        counter_add(&rank->link.shared->steps_done, 1);
        rank->doorbell_due = true;
    }
    return true;
}

static bool run_orders(struct rank *rank, struct error *error) {
    struct link_shared *shared = rank->link.shared;
    for (uint32_t index = 0;; index++) {
        if (!counter_reached(&shared->orders_posted, index + 1)) {
            ring_if_due(rank);
            counter_wait(&shared->orders_posted, index + 1, NO_DEADLINE);
        }
        const struct order *order = link_order(&rank->link, index);
        if (order->kind == ORDER_EXIT) {
            return true;
        }
        if (order->kind == ORDER_COMMAND) {
            rank->hooks->command(rank->hook_context, order->body, order->command_bytes);
        } else if (!run_step(rank, (const struct plan *)order->body, error)) {
            return false;
        }
        counter_add(&shared->orders_taken[rank->number], 1);
    }
}

static void leave(struct rank *rank) {
    if (rank->hook_context) {
        rank->hooks->destroy(rank->hook_context);
    }
    model_destroy(rank->model);
    if (rank->backend) {
        rank->backend->ops->destroy(rank->backend);
    }
    atomic_store(&rank->leaving, true);
    shutdown(rank->socket_fd, SHUT_RD);
    pthread_join(rank->control_thread, NULL);
    link_close(&rank->link);
}

int rank_run(int argc, char **argv, const struct rank_hooks *hooks) {
    if (argc != 3) {
        log_error("`rankscope rank` is launched by the server; run `rankscope serve MODEL`");
        return EXIT_FAILURE;
    }
    /* The front decides when its ranks end, so that a signal sent to every process of a service
     * still lets a recording finish. */
    const int ignored[] = {SIGINT, SIGTERM, SIGPIPE, SIGTTOU, SIGXFSZ};
    for (size_t index = 0; index < COUNT_OF(ignored); index++) {
        signal(ignored[index], SIG_IGN);
    }
    pthread_setname_np(pthread_self(), "rankscope");

    struct rank rank = {.number = strtol(argv[2], NULL, 10), .hooks = hooks};
    struct message failure = {.kind = MESSAGE_FAILED};
    if (!join_front(&rank, argv[1], &failure.failure)) {
        log_error("rank %d: %s", rank.number, failure.failure.message);
        return EXIT_FAILURE;
    }
    bool ok = load(&rank, &failure.failure) && get_ready(&rank, &failure.failure) &&
              run_orders(&rank, &failure.failure);
    if (!ok) {
        send_message(&rank, &failure, sizeof failure.failure);
    }
    leave(&rank);
    return ok ? EXIT_SUCCESS : EXIT_FAILURE;
}
