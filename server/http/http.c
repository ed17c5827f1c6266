#include "server/http/http.h"

#include "engine/base/clock.h"
#include "engine/base/file.h"
#include "engine/base/random.h"

#include <fcntl.h>
#include <inttypes.h>
#include <microhttpd.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/queue.h>
#include <sys/resource.h>
#include <sys/stat.h>

enum {
    MAX_CONNECTIONS = 16384,
    SPARE_DESCRIPTORS = 256,
    SILENCE_TIMEOUT_S = 120,
    MAX_ARRIVING_BYTES = 512 << 20, /* of all bodies together */
    MAX_DRAINED_BYTES = 256 << 20,  /* of one that is too large */
    MAX_STREAM_BYTES = 1 << 30,
    STREAM_BLOCK_BYTES = 1024, /* used only for HTTP/1.0, which has no chunks */
    MIN_ROUNDS = 3,            /* to fetch a chunk, to send it, and to end the reply */
    RUN_BUDGET_NS = 2 * NS_PER_MS,
};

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
    int epoll; /* the daemon's own, and the socket of each held exchange, for its hang-up */
    http_handler *handler;
    void *context;
    LIST_HEAD(, http_exchange) exchanges;
    size_t arriving_bytes;
    bool has_resumed;
    uint64_t run_count;
    uint64_t id_key;
    uint64_t id_count;
};

/* --- Suspension and hang-ups */

static void suspend(struct http_exchange *exchange) {
    exchange->suspended = true;
    MHD_suspend_connection(exchange->connection);
}

/* Only marks the connection: the next MHD_run takes up all that are marked in one walk. */
static void resume(struct http_exchange *exchange) {
    if (exchange->suspended) {
        exchange->suspended = false;
        exchange->server->has_resumed = true;
        MHD_resume_connection(exchange->connection);
    }
}

static int watch(struct http_exchange *exchange, int operation) {
    const union MHD_ConnectionInfo *info =
        MHD_get_connection_info(exchange->connection, MHD_CONNECTION_INFO_CONNECTION_FD);
    struct epoll_event event = {.events = EPOLLRDHUP, .data.ptr = exchange};
    return epoll_ctl(exchange->server->epoll, operation, info->connect_fd, &event);
}

void http_on_hangup(struct http_exchange *exchange, void (*on_hangup)(void *context),
                    void *context) {
    if (!exchange->on_hangup && watch(exchange, EPOLL_CTL_ADD) != 0) {
        exchange->broken = true;
    }
    exchange->on_hangup = on_hangup;
    exchange->hangup_context = context;
}

static void release(struct http_exchange *exchange) {
    if (exchange->on_hangup) {
        watch(exchange, EPOLL_CTL_DEL);
    }
    exchange->on_hangup = NULL;
    exchange->held = false;
    resume(exchange);
}

static void hang_up(struct http_exchange *exchange) {
    void (*on_hangup)(void *context) = exchange->on_hangup;
    exchange->broken = true;
    release(exchange);
    if (on_hangup) {
        on_hangup(exchange->hangup_context);
    }
}

static void notice_hangups(struct http_server *server) {
    struct epoll_event events[256];
    int count = epoll_wait(server->epoll, events, COUNT_OF(events), 0);
    for (int i = 0; i < count; i++) {
        if (events[i].data.ptr) {
            hang_up(events[i].data.ptr);
        }
    }
}

/* --- Requests */

struct http_request *http_request(struct http_exchange *exchange) {
    return &exchange->request;
}

const char *http_header(const struct http_exchange *exchange, const char *name) {
    return MHD_lookup_connection_value(exchange->connection, MHD_HEADER_KIND, name);
}

static void choose_id(struct http_exchange *exchange) {
    static const char plain[] = "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ"
                                "0123456789._:-";
    char *id = exchange->request.id;
    const char *given = http_header(exchange, "X-Request-Id");
    size_t length = given ? strspn(given, plain) : 0;
    if (length > 0 && length <= HTTP_MAX_ID_BYTES && !given[length]) {
        memcpy(id, given, length + 1);
    } else {
        struct http_server *server = exchange->server;
        snprintf(id, HTTP_MAX_ID_BYTES, "%016" PRIx64,
                 random_bits(server->id_key, server->id_count++));
    }
}

static struct http_exchange *open_exchange(struct http_server *server,
                                           struct MHD_Connection *connection, const char *method,
                                           const char *path) {
    struct http_exchange *exchange = malloc(sizeof *exchange);
    if (exchange) {
        *exchange = (struct http_exchange){
            .request = {.method = method, .path = path, .body = buffer_make(HTTP_MAX_BODY_BYTES)},
            .server = server,
            .connection = connection,
            .stream = {buffer_make(MAX_STREAM_BYTES), buffer_make(MAX_STREAM_BYTES)},
        };
        LIST_INSERT_HEAD(&server->exchanges, exchange, link);
        choose_id(exchange);
    }
    return exchange;
}

static void drop_body(struct http_exchange *exchange) {
    exchange->server->arriving_bytes -= exchange->request.body.length;
    buffer_free(&exchange->request.body);
}

/* A client that is already sending hears a refusal only if its body is read to the end, so one that
 * is merely too large is drained. Returns whether to refuse before reading any of it. */
static bool check_declared_length(struct http_exchange *exchange) {
    const char *declared = http_header(exchange, MHD_HTTP_HEADER_CONTENT_LENGTH);
    uint64_t bytes = declared ? strtoull(declared, NULL, 10) : 0;
    if (bytes <= HTTP_MAX_BODY_BYTES) {
        return false;
    }
    exchange->request.fault = HTTP_BODY_TOO_LARGE;
    return bytes > MAX_DRAINED_BYTES || http_header(exchange, MHD_HTTP_HEADER_EXPECT);
}

static bool receive(struct http_exchange *exchange, const char *bytes, size_t length) {
    struct http_request *request = &exchange->request;
    exchange->received_bytes += length;
    if (exchange->received_bytes > HTTP_MAX_BODY_BYTES) {
        request->fault = HTTP_BODY_TOO_LARGE;
    } else if (request->fault == HTTP_BODY_WHOLE) {
        request->body.failed = exchange->server->arriving_bytes + length > MAX_ARRIVING_BYTES;
        buffer_append(&request->body, bytes, length);
        request->fault = request->body.failed ? HTTP_BODY_NO_ROOM : HTTP_BODY_WHOLE;
    }
    if (request->fault == HTTP_BODY_WHOLE) {
        exchange->server->arriving_bytes += length;
    } else {
        drop_body(exchange);
    }
    return exchange->received_bytes <= MAX_DRAINED_BYTES;
}

static void dispatch(struct http_exchange *exchange) {
    struct http_server *server = exchange->server;
    server->arriving_bytes -= exchange->request.body.length;
    exchange->dispatched = exchange->held = true;
    server->handler(server->context, exchange);
    buffer_free(&exchange->request.body);
}

/* Called with the headers, with each piece of the body, at its end, and after each resumption. */
static enum MHD_Result on_access(void *context, struct MHD_Connection *connection, const char *path,
                                 const char *method, const char *version, const char *upload,
                                 size_t *upload_bytes, void **state) {
    (void)version;
    struct http_exchange *exchange = *state;
    if (!exchange) {
        *state = exchange = open_exchange(context, connection, method, path);
        if (!exchange || !check_declared_length(exchange)) {
            return exchange ? MHD_YES : MHD_NO;
        }
    } else if (*upload_bytes > 0) {
        size_t length = *upload_bytes;
        *upload_bytes = 0;
        return receive(exchange, upload, length) ? MHD_YES : MHD_NO;
    }
    if (!exchange->dispatched) {
        dispatch(exchange);
    }
    if (exchange->broken) {
        return MHD_NO;
    }
    if (!exchange->response) {
        suspend(exchange);
        return MHD_YES;
    }
    enum MHD_Result result = MHD_queue_response(connection, exchange->status, exchange->response);
    MHD_destroy_response(exchange->response);
    exchange->response = NULL;
    return result;
}

static void on_completed(void *context, struct MHD_Connection *connection, void **state,
                         enum MHD_RequestTerminationCode reason) {
    (void)context, (void)connection, (void)reason;
    struct http_exchange *exchange = *state;
    if (!exchange) {
        return;
    }
    hang_up(exchange);
    if (exchange->response) {
        MHD_destroy_response(exchange->response);
    }
    drop_body(exchange);
    buffer_free(&exchange->stream.filling);
    buffer_free(&exchange->stream.sending);
    LIST_REMOVE(exchange, link);
    free(exchange);
    *state = NULL;
}

/* --- Replies */

void http_add_header(struct http_exchange *exchange, const char *name, const char *value) {
    if (exchange->header_count == COUNT_OF(exchange->headers)) {
        exchange->broken = true;
    } else if (value && *value) {
        exchange->headers[exchange->header_count][0] = name;
        exchange->headers[exchange->header_count++][1] = value;
    }
}

static void respond(struct http_exchange *exchange, const struct http_head *head,
                    struct MHD_Response *response) {
    http_add_header(exchange, "X-Request-Id", exchange->request.id);
    http_add_header(exchange, MHD_HTTP_HEADER_CONTENT_TYPE, head->content_type);
    for (int i = 0; response && i < exchange->header_count; i++) {
        exchange->broken |=
            !MHD_add_response_header(response, exchange->headers[i][0], exchange->headers[i][1]);
    }
    exchange->broken |= !response;
    exchange->response = response;
    exchange->status = head->status;
    resume(exchange);
}

void http_reply(struct http_exchange *exchange, const struct http_head *head, struct buffer *body) {
    struct MHD_Response *response =
        body->failed
            ? NULL
            : MHD_create_response_from_buffer(body->length, body->data, MHD_RESPMEM_MUST_FREE);
    if (response) {
        body->data = NULL;
    }
    buffer_free(body);
    respond(exchange, head, response);
    release(exchange);
}

void http_reply_file(struct http_exchange *exchange, const struct http_head *head, int descriptor) {
    struct stat status;
    struct MHD_Response *response = fstat(descriptor, &status) == 0
                                        ? MHD_create_response_from_fd64(status.st_size, descriptor)
                                        : NULL;
    if (!response) {
        file_close(&descriptor);
    }
    respond(exchange, head, response);
    release(exchange);
}

static ssize_t read_stream(void *context, uint64_t position, char *out, size_t room) {
    (void)position;
    struct http_exchange *exchange = context;
    struct stream *stream = &exchange->stream;
    if (exchange->broken || stream->filling.failed) {
        return MHD_CONTENT_READER_END_WITH_ERROR;
    }
    if (stream->sent == stream->sending.length) {
        struct buffer drained = stream->sending;
        buffer_clear(&drained);
        *stream = (struct stream){.filling = drained, .sending = stream->filling};
    }
    size_t length = min_i64(room, stream->sending.length - stream->sent);
    if (length == 0 && !exchange->held) {
        return MHD_CONTENT_READER_END_OF_STREAM;
    }
    if (length == 0) {
        suspend(exchange);
        return 0;
    }
    memcpy(out, stream->sending.data + stream->sent, length);
    stream->sent += length;
    return (ssize_t)length;
}

void http_stream_begin(struct http_exchange *exchange, const struct http_head *head) {
    respond(exchange, head,
            MHD_create_response_from_callback(MHD_SIZE_UNKNOWN, STREAM_BLOCK_BYTES, read_stream,
                                              exchange, NULL));
}

size_t http_stream_backlog(const struct http_exchange *exchange) {
    const struct stream *stream = &exchange->stream;
    return stream->filled_in_run == exchange->server->run_count ? stream->backlog
                                                                : stream->filling.length;
}

struct buffer *http_stream_buffer(struct http_exchange *exchange) {
    exchange->stream.backlog = http_stream_backlog(exchange);
    exchange->stream.filled_in_run = exchange->server->run_count;
    resume(exchange);
    return &exchange->stream.filling;
}

void http_stream_end(struct http_exchange *exchange) {
    release(exchange);
}

/* --- The server */

static unsigned make_room_for_connections(void) {
    struct rlimit limit = {0};
    getrlimit(RLIMIT_NOFILE, &limit);
    rlim_t wanted = MAX_CONNECTIONS + SPARE_DESCRIPTORS;
    struct rlimit raised = {wanted < limit.rlim_max ? wanted : limit.rlim_max, limit.rlim_max};
    if (limit.rlim_cur < raised.rlim_cur) {
        setrlimit(RLIMIT_NOFILE, &raised);
    }
    return raised.rlim_cur - min_i64(SPARE_DESCRIPTORS, raised.rlim_cur / 2);
}

static bool start(struct http_server *server, int socket, struct error *error) {
    unsigned max_connections = make_room_for_connections();
    server->epoll = epoll_create1(EPOLL_CLOEXEC);
    int duplicate = server->epoll < 0 ? -1 : fcntl(socket, F_DUPFD_CLOEXEC, 0);
    if (duplicate >= 0) {
        server->daemon = MHD_start_daemon(
            MHD_USE_EPOLL | MHD_ALLOW_SUSPEND_RESUME, 0, NULL, NULL, on_access, server,
            MHD_OPTION_LISTEN_SOCKET, duplicate, MHD_OPTION_CONNECTION_LIMIT, max_connections,
            MHD_OPTION_CONNECTION_TIMEOUT, (unsigned)SILENCE_TIMEOUT_S, MHD_OPTION_NOTIFY_COMPLETED,
            on_completed, NULL, MHD_OPTION_END);
    }
    struct epoll_event event = {.events = EPOLLIN};
    if (!server->daemon ||
        epoll_ctl(server->epoll, EPOLL_CTL_ADD,
                  MHD_get_daemon_info(server->daemon, MHD_DAEMON_INFO_EPOLL_FD)->epoll_fd,
                  &event) != 0) {
        return FAIL_ERRNO(error, "cannot start the HTTP server");
    }
    return true;
}

struct http_server *http_create(int socket, http_handler *handler, void *context,
                                struct error *error) {
    struct http_server *server = malloc(sizeof *server);
    if (!server) {
        error_set(error, "out of memory");
        return NULL;
    }
    *server =
        (struct http_server){.handler = handler, .context = context, .id_key = clock_wall_ns()};
    if (!start(server, socket, error)) {
        http_destroy(server);
        return NULL;
    }
    return server;
}

void http_destroy(struct http_server *server) {
    if (!server) {
        return;
    }
    /* libmicrohttpd panics if it is stopped with a connection suspended. */
    for (struct http_exchange *exchange = LIST_FIRST(&server->exchanges); exchange;
         exchange = LIST_NEXT(exchange, link)) {
        hang_up(exchange);
    }
    if (server->daemon) {
        MHD_stop_daemon(server->daemon);
    }
    file_close(&server->epoll);
    free(server);
}

int http_fd(const struct http_server *server) {
    return server->epoll;
}

int http_timeout_ms(const struct http_server *server) {
    MHD_UNSIGNED_LONG_LONG timeout_ms;
    if (server->has_resumed) {
        return 0;
    }
    return MHD_get_timeout(server->daemon, &timeout_ms) == MHD_YES ? (int)timeout_ms : -1;
}

/* A round moves each connection by one read or write. */
void http_run(struct http_server *server) {
    int64_t deadline_ns = clock_now_ns() + RUN_BUDGET_NS;
    server->run_count++;
    notice_hangups(server);
    int rounds = 0;
    do {
        server->has_resumed = false;
        MHD_run(server->daemon);
    } while (http_timeout_ms(server) == 0 &&
             (++rounds < MIN_ROUNDS || clock_now_ns() < deadline_ns));
}
