"""A worker's process, as its pool sees it. `fork_server` is the other end."""

import os
import pickle
import socket
import sys
import threading
from contextlib import suppress

from oxcart._processes import describe_exit, start_python


class _ForkServer:
    """One for all pools, so that torch is imported once and a worker starts in milliseconds."""

    def __init__(self) -> None:
        self.requests, theirs = socket.socketpair()
        with theirs:
            # In a group of its own, it outlives a signal to this one's, and so can clean up.
            self.popen = start_python("oxcart._envs.fork_server", theirs.fileno(), own_group=True)


_server: _ForkServer | None = None
_lock = threading.Lock()


def _forget_server() -> None:
    global _server, _lock
    _server, _lock = None, threading.Lock()


os.register_at_fork(after_in_child=_forget_server)


def _request(fds: list[int]) -> None:
    global _server
    with _lock:
        if _server is None or _server.popen.poll() is not None:
            _server = _ForkServer()
        socket.send_fds(_server.requests, [b"w"], fds)


class Process:
    """Runs a worker on the board of `board_fd`, with this process's present surroundings."""

    def __init__(self, board_fd: int, setup: bytes) -> None:
        self._end: str | None = None
        surroundings = dict(os.environ), os.getcwd(), sys.path, os.sched_getaffinity(0)
        self._line, theirs = socket.socketpair()
        # A file, since a socket would make this wait for the reader.
        with theirs, open(os.memfd_create("oxcart-setup"), "wb") as file:
            pickle.dump((surroundings, setup), file)
            file.seek(0)
            _request([theirs.fileno(), board_fd, file.fileno()])

    def poll(self) -> str | None:
        """Says how the process ended, if it has."""
        with suppress(BlockingIOError):
            return self._await_end(0.0)
        return None

    def kill(self) -> None:
        """Ends the process and its own children, and returns once it is gone."""
        if self._end is None:
            self._line.shutdown(socket.SHUT_WR)
            self._await_end(None)

    def _await_end(self, timeout: float | None) -> str:
        if self._end is None:
            self._line.settimeout(timeout)
            report = self._line.recv(1024)
            self._end = _describe(report.decode())
            self._line.close()
        return self._end


def _describe(report: str) -> str:
    match report.split(maxsplit=1):
        case ["ended", status]:
            return describe_exit(int(status))
        case ["refused", reason]:
            return f"could not be started: {reason}"
    return "died with the process that starts workers"
