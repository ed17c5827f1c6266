/* A rank that its peers wait for, and why. Ranks that take turns at being late are no stragglers,
 * so the cost is what the peers waited beyond what this rank did. */
#include "profiler/analysis/findings/findings.h"

#define MIN_SHARE 0.1 /* the front alone can make 7% of a CPU rank that shares its core */
#define MIN_WAIT_RATIO 2
#define MIN_MORE_THROTTLED 0.2 /* of the samples of a GPU's clock */

enum cause {
    THROTTLED,
    CLOCKED_DOWN,
    DESCHEDULED,
    MORE_WORK,
    HOST,
    SLOWER,
    CAUSE_COUNT
};

static const struct {
    const char *name;
    const char *phrase;
    const char *evidence; /* follows a duration */
    const char *remedy;
} CAUSES[CAUSE_COUNT] = {
    [THROTTLED] = {"throttled", "its cgroup's CPU quota throttles it",
                   "more than its peers throttled",
                   "Raise the CPU limit of its container (cpu.max, docker --cpus), or lower "
                   "--threads to fit it."},
    [CLOCKED_DOWN] =
        {"throttled", "its GPU's clock is held down",
         "more than its peers in compute, while its GPU was throttled more often than theirs",
         "See why with nvidia-smi -q -d PERFORMANCE: raise its power limit, or cool it better."},
    [DESCHEDULED] =
        {"descheduled", "it is kept off its core",
         "more than its peers off its core: waiting for one, or stopped",
         "Find what shares its cores or stops it (top, taskset -p). Give the ranks cores of "
         "their own, and keep -tp times --threads within them."},
    [MORE_WORK] = {"more_work", "it is given more work", "on work beyond its peers'",
                   "Split the work evenly: choose a --tensor-parallel-size that divides the "
                   "model's KV heads."},
    [HOST] =
        {"host", "its host launches its work late", "more than its peers with an idle device",
         "Look at this rank's host process: other load on its cores, its NUMA node, or work that "
         "only this rank does, such as logging."},
    [SLOWER] =
        {"slower", "its operations take longer",
         "more than its peers in compute, with no other cause in the trace",
         "Check its device's clock, temperature and power limit (nvidia-smi -q -d PERFORMANCE on a "
         "GPU), and what else uses that device or its memory."},
};

/* What each cause could have cost a rank, in absolute terms; only differences mean anything. */
static void weigh_causes(const struct measures *measures, int32_t index, double *cause_ns) {
    const struct rank_measures *rank = &measures->ranks[index];
    double idle_ns = rank->state_ns[STATE_IDLE];
    ARRAY_FOR (operation, measures->operations) {
        cause_ns[MORE_WORK] += surplus_ns(operation, index);
    }
    cause_ns[THROTTLED] = rank->throttled_ns;
    cause_ns[DESCHEDULED] = rank->run_queue_ns + rank->stopped_ns;
    cause_ns[SLOWER] = rank->state_ns[STATE_COMPUTE] - cause_ns[MORE_WORK];
    if (rank->trace->is_cpu) { /* its step loop is its device, and has its plan when its peers do */
        cause_ns[SLOWER] -= cause_ns[THROTTLED] + cause_ns[DESCHEDULED];
        cause_ns[DESCHEDULED] += idle_ns;
    } else {
        cause_ns[HOST] = idle_ns - cause_ns[THROTTLED] - cause_ns[DESCHEDULED];
    }
}

static double throttled_share(const struct trace *trace) {
    return (double)trace->throttled_samples / max_i64(trace->clock_samples, 1);
}

static void weigh_against_peers(const struct measures *measures, int32_t index, double *excess_ns) {
    int32_t count = measures->set->rank_count;
    double more_throttled = 0;
    for (int32_t rank = 0; rank < count; rank++) {
        double cause_ns[CAUSE_COUNT] = {0};
        weigh_causes(measures, rank, cause_ns);
        double weight = rank == index ? 1 : -1.0 / (count - 1);
        for (enum cause cause = 0; cause < CAUSE_COUNT; cause++) {
            excess_ns[cause] += weight * cause_ns[cause];
        }
        more_throttled += weight * throttled_share(measures->ranks[rank].trace);
    }
    if (more_throttled >= MIN_MORE_THROTTLED) {
        excess_ns[CLOCKED_DOWN] = excess_ns[SLOWER];
        excess_ns[SLOWER] = 0;
    }
}

static void report(const struct measures *measures, struct findings *findings, int32_t index,
                   double peers_wait_ns) {
    const struct rank_measures *rank = &measures->ranks[index];
    double excess_ns[CAUSE_COUNT] = {0};
    weigh_against_peers(measures, index, excess_ns);
    enum cause worst = SLOWER;
    for (enum cause cause = 0; cause < CAUSE_COUNT; cause++) {
        worst = excess_ns[cause] > excess_ns[worst] ? cause : worst;
    }
    int64_t matched = 0;
    int64_t last = 0;
    ARRAY_FOR (span, rank->trace->device) {
        matched += span->last_rank != NONE;
        last += span->last_rank == index;
    }
    struct finding finding = {rank->trace->rank, CAUSES[worst].name, peers_wait_ns - rank->wait_ns,
                              rank->longest_wait.start_ns, CAUSES[worst].remedy};
    finding_add(findings, finding, "Rank %d holds the others up: %s.", finding.rank,
                CAUSES[worst].phrase);
    finding_add_evidence(findings,
                         "It came last to %lld of %lld collectives. A peer waited %s in all and %s "
                         "at most; it waited %s.",
                         (long long)last, (long long)matched, DURATION(peers_wait_ns),
                         DURATION(length_ns(rank->longest_wait)), DURATION(rank->wait_ns));
    for (enum cause cause = 0; cause < CAUSE_COUNT; cause++) {
        if (excess_ns[cause] >= 0.1 * finding.cost_ns) {
            finding_add_evidence(findings, "It spent %s %s.", DURATION(excess_ns[cause]),
                                 CAUSES[cause].evidence);
        }
    }
}

void find_stragglers(const struct measures *measures, struct findings *findings) {
    int32_t count = measures->set->rank_count;
    double all_wait_ns = 0;
    for (int32_t index = 0; index < count; index++) {
        all_wait_ns += measures->ranks[index].wait_ns;
    }
    for (int32_t index = 0; count > 1 && index < count; index++) {
        const struct rank_measures *rank = &measures->ranks[index];
        double peers_wait_ns = (all_wait_ns - rank->wait_ns) / (count - 1);
        if (length_ns(rank->longest_wait) > 0 && peers_wait_ns >= MIN_WAIT_RATIO * rank->wait_ns &&
            is_notable(measures, peers_wait_ns - rank->wait_ns, MIN_SHARE)) {
            report(measures, findings, index, peers_wait_ns);
        }
    }
}
