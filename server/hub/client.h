/* Requests for one model's files. Each call is one attempt. The token goes to the endpoint alone,
 * never to a host that it redirects to. */
#pragma once

#include "server/hub/cache.h"
#include "server/hub/settings.h"

enum hub_outcome {
    HUB_DONE,
    HUB_NO_FILE,   /* these three come with a message */
    HUB_TRANSIENT, /* another attempt may succeed */
    HUB_FAILED,
};

struct hub_file {
    const char *name;
    char commit[SHA1_DIGITS + 1];
    char etag[SHA256_DIGITS + 1]; /* the SHA-256 of a large file, git's SHA-1 of a small one */
    int64_t size_bytes;
};

/* Takes the bytes that belong at `offset`. Returns false, with the call's error set, to stop. */
typedef bool hub_receiver(void *context, int64_t offset, const char *bytes, size_t length);

struct hub_client;

/* The settings and the model's id must outlive the client. */
MUST_CHECK struct hub_client *hub_client_create(const struct hub_settings *settings,
                                                const char *model, struct error *error);
void hub_client_destroy(struct hub_client *client);

/* Fills in what the hub says of `file->name`, with a commit and an etag that are safe in a path. */
MUST_CHECK enum hub_outcome hub_client_describe(struct hub_client *client, const char *revision,
                                                struct hub_file *file, struct error *error);

/* Asks for a file from `offset` on. A server may start from 0 instead. */
MUST_CHECK enum hub_outcome hub_client_get(struct hub_client *client, const struct hub_file *file,
                                           int64_t offset, hub_receiver *receiver, void *context,
                                           struct error *error);

/* After the given count of failures in a row: warns, waits and says to try again, or gives up. */
bool hub_client_should_retry(int failures, const struct error *error);
