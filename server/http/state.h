/* What the files of the HTTP server share. */
#pragma once

#include "server/http/connections.h"
#include "server/http/http.h"

#include <microhttpd.h>

/* Appends go to `filling` while `sending` drains, and then the two change places. */
struct stream {
    struct buffer filling;
    struct buffer sending;
    size_t sent;
    uint64_t filled_in_run;
    size_t backlog; /* of `filling`, before that run's appends */
};

struct http_exchange {
    struct http_request request;
    struct http_server *server;
    struct MHD_Connection *connection;
    struct connection *account; /* ours of the same */
    LIST_ENTRY(http_exchange) link;
    size_t received_bytes;
    bool dispatched;
    bool held;      /* by the handler */
    bool suspended; /* so libmicrohttpd is blind to it */
    bool broken;    /* to be closed with nothing more sent */
    void (*on_hangup)(void *context);
    void *hangup_context;
    const char *headers[HTTP_MAX_HEADERS + 2][2]; /* with the id and the content type */
    int header_count;
    struct MHD_Response *response; /* made, and not yet queued */
    unsigned status;
    struct stream stream;
};

struct http_server {
    struct MHD_Daemon *daemon;
    int epoll; /* the daemon's, the connections', and each held exchange's socket, for its hang-up
                */
    http_handler *handler;
    void *context;
    LIST_HEAD(, http_exchange) exchanges;
    struct connections connections;
    size_t arriving_bytes;
    bool needs_round; /* for what no descriptor will show */
    uint64_t run_count;
    uint64_t id_key;
    uint64_t id_count;
};

/* http.c */
void exchange_suspend(struct http_exchange *exchange);
void exchange_resume(struct http_exchange *exchange);
/* Takes the exchange from the handler: quietly, or as a hang-up. */
void exchange_release(struct http_exchange *exchange);
void exchange_hang_up(struct http_exchange *exchange);

/* request.c: libmicrohttpd's callbacks. Their context is the server. */
enum MHD_Result request_on_access(void *context, struct MHD_Connection *connection,
                                  const char *path, const char *method, const char *version,
                                  const char *upload, size_t *upload_bytes, void **state);
void request_on_completed(void *context, struct MHD_Connection *connection, void **state,
                          enum MHD_RequestTerminationCode reason);
