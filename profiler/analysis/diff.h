/* Two profiles compared for the same work: the document of `rankscope diff` in docs/analysis.md.
 * Any thread may call. */
#pragma once

#include "engine/base/json.h"

/* Each path is as for analysis_run. Free the result with cJSON_Delete. */
MUST_CHECK cJSON *diff_run(const char *path_a, const char *path_b, struct error *error);

/* The row that slowed most, if by more than `percent` and beyond noise; else NULL. It is the whole,
 * or a phase or an operation with a twentieth of the time. */
const cJSON *diff_regression(const cJSON *diff, double percent);
