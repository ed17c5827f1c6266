/* The server under test: its address, the headers of every request, and single calls to it. */
#pragma once

#include "engine/base/buffer.h"
#include "engine/base/error.h"
#include "server/bench/options.h"

#include <curl/curl.h>

struct bench_client {
    const struct bench_options *options;
    struct curl_slist *headers;
};

/* Close the client whether or not it opened. */
MUST_CHECK bool bench_client_open(struct bench_client *client, const struct bench_options *options,
                                  struct error *error);
void bench_client_close(struct bench_client *client);

/* A transfer for the route `path`, which the caller completes and frees; NULL without memory. */
MUST_CHECK CURL *bench_client_prepare(const struct bench_client *client, const char *path);

/* POSTs `body`, or GETs where that is NULL, and appends the reply. Fails unless that is a 200. */
MUST_CHECK bool bench_client_call(const struct bench_client *client, const char *path,
                                  const char *body, struct buffer *reply, struct error *error);

/* The message of an OpenAI-style error; or, of any other body, its beginning. */
void bench_describe_refusal(const char *body, struct error *description);
