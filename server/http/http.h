/* An HTTP server whose replies may come later, whole or as a stream. It has no thread: its owner
 * calls http_run when http_fd is readable or http_timeout_ms has passed.
 *
 * The handler gets each request with its whole body. The exchange is then the handler's until it
 * calls http_reply or http_stream_end, or is told of a hang-up; after that it must not touch it.
 * Handlers run only inside http_run and http_destroy. */
#pragma once

#include "engine/base/buffer.h"
#include "engine/base/error.h"

enum {
    HTTP_MAX_BODY_BYTES = 16 << 20,
    HTTP_MAX_ID_BYTES = 128,
    HTTP_MAX_HEADERS = 16 /* that a handler adds to a reply */
};

enum http_body_fault {
    HTTP_BODY_WHOLE,
    HTTP_BODY_TOO_LARGE,
    HTTP_BODY_NO_ROOM /* too many bodies are arriving at once */
};

struct http_request {
    const char *method;
    const char *path;
    char id[HTTP_MAX_ID_BYTES + 1]; /* the reply's X-Request-Id: the client's, if it is plain */
    struct buffer body;             /* the handler may move it out; else it is freed on return */
    enum http_body_fault fault;
    bool is_surplus; /* connections are running out: answer it at once, and briefly */
};

struct http_head {
    unsigned status;
    const char *content_type; /* or NULL */
};

struct http_server;
struct http_exchange;

typedef void http_handler(void *context, struct http_exchange *exchange);

/* Listens on a duplicate of `socket`. A client has `timeout_s` for a request's head, for each 32
 * KiB of its body, and to take more of a reply. */
MUST_CHECK struct http_server *http_create(int socket, int32_t timeout_s, http_handler *handler,
                                           void *context, struct error *error);

/* Exchanges that are still the handler's count as hung up. Takes NULL. */
void http_destroy(struct http_server *server);

/* Closes the duplicate. Open connections go on. */
void http_stop_listening(struct http_server *server);

/* The requests that have arrived whole, and whose replies have not all been sent. */
int32_t http_busy_count(const struct http_server *server);

int http_fd(const struct http_server *server);

/* As poll takes it. */
int http_timeout_ms(const struct http_server *server);

/* Accepts, reads and writes what it can without blocking, for a few milliseconds at most. */
void http_run(struct http_server *server);

struct http_request *http_request(struct http_exchange *exchange);
const char *http_header(const struct http_exchange *exchange, const char *name);

/* A handler that keeps the exchange past its return must call this. */
void http_on_hangup(struct http_exchange *exchange, void (*on_hangup)(void *context),
                    void *context);

/* For the reply that follows. Both strings must last until then; an empty or NULL value adds none.
 */
void http_add_header(struct http_exchange *exchange, const char *name, const char *value);

/* Takes the bytes of `body`, and leaves it empty. One that has failed closes the connection. */
void http_reply(struct http_exchange *exchange, const struct http_head *head, struct buffer *body);

/* Takes `descriptor`, of a regular file, and sends all of it without reading it into memory. */
void http_reply_file(struct http_exchange *exchange, const struct http_head *head, int descriptor);

void http_stream_begin(struct http_exchange *exchange, const struct http_head *head);

/* Where to append, until the next http_run sends it. */
struct buffer *http_stream_buffer(struct http_exchange *exchange);

/* The bytes that had their chance in an earlier http_run, and still wait behind others. */
size_t http_stream_backlog(const struct http_exchange *exchange);

void http_stream_end(struct http_exchange *exchange);
