/* Keeps slow clients from using up the connections. libmicrohttpd times out only silence, so a
 * client that sends a byte now and then could stay for ever, and enough of them would shut out a
 * health check. Here each connection is either busy, from a whole request to the end of its reply,
 * or in a queue of those that owe a request, where the oldest is cut when its time is up. */
#pragma once

#include <stdbool.h>
#include <stdint.h>
#include <sys/queue.h>

struct connection;

struct connections {
    int32_t limit;
    int64_t timeout_ns;
    int epoll;          /* readable when connections_notice_ends has work */
    int32_t open_count; /* but for those that are cut */
    int32_t busy_count;
    TAILQ_HEAD(, connection) owing;
};

/* The caller closes `epoll`, which is negative on failure. */
void connections_init(struct connections *connections, int32_t limit, int64_t timeout_ns);

/* NULL where memory is short; the socket is then cut. The other calls take that NULL. */
struct connection *connections_add(struct connections *connections, int socket);
void connections_remove(struct connections *connections, struct connection *connection);

/* Starts the connection's time anew: it has made progress with a request, or has had its reply. */
void connections_renew(struct connections *connections, struct connection *connection);

void connections_set_busy(struct connections *connections, struct connection *connection);

/* Whether so many are busy that the rest must be kept for what is answered at once. */
bool connections_are_scarce(const struct connections *connections);

/* libmicrohttpd waits for edges, and takes a short read to mean that nothing more has come. So it
 * misses an end of input that arrives together with the last bytes. This gives it another edge. */
void connections_notice_ends(struct connections *connections);

/* When connections_sweep next has work, or NO_DEADLINE. */
int64_t connections_deadline_ns(const struct connections *connections);

/* Cuts those whose time is up, which libmicrohttpd takes for a hang-up. */
void connections_sweep(struct connections *connections);
