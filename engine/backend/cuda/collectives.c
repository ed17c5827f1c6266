/* NCCL between the ranks. The communicator is non-blocking, so that no call can wait for a lost
 * peer: each is followed, up to a deadline, until its kernel is on the stream. */
#include "engine/backend/cuda/state.h"
#include "engine/comm/shm.h"

#include <nccl.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static bool succeeded(ncclResult_t result, const char *function, struct error *error) {
    return result == ncclSuccess ||
           FAIL(error, "%s: %s (%s)", function, ncclGetErrorString(result), ncclGetLastError(NULL));
}

static ncclResult_t state_of(ncclComm_t communicator) {
    ncclResult_t state;
    ncclResult_t result = ncclCommGetAsyncError(communicator, &state);
    return result == ncclSuccess ? state : result;
}

static bool follow(const struct cuda *cuda, ncclResult_t result, const char *function,
                   struct error *error) {
    int64_t start_ns = clock_now_ns();
    if (result == ncclSuccess) {
        result = state_of(cuda->communicator);
    }
    for (; result == ncclInProgress; result = state_of(cuda->communicator)) {
        if (clock_now_ns() - start_ns > cuda->timeout_ns) {
            return FAIL(error, "%s: a peer did not arrive within %g s (--step-timeout)", function,
                        (double)cuda->timeout_ns / NS_PER_S);
        }
        sched_yield();
    }
    return succeeded(result, function, error);
}

#define NCCL_CALL(cuda, error, function, ...) follow(cuda, function(__VA_ARGS__), #function, error)

/* Rank 0 makes the id, and the ranks' shared memory, or its mirror, carries it to the rest. */
static bool agree_on_id(const struct cuda *cuda, ncclUniqueId *id, struct error *error) {
    const struct backend_options *options = &cuda->options;
    union carrier {
        ncclUniqueId id;
        float words[sizeof(ncclUniqueId) / sizeof(float)];
    } own = {0};
    if (options->rank == 0 && !succeeded(ncclGetUniqueId(&own.id), "ncclGetUniqueId", error)) {
        return false;
    }
    union carrier *all = calloc(options->rank_count, sizeof *all);
    if (!all) {
        return FAIL_MEMORY(error);
    }
    struct shm_comm host = {.ports = options->collective_memory,
                            .rank = options->rank,
                            .rank_count = options->rank_count,
                            .timeout_ns = cuda->timeout_ns};
    bool ok = shm_all_gather(&host, own.words, COUNT_OF(own.words), (float *)all, error);
    *id = all[0].id;
    free(all);
    return ok;
}

/* NCCL refuses two ranks on one GPU of one host, so each claims a host of its own. */
static void pose_as_own_host(const struct backend_options *options) {
    char host[32];
    snprintf(host, sizeof host, "rankscope-%d", options->rank);
    setenv("NCCL_HOSTID", host, true);
    if (options->remote_rank_count == 0) {
        setenv("NCCL_SOCKET_IFNAME", "lo", true);
        setenv("NCCL_IB_DISABLE", "1", true);
    }
}

bool collectives_create(struct cuda *cuda, struct error *error) {
    const struct backend_options *options = &cuda->options;
    if (options->rank_count == 1) {
        return true;
    }
    if (options->share_gpus) {
        pose_as_own_host(options);
    }
    ncclUniqueId id;
    ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
    config.blocking = 0;
    return agree_on_id(cuda, &id, error) &&
           NCCL_CALL(cuda, error, ncclCommInitRankConfig, &cuda->communicator, options->rank_count,
                     id, options->rank, &config);
}

/* Unlike a destroy, an abort needs nothing from the peers, so it serves for a clean exit too. */
void collectives_abort(struct cuda *cuda) {
    if (cuda->communicator) {
        ncclCommAbort(cuda->communicator);
    }
}

bool collectives_are_healthy(const struct cuda *cuda, struct error *error) {
    return !cuda->communicator || succeeded(state_of(cuda->communicator), "a collective", error);
}

void cuda_all_reduce(struct backend *backend, struct activations values, int32_t rows) {
    struct cuda *cuda = cuda_of(backend);
    if (!cuda->replayed && !cuda->failed) {
        cuda->failed = !NCCL_CALL(cuda, &cuda->error, ncclAllReduce, values.data, values.data,
                                  (size_t)rows * values.width, ncclBfloat16, ncclSum,
                                  cuda->communicator, cuda->stream);
    }
}

void cuda_all_gather(struct backend *backend, struct activations values, int32_t rows,
                     struct activations gathered) {
    struct cuda *cuda = cuda_of(backend);
    if (!cuda->replayed && !cuda->failed) {
        cuda->failed =
            !NCCL_CALL(cuda, &cuda->error, ncclAllGather, values.data, gathered.data,
                       (size_t)rows * values.width, ncclFloat32, cuda->communicator, cuda->stream);
    }
}
