#include "server/http/listener.h"

#include "engine/base/file.h"

#include <errno.h>
#include <netdb.h>
#include <stdio.h>
#include <string.h>

enum {
    BACKLOG = 4096
};

/* Returns -1 with errno set on failure. */
static int open_socket(const struct addrinfo *address) {
    int descriptor = socket(address->ai_family, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
    int on = 1;
    if (descriptor >= 0 && (setsockopt(descriptor, SOL_SOCKET, SO_REUSEADDR, &on, sizeof on) != 0 ||
                            bind(descriptor, address->ai_addr, address->ai_addrlen) != 0 ||
                            listen(descriptor, BACKLOG) != 0)) {
        int cause = errno;
        file_close(&descriptor);
        errno = cause;
    }
    return descriptor;
}

static bool describe(struct http_listener *listener, const char *host, struct error *error) {
    struct sockaddr_storage bound;
    socklen_t length = sizeof bound;
    char port[NI_MAXSERV];
    if (getsockname(listener->socket, (struct sockaddr *)&bound, &length) != 0 ||
        getnameinfo((struct sockaddr *)&bound, length, NULL, 0, port, sizeof port,
                    NI_NUMERICSERV) != 0) {
        return FAIL_ERRNO(error, "cannot tell which port was bound");
    }
    snprintf(listener->url, sizeof listener->url,
             strchr(host, ':') ? "http://[%s]:%s" : "http://%s:%s", host, port);
    return true;
}

bool http_listen(const char *host, int32_t port, struct http_listener *listener,
                 struct error *error) {
    listener->socket = -1;
    char service[16];
    snprintf(service, sizeof service, "%d", port);
    struct addrinfo hints = {.ai_socktype = SOCK_STREAM, .ai_flags = AI_NUMERICSERV};
    struct addrinfo *addresses;
    int status = getaddrinfo(host, service, &hints, &addresses);
    if (status != 0) {
        return FAIL(error, "cannot listen on %s: %s; give --host an address of this machine", host,
                    gai_strerror(status));
    }
    int cause = 0;
    for (const struct addrinfo *address = addresses;
         address && listener->socket < 0 && cause != EADDRINUSE; address = address->ai_next) {
        listener->socket = open_socket(address);
        cause = errno;
    }
    freeaddrinfo(addresses);
    if (listener->socket < 0) {
        return FAIL(error, "cannot listen on %s port %d: %s; choose another with %s", host, port,
                    strerror(cause), cause == EADDRINUSE || cause == EACCES ? "--port" : "--host");
    }
    return describe(listener, host, error);
}
