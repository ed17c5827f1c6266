/* The CUDA back end: what its module exports. Activations, weights and the KV cache are bfloat16,
 * sums are fp32, and all work goes to one stream. Rank N takes the Nth visible GPU. */
#pragma once

#include "engine/backend/backend.h"

/* Whether this machine has a GPU that can run such a model. Makes no context. */
MODULE_EXPORT MUST_CHECK bool cuda_backend_check(const struct backend_shape *shape,
                                                 struct error *error);

/* With more than one rank, all must call it together. */
MODULE_EXPORT MUST_CHECK struct backend *cuda_backend_create(const struct backend_options *options,
                                                             struct error *error);
