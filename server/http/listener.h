/* The listening socket. */
#pragma once

#include "engine/base/error.h"

struct http_listener {
    int socket;    /* the caller's to close */
    char url[320]; /* "http://127.0.0.1:8000", with the port that was picked for 0 */
};

/* Errors speak of --host and --port. */
MUST_CHECK bool http_listen(const char *host, int32_t port, struct http_listener *listener,
                            struct error *error);
