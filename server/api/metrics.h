/* What the server counts, for GET /metrics and for a log line every ten seconds under load. As in
 * vLLM, each choice counts as a request. Only the engine's thread calls these functions. */
#pragma once

#include "server/completion/completion.h"

struct metrics;

MUST_CHECK struct metrics *metrics_create(const struct served_model *model, bool logs,
                                          struct error *error);

/* Takes NULL. */
void metrics_destroy(struct metrics *metrics);

/* When it is readable, call metrics_poll. It stays quiet on an idle server. */
int metrics_fd(const struct metrics *metrics);
void metrics_poll(struct metrics *metrics);

/* For each call of a completion's listener, but for a failure. */
void metrics_on_token(struct metrics *metrics, const struct choice *choice, int64_t arrival_ns);

/* For a completion that was submitted, once nothing more will come of it. */
void metrics_on_end(struct metrics *metrics, const struct completion *completion);

/* Prometheus's text, which the caller frees. */
struct buffer metrics_render(struct metrics *metrics);
