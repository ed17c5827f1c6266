/* The two documents for a browser. Each is one HTML file that holds its own style and script, and
 * whose policy lets it load nothing else. Any thread may call. */
#pragma once

#include "engine/base/json.h"

/* Makes `path` appear, whole or not at all, as the report of what analysis_run returned. */
MUST_CHECK bool report_write(const char *path, const cJSON *analysis, struct error *error);

/* Appends the server's page, which holds no data and asks the API for all that it shows. */
void report_append_page(struct buffer *html);
