/* What the environment says about the hub, read as huggingface_hub reads it. */
#pragma once

#include "engine/base/buffer.h"
#include "engine/base/error.h"

#include <limits.h>

struct hub_settings {
    char endpoint[PATH_MAX]; /* with no slash at the end */
    char cache[PATH_MAX];
    char token_path[PATH_MAX];
    const char *ca_bundle; /* NULL: the system's */
    long stall_seconds;
    bool offline;
};

/* `cache_directory`, unless it is NULL, beats the environment. */
MUST_CHECK bool hub_settings_read(struct hub_settings *settings, const char *cache_directory,
                                  struct error *error);

/* Appends the user's Authorization header, if there is a token. */
MUST_CHECK bool hub_settings_authorization(const struct hub_settings *settings,
                                           struct buffer *header, struct error *error);
