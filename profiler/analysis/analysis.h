/* From trace files to answers: the document of docs/analysis.md. It is a pure function of the
 * files. Any thread may call; a call takes seconds for each gigabyte, so not the event loop's. */
#pragma once

#include "engine/base/json.h"

/* Each path is a trace, a profile's folder, a folder of profiles (its newest) or a folder of
 * traces. Free the result with cJSON_Delete; cJSON_PrintUnformatted gives what `analyze --json`
 * prints. What is wrong with a file that can still be used is in the result's `warnings`. */
MUST_CHECK cJSON *analysis_run(const char *const *paths, int32_t path_count, struct error *error);
