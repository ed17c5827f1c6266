"""Other projects' servers, on loopback for the length of a test."""

import contextlib
import socket
import subprocess

from support.processes import wait_until


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


@contextlib.contextmanager
def daemon(command: list, port: int, host: str = "127.0.0.1", **options):
    """Enters once the port takes connections."""
    process = subprocess.Popen([str(word) for word in command], **options)

    def listens():
        assert process.poll() is None, f"{command[0]} ended with status {process.returncode}"
        with socket.socket() as probe:
            return probe.connect_ex((host, port)) == 0

    try:
        wait_until(listens, f"{command[0]} to listen")
        yield process
    finally:
        process.kill()
        process.wait()
