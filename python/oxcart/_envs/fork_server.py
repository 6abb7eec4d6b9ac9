"""A process that forks workers, and reports how each has ended.

It runs no user's code, and so starts no thread that a fork would break. Each worker has a line to
its pool. A byte on it interrupts the worker and hanging up kills it, which only its parent can do
without the risk of a reused id.
"""

import gc
import os
import pickle
import selectors
import signal
import socket
import traceback
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NoReturn, TypeAlias

from oxcart import _core
from oxcart._envs.closing import INTERRUPT

# A worker's main function. It takes the channel's descriptor, and the setup that the pool has sent.
WorkerMain: TypeAlias = Callable[[int, Any], NoReturn]

# Seconds. A fork of the parent holds its sockets open, so their closing is not enough to go by.
_LOOK_FOR_PARENT_EVERY = 0.25


class _Server:
    def __init__(self, requests: socket.socket, worker_main: WorkerMain) -> None:
        self._requests, self._worker_main = requests, worker_main
        self._lines: dict[int, socket.socket] = {}  # By process id.
        self._signals, self._signalled = socket.socketpair()
        self._signalled.setblocking(False)
        signal.set_wakeup_fd(self._signalled.fileno(), warn_on_full_buffer=False)
        signal.signal(signal.SIGCHLD, lambda *_: None)
        self._selector = selectors.PollSelector()
        for source in (requests, self._signals):
            self._selector.register(source, selectors.EVENT_READ)

    def serve(self, parent: int) -> None:
        while os.getppid() == parent:
            for key, _ in self._selector.select(_LOOK_FOR_PARENT_EVERY):
                if key.fileobj is self._signals:
                    self._signals.recv(4096)
                elif key.fileobj is not self._requests:
                    self._heed(key.data)
                elif fds := socket.recv_fds(self._requests, 1, 3)[1]:
                    self._start(*fds)
                else:
                    return
            self._report_ends()

    def kill_all(self) -> None:
        for pid in self._lines:
            _kill_group(pid)

    def _heed(self, pid: int) -> None:
        with suppress(ConnectionResetError):
            if self._lines[pid].recv(1):
                os.kill(pid, INTERRUPT)
                return
        self._selector.unregister(self._lines[pid])
        _kill_group(pid)

    def _start(self, line_fd: int, channel_fd: int, setup_fd: int) -> None:
        line, server = socket.socket(fileno=line_fd), os.getpid()
        line.set_inheritable(False)
        try:
            pid = os.fork()
        except OSError as error:
            _report(line, f"refused {error}")
        else:
            if pid == 0:
                line.close()
                self._become_worker(server, channel_fd, setup_fd)
            with suppress(ProcessLookupError):
                os.setpgid(pid, pid)  # Both do this, so that it precedes whatever either does next.
            self._lines[pid] = line
            self._selector.register(line, selectors.EVENT_READ, pid)
        os.close(channel_fd)
        os.close(setup_fd)

    def _become_worker(self, server: int, channel_fd: int, setup_fd: int) -> NoReturn:
        try:
            _core.die_with_parent(server)
            os.setpgid(0, 0)
            signal.set_wakeup_fd(-1)
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            for each in (self._requests, self._signals, self._signalled, *self._lines.values()):
                each.close()
            with open(setup_fd, "rb") as file:
                setup = pickle.load(file)
            self._worker_main(channel_fd, setup)
        except BaseException:
            traceback.print_exc()
        finally:
            os._exit(1)

    def _report_ends(self) -> None:
        while self._lines and (ended := os.waitpid(-1, os.WNOHANG))[0]:
            pid, status = ended
            _kill_group(pid)  # What it started, such as a simulator.
            line = self._lines.pop(pid)
            with suppress(KeyError):
                self._selector.unregister(line)
            _report(line, f"ended {os.waitstatus_to_exitcode(status)}")


def _kill_group(pid: int) -> None:
    with suppress(ProcessLookupError):
        os.killpg(pid, signal.SIGKILL)


def _report(line: socket.socket, report: str) -> None:
    with line, suppress(OSError):
        line.send(report.encode())


def serve(parent: int, requests_fd: int, worker_main: WorkerMain) -> NoReturn:
    gc.freeze()  # Spares each worker from collecting, and so copying, torch's modules.
    server = _Server(socket.socket(fileno=requests_fd), worker_main)
    try:
        server.serve(parent)
    finally:
        server.kill_all()
    os._exit(0)  # It holds its parent's standard output open, and torch is slow to unload.
