/* Every rank is short of CPU time. One rank alone is a straggler, so the cost is the least loss. */
#include "profiler/analysis/findings/findings.h"

#define MIN_SHARE 0.15

static double lost_ns(const struct rank_measures *rank) {
    return rank->run_queue_ns + rank->throttled_ns;
}

void find_cpu_contention(const struct measures *measures, struct findings *findings) {
    const struct rank_measures *least = measures->ranks;
    for (int32_t index = 1; index < measures->set->rank_count; index++) {
        least = lost_ns(&measures->ranks[index]) < lost_ns(least) ? &measures->ranks[index] : least;
    }
    /* A GPU's host can lose its core without holding its device up. */
    double cost_ns = least->trace && least->trace->is_cpu
                         ? lost_ns(least)
                         : fmin(lost_ns(least), least->state_ns[STATE_IDLE]);
    if (!is_notable(measures, cost_ns, MIN_SHARE)) {
        return;
    }
    struct finding finding = {.rank = sole_rank(measures), .cost_ns = cost_ns, .start_ns = NONE};
    if (least->throttled_ns > least->run_queue_ns) {
        finding.cause = "throttled";
        finding.remedy = "Raise the container's CPU limit (cpu.max, docker --cpus), or lower "
                         "--threads to fit it.";
        finding_add(findings, finding, "The cgroup's CPU quota throttles the ranks.");
    } else {
        finding.cause = "descheduled";
        finding.remedy = "Move other load, a load generator too, off these cores, and keep -tp "
                         "times --threads within them.";
        finding_add(findings, finding, "The ranks compete for their cores.");
    }
    finding_add_evidence(
        findings,
        "In %s of steps, rank %d waited %s for a core and was throttled for %s. No rank lost less.",
        DURATION(least->step_ns), least->trace->rank, DURATION(least->run_queue_ns),
        DURATION(least->throttled_ns));
}
