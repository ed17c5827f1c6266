/* Finds a model's files, downloading them into Hugging Face's own cache layout where needed. */
#pragma once

#include "engine/base/error.h"

#include <limits.h>

enum hub_parts {
    HUB_CONFIG = 1,    /* config.json; generation_config.json if there is one */
    HUB_WEIGHTS = 2,   /* model.safetensors, or its index and shards */
    HUB_TOKENIZER = 4, /* those of tokenizer.json and its companions that there are */
};

struct hub_request {
    const char *model;           /* a folder, or an id such as "owner/name" */
    const char *revision;        /* NULL: main */
    const char *cache_directory; /* NULL: as HF_HUB_CACHE, HF_HOME and XDG_CACHE_HOME say */
    unsigned parts;
};

/* Gives the folder that holds the parts. A cached model needs no network. Blocks, with a progress
 * bar on standard error; being killed at any moment leaves a download that the next call resumes.
 */
MUST_CHECK bool hub_resolve(const struct hub_request *request, char directory[PATH_MAX],
                            struct error *error);
