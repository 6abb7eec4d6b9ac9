"""A worker's process, as its pool sees it. `fork_server` is the other end."""

import os
import random
import re
import signal
import socket
import subprocess
import threading
import traceback
import weakref
from contextlib import suppress
from pathlib import Path
from typing import NoReturn

from oxcart._envs import fork_server
from oxcart._envs.threads import limit_later_libraries, limit_loaded_libraries, thread_variables
from oxcart._optional import imported_torch
from oxcart._processes.finalization import disown_inherited, flush_output
from oxcart._processes.interpreter import ProcessState, describe_exit, memory_file, start_python

# The variables that the loader, the C library, Python, NumPy and torch read only as they start.
_READ_AT_START = re.compile(
    r"(LD|GLIBC|MALLOC|LC|NPY|NUMPY|OMP|GOMP|KMP|OPENBLAS|GOTO|MKL|BLIS|ATEN|DNNL|ONEDNN)_.*"
    r"|(PYTHON|TORCH|PYTORCH).*|LANG|TMPDIR"
)


class _ForkServer:
    """Pools share one, so that torch is imported once and a worker starts in milliseconds."""

    def __init__(self, state: ProcessState) -> None:
        self.inheritance = _inheritance(state)
        self.requests, theirs = socket.socketpair()
        with theirs:
            # In a group of its own, it outlives a signal to this one's, and so can clean up.
            self.popen = start_python(_modules(), theirs.fileno(), True, state)
        weakref.finalize(self, _end_server, self.requests, self.popen, os.getpid()).atexit = False


def _modules() -> str:
    return "torch oxcart._envs.worker" if imported_torch() else "oxcart._envs.worker"


def _inheritance(state: ProcessState) -> object:
    """What workers get from their server, and `ProcessState.restore` cannot change."""
    variables = state.variables or {}
    return (
        _modules(),
        {name: text for name, text in variables.items() if _READ_AT_START.fullmatch(name)},
        [os.path.realpath(f"/proc/self/fd/{output}") for output in (1, 2)],
        re.findall("Umask:.*", Path("/proc/self/status").read_text(errors="replace")),
        Path("/proc/self/limits").read_text(),
    )


def _end_server(requests: socket.socket, popen: subprocess.Popen[bytes], parent: int) -> None:
    requests.close()
    if os.getpid() == parent:
        popen.kill()
    popen.wait()


_newest: _ForkServer | None = None  # Any other lasts as long as the pools that use it.
_lock = threading.Lock()


def _forget_server() -> None:
    global _newest, _lock
    _newest, _lock = None, threading.Lock()


os.register_at_fork(after_in_child=_forget_server)


def _server_for(state: ProcessState) -> _ForkServer:
    global _newest
    with _lock:
        is_running = _newest and _newest.popen.poll() is None
        if not (_newest and is_running and _newest.inheritance == _inheritance(state)):
            _newest = _ForkServer(state)
        return _newest


class Launcher:
    """Starts a pool's workers, which see this process as it was when the launcher was made."""

    def __init__(self) -> None:
        self._state = ProcessState({**os.environ, **thread_variables()})
        self._server = _server_for(self._state)

    def start(self, channel_fd: int, setup: bytes) -> "Process":
        if self._server.popen.poll() is not None:
            self._server = _server_for(self._state)
        return _request_worker(self._server.requests, channel_fd, (self._state, setup))


class InheritingLauncher:
    """Starts workers that are copies of this process, as it was when the launcher was made.

    Its server is a fork of this process, so `worker_main` and all it refers to need no pickle.
    """

    def __init__(self, worker_main: fork_server.WorkerMain) -> None:
        self._requests, theirs = socket.socketpair()
        parent, random_state = os.getpid(), random.getstate()

        def run_worker(channel_fd: int, setup: bytes) -> NoReturn:
            random.setstate(random_state)  # Python reseeds it in every fork.
            worker_main(channel_fd, setup)

        flush_output()
        with theirs, limit_loaded_libraries():
            if (server := os.fork()) == 0:
                self._requests.close()
                _become_server(parent, theirs.detach(), run_worker)
        weakref.finalize(self, _end_forked_server, self._requests, server, parent).atexit = False

    def start(self, channel_fd: int, setup: bytes) -> "Process":
        return _request_worker(self._requests, channel_fd, setup)


def _become_server(parent: int, requests_fd: int, worker_main: fork_server.WorkerMain) -> NoReturn:
    """Gives a fork of a user's program what `start_python` gives a new interpreter."""
    try:
        disown_inherited()
        os.setpgid(0, 0)
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        limit_later_libraries()
        fork_server.serve(parent, requests_fd, worker_main)
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(1)


def _end_forked_server(requests: socket.socket, server: int, parent: int) -> None:
    with requests, suppress(ChildProcessError):  # The program may collect its children itself.
        if os.getpid() == parent:
            requests.shutdown(socket.SHUT_WR)  # Later forks hold it open too.
            os.waitpid(server, 0)


def _request_worker(requests: socket.socket, channel_fd: int, setup: object) -> "Process":
    line, theirs = socket.socketpair()
    with theirs, memory_file(setup) as file:
        socket.send_fds(requests, [b"w"], [theirs.fileno(), channel_fd, file.fileno()])
    return Process(line)


class Process:
    def __init__(self, line: socket.socket) -> None:
        self._line = line
        self._end: str | None = None

    def poll(self) -> str | None:
        """Says how the process ended, if it has."""
        with suppress(BlockingIOError):
            return self._await_end(0.0)
        return None

    def interrupt(self) -> None:
        with suppress(OSError):  # It has ended.
            self._line.send(b"i", socket.MSG_NOSIGNAL)

    def kill(self) -> None:
        """Ends the process and its own children, and returns once it is gone."""
        if self._end is None:
            self._line.shutdown(socket.SHUT_WR)
            self._await_end(None)

    def _await_end(self, timeout: float | None) -> str:
        if self._end is None:
            self._line.settimeout(timeout)
            report = b""
            with suppress(ConnectionResetError):  # The server has left an interruption unread.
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
