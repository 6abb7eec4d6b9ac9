"""A child of a fork server, as the program sees it."""

import select
import signal
import socket
import threading
import time
from contextlib import suppress

from oxcart._locks import call_holding
from oxcart._processes.interpreter import memory_file


class Process:
    """Any thread may use it. Its end is given in words, such as "exited with status 1"."""

    def __init__(
        self, requests: socket.socket, channel_fd: int, setup: object, server: object = None
    ) -> None:
        """Asks for the child through `requests`, and keeps `server` alive until it has ended."""
        self._control, theirs = socket.socketpair()
        with theirs, memory_file(setup) as file:
            socket.send_fds(requests, [b"f"], [theirs.fileno(), channel_fd, file.fileno()])
        self._server = server
        self._end: str | None = None
        self._waiting = threading.Lock()  # Only its holder reads or closes the socket.
        self._sending = threading.Lock()  # It keeps the socket from closing during a send.
        # Both are known once it has ended, if it ever started. Its owner may learn the id sooner.
        self.pid: int | None = None
        self.returncode: int | None = None

    def wait(self, timeout: float | None = None) -> str | None:
        """Says how the process ended, or returns None if it is running after `timeout` seconds."""
        start = time.monotonic()

        def read_report() -> None:
            if self._end is None:
                self._read_report(timeout and max(0, start + timeout - time.monotonic()))

        if self._end is None:
            call_holding(self._waiting, timeout, read_report)
        return self._end

    def poll(self) -> str | None:
        return self.wait(0)

    def sentinel(self) -> socket.socket:
        """A socket to wait on and then close, which is readable once the process has ended."""
        with self._sending:
            if self._end is None:
                return self._control.dup()
        ended, other_end = socket.socketpair()
        other_end.close()
        return ended

    def interrupt(self) -> None:
        with self._sending, suppress(OSError):  # It may have ended.
            self._control.send(b"i", socket.MSG_NOSIGNAL)

    def kill(self) -> None:
        """Returns once the process is gone."""
        with self._sending, suppress(OSError):
            self._control.shutdown(socket.SHUT_WR)
        self.wait()

    def _read_report(self, timeout: float | None) -> None:
        poller = select.poll()
        poller.register(self._control, select.POLLIN)
        if not poller.poll(timeout and 1000 * timeout):
            return
        report = b""
        with suppress(ConnectionResetError):  # The server has left an interruption unread.
            report = self._control.recv(1024, socket.MSG_PEEK)  # It stays, in case of Ctrl-C.
        self._end = self._take_report(report.decode())
        with self._sending:
            self._control.close()
        self._server = None

    def _take_report(self, report: str) -> str:
        match report.split(maxsplit=2):
            case ["ended", pid, status]:
                self.pid, self.returncode = int(pid), int(status)
                if self.returncode < 0:
                    return f"was killed by signal {-self.returncode}"
                return f"exited with status {status}"
            case ["refused", *reason]:
                return f"could not be started: {' '.join(reason)}"
        self.returncode = -signal.SIGKILL
        return "died with the process that started it"
