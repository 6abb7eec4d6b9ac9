"""A process that forks actors or env workers, and reports how each has ended.

It runs no user's code, and so starts no thread that a fork would break. Each child has a control
socket, whose other end is a `Process`. A byte on it interrupts the child, and shutting it kills the
child. Only the server, as the parent, can signal a child without the risk of a reused id.

A server that leads a process group gives each child a group of its own, and kills that group when
the child ends. Any other server leaves its children in the program's group.
"""

import gc
import os
import pickle
import selectors
import signal
import socket
from contextlib import suppress
from typing import Any

from oxcart import _core
from oxcart._processes.finalization import flush_output

INTERRUPT = signal.SIGRTMIN + 3  # Neither job schedulers nor envs have a use for this one.

# These are sent to a whole job. The children may handle them, and would die with the server.
_JOB_SIGNALS = signal.SIGHUP, signal.SIGQUIT, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2

# Seconds. A fork of the program holds its sockets open, so they need not close when it dies.
_LOOK_FOR_PARENT_EVERY = 0.25


class _Server:
    def __init__(self, requests: socket.socket) -> None:
        self._requests = requests
        self._pid = os.getpid()
        self._makes_groups = os.getpgrp() == self._pid
        self._controls: dict[int, socket.socket] = {}  # By process id.
        self._ignored = [each for each in _JOB_SIGNALS if signal.getsignal(each) is signal.SIG_DFL]
        for each in self._ignored:
            signal.signal(each, signal.SIG_IGN)
        self._signals, self._signalled = socket.socketpair()
        self._signalled.setblocking(False)
        signal.set_wakeup_fd(self._signalled.fileno(), warn_on_full_buffer=False)
        signal.signal(signal.SIGCHLD, lambda *_: None)
        self._selector = selectors.PollSelector()
        for source in (requests, self._signals):
            self._selector.register(source, selectors.EVENT_READ)

    def serve(self, parent: int) -> list[int]:
        """Returns the request's descriptors in a child, and none once the program has gone."""
        while os.getppid() == parent:
            for key, _ in self._selector.select(_LOOK_FOR_PARENT_EVERY):
                if key.fileobj is self._signals:
                    self._signals.recv(4096)
                elif key.fileobj is not self._requests:
                    self._read_control(key.data)
                else:
                    fds = socket.recv_fds(self._requests, 1, 3)[1]
                    if not fds or self._fork(*fds):
                        return fds[1:]
            self._report_ends()
        return []

    def kill_all(self) -> None:
        for pid in self._controls:
            self._kill(pid)

    def _kill(self, pid: int) -> None:
        with suppress(ProcessLookupError):
            (os.killpg if self._makes_groups else os.kill)(pid, signal.SIGKILL)

    def _read_control(self, pid: int) -> None:
        with suppress(ConnectionResetError):
            if self._controls[pid].recv(1):
                os.kill(pid, INTERRUPT)
                return
        self._selector.unregister(self._controls[pid])
        self._kill(pid)

    def _fork(self, control_fd: int, channel_fd: int, setup_fd: int) -> bool:
        """Returns whether this is the child."""
        control = socket.socket(fileno=control_fd)
        try:
            pid = os.fork()
        except OSError as error:
            _report(control, f"refused {error}")
        else:
            if pid == 0:
                control.close()
                self._become_child()
                return True
            if self._makes_groups:
                with suppress(ProcessLookupError):
                    os.setpgid(pid, pid)  # Both do this, so that neither can go on before it.
            self._controls[pid] = control
            self._selector.register(control, selectors.EVENT_READ, pid)
        os.close(channel_fd)
        os.close(setup_fd)
        return False

    def _become_child(self) -> None:
        siblings, self._controls = self._controls, {}
        _core.die_with_parent(self._pid)
        if self._makes_groups:
            os.setpgid(0, 0)
        signal.set_wakeup_fd(-1)
        for number in (signal.SIGCHLD, *self._ignored):
            signal.signal(number, signal.SIG_DFL)
        for each in (self._requests, self._signals, self._signalled, *siblings.values()):
            each.close()

    def _report_ends(self) -> None:
        while self._controls and (ended := os.waitpid(-1, os.WNOHANG))[0]:
            pid, status = ended
            if self._makes_groups:
                self._kill(pid)  # This ends what the child has started, such as a simulator.
            control = self._controls.pop(pid)
            with suppress(KeyError):
                self._selector.unregister(control)
            _report(control, f"ended {pid} {os.waitstatus_to_exitcode(status)}")


def _report(control: socket.socket, report: str) -> None:
    with control, suppress(OSError):
        control.send(report.encode())


def serve(parent: int, requests_fd: int) -> tuple[int, Any]:
    """Returns only in a child, with its channel's descriptor and the setup that was sent for it."""
    flush_output()
    gc.freeze()  # This spares each child from collecting, and so copying, the loaded modules.
    server = _Server(socket.socket(fileno=requests_fd))
    try:
        fds = server.serve(parent)
    finally:
        server.kill_all()
    if not fds:
        os._exit(0)  # It holds the program's standard output open, and torch is slow to unload.
    channel_fd, setup_fd = fds
    os.set_inheritable(channel_fd, False)
    with open(setup_fd, "rb") as file:
        return channel_fd, pickle.load(file)
