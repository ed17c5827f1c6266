/* Prints a run's results on standard output, as a table or with `vllm bench serve`'s JSON keys, and
 * saves the latter if asked to. */
#pragma once

#include "server/bench/options.h"
#include "server/bench/results.h"

struct bench_report {
    const struct bench_options *options;
    const struct bench_results *results; /* sorted */
    const char *model;
    int32_t request_count;
    const char *profile; /* the reply to /stop_profile; may be empty, or anything else */
};

MUST_CHECK bool bench_report_print(const struct bench_report *report, struct error *error);
