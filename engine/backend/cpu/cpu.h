/* The CPU back end. Activations are fp32; weights and the KV cache are bfloat16. Each operation
 * runs at once, on the rank's threads. */
#pragma once

#include "engine/backend/backend.h"

struct kernels;

MUST_CHECK struct backend *cpu_backend_create(const struct backend_options *options,
                                              struct error *error);

/* The same on a given table of kernels, whatever `options` names. */
MUST_CHECK struct backend *cpu_backend_create_on(const struct kernels *kernels,
                                                 const struct backend_options *options,
                                                 struct error *error);
