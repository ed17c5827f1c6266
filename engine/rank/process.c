#include "engine/rank/process.h"

#include "engine/base/file.h"

#include <errno.h>
#include <signal.h>
#include <spawn.h>
#include <stdio.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <sys/wait.h>
#include <unistd.h>

static int spawn(pid_t *pid, char *const arguments[]) {
    posix_spawnattr_t attributes;
    sigset_t none;
    sigemptyset(&none);
    posix_spawnattr_init(&attributes);
    posix_spawnattr_setsigmask(&attributes, &none);
    posix_spawnattr_setflags(&attributes, POSIX_SPAWN_SETPGROUP | POSIX_SPAWN_SETSIGMASK);
    int status = posix_spawn(pid, "/proc/self/exe", NULL, &attributes, arguments, environ);
    posix_spawnattr_destroy(&attributes);
    return status;
}

bool process_launch(struct rank_process *process, int32_t rank, struct error *error) {
    int socket_fd = socket(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC | SOCK_NONBLOCK, 0);
    *process = (struct rank_process){.rank = rank, .socket_fd = socket_fd};
    /* Binding to no name makes the kernel pick an unused abstract one. */
    struct sockaddr_un address = {.sun_family = AF_UNIX};
    socklen_t length = sizeof address;
    if (socket_fd < 0 || bind(socket_fd, (struct sockaddr *)&address, sizeof(sa_family_t)) != 0 ||
        listen(socket_fd, 1) != 0 ||
        getsockname(socket_fd, (struct sockaddr *)&address, &length) != 0) {
        return FAIL_ERRNO(error, "cannot make a socket for rank %d", rank);
    }
    char number[16];
    snprintf(number, sizeof number, "%d", rank);
    char *arguments[] = {"rankscope", "rank", address.sun_path + 1, number, NULL};
    pid_t pid;
    errno = spawn(&pid, arguments);
    if (errno != 0) {
        return FAIL_ERRNO(error, "cannot launch rank %d", rank);
    }
    process->pid = pid;
    return true;
}

bool process_accept(struct rank_process *process, const struct link *link, struct error *error) {
    int connection = accept4(process->socket_fd, NULL, NULL, SOCK_CLOEXEC | SOCK_NONBLOCK);
    if (connection < 0) {
        return errno == EAGAIN || FAIL_ERRNO(error, "cannot accept rank %d", process->rank);
    }
    /* Anyone can connect to an abstract name, and the memory holds users' tokens. */
    struct ucred peer;
    socklen_t length = sizeof peer;
    if (getsockopt(connection, SOL_SOCKET, SO_PEERCRED, &peer, &length) != 0 ||
        peer.uid != geteuid()) {
        close(connection);
        return true;
    }
    close(process->socket_fd);
    process->socket_fd = connection;
    process->connected = true;
    return link_offer(link, connection, error) || FAIL_CONTEXT(error, "rank %d", process->rank);
}

ssize_t process_receive(const struct rank_process *process, struct message *message) {
    ssize_t bytes = recv(process->socket_fd, message, sizeof *message, 0);
    if (bytes <= 0) {
        return bytes < 0 && errno == EAGAIN ? NO_MESSAGE : SOCKET_CLOSED;
    }
    return bytes - offsetof(struct message, reply);
}

bool process_wait(struct rank_process *process, int64_t deadline_ns, struct error *ending) {
    int status = 0;
    while (process->pid > 0 && waitpid(process->pid, &status, WNOHANG) == 0) {
        if (clock_now_ns() >= deadline_ns) {
            return false;
        }
        usleep(1000);
    }
    if (WIFSIGNALED(status)) {
        error_set(ending, "rank %d (pid %d) was ended by signal %d (%s)%s", process->rank,
                  process->pid, WTERMSIG(status), strsignal(WTERMSIG(status)),
                  WTERMSIG(status) == SIGKILL ? "; the kernel does that when memory runs out" : "");
    } else {
        error_set(ending, "rank %d (pid %d) exited with status %d", process->rank, process->pid,
                  WEXITSTATUS(status));
    }
    process->pid = 0;
    return true;
}

void process_kill(struct rank_process *process) {
    if (process->pid > 0) {
        kill(process->pid, SIGKILL);
        waitpid(process->pid, NULL, 0);
        process->pid = 0;
    }
    file_close(&process->socket_fd);
}
