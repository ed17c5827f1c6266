/* The front's handle on one rank's process. */
#pragma once

#include "engine/rank/link.h"

#include <sys/types.h>

struct rank_process {
    int32_t rank;
    pid_t pid;     /* 0 before the launch and once it is reaped */
    int socket_fd; /* listening until the rank connects, then its connection; never blocks */
    bool connected;
};

/* Runs this program again as a rank, in a process group of its own. */
MUST_CHECK bool process_launch(struct rank_process *process, int32_t rank, struct error *error);

/* Takes the rank's connection, if it has come, and hands it the link. Replaces `socket_fd`. */
MUST_CHECK bool process_accept(struct rank_process *process, const struct link *link,
                               struct error *error);

/* The body's size; -1 where no message waits; -2 where the socket has closed. */
enum {
    NO_MESSAGE = -1,
    SOCKET_CLOSED = -2
};
ssize_t process_receive(const struct rank_process *process, struct message *message);

/* Waits until `deadline_ns` for the process to end. If it did, says how in `ending`. */
bool process_wait(struct rank_process *process, int64_t deadline_ns, struct error *ending);

/* Ends the process at once, and closes the socket. */
void process_kill(struct rank_process *process);
