"""Starts fork servers, and asks them for children."""

import os
import random
import re
import signal
import socket
import sys
import threading
import traceback
import weakref
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import NoReturn, TypeAlias

from oxcart._processes import fork_server
from oxcart._processes.finalization import disown_inherited, flush_output
from oxcart._processes.interpreter import ProcessState, start_python
from oxcart._processes.process import Process

# A child's main function. It takes its channel's descriptor, and the setup that was sent for it.
Main: TypeAlias = Callable[[int, bytes], None]

# The variables that the loader, the C library, Python, NumPy and torch read only as they start.
_READ_AT_START = re.compile(
    r"(LD|GLIBC|MALLOC|LC|NPY|NUMPY|OMP|GOMP|KMP|OPENBLAS|GOTO|MKL|BLIS|ATEN|DNNL|ONEDNN)_.*"
    r"|(PYTHON|TORCH|PYTORCH).*|LANG|TMPDIR"
)
_INHERITED_STATUS = re.compile(
    r"^(?:Umask|Uid|Gid|Groups|SigIgn|Cap\w+|NoNewPrivs|Seccomp\w*):.*", re.MULTILINE
)


class Launcher:
    """Starts children that see this process as it was when the launcher was made.

    Its server is a new interpreter that has imported the module of `main`, and torch if
    `with_torch`. Launchers share a server only if its children would inherit the same from each.

    variables: added to the children's environment.
    own_groups: each child leads a process group, which ends with it.
    """

    def __init__(
        self,
        main: Main,
        variables: Mapping[str, str] | None = None,
        *,
        with_torch: bool = False,
        own_groups: bool = False,
    ) -> None:
        self._main, self._own_groups = main, own_groups
        self._modules = ["torch"] * with_torch + [main.__module__]
        self._state = ProcessState(variables or {})
        self._server = self._find_server()

    def keep_server(self) -> None:
        """Keeps the server for later launchers, in place of the one that was kept before."""
        global _kept
        _kept = self._server

    def start(self, channel_fd: int, setup: bytes) -> Process:
        if not self._server.is_running():
            self._server = self._find_server()
        request = self._state, self._main, setup
        return Process(self._server.requests, channel_fd, request, self._server)

    def _find_server(self) -> "_Server":
        variables = sorted(self._state.variables.items())
        if "torch" in self._modules:  # A new one takes seconds, so not every variable is worth it.
            variables = [each for each in variables if _READ_AT_START.fullmatch(each[0])]
        key = repr((self._modules, self._own_groups, variables, _inheritance()))
        with _lock:
            server = _servers.get(key)
            if not (server and server.is_running()):
                server = _servers[key] = _Server(self._modules, self._own_groups, self._state)
            return server


def _inheritance() -> object:
    """What a new process would inherit now, and `ProcessState.restore` cannot give to a fork."""
    own = Path("/proc/self")
    return (
        [_identity(output) for output in (1, 2)],
        _INHERITED_STATUS.findall((own / "status").read_text(errors="replace")),
        [(own / name).read_bytes() for name in ("limits", "cgroup")],
        [os.path.realpath(namespace) for namespace in sorted(own.glob("ns/*"))],
        sorted(signal.pthread_sigmask(signal.SIG_BLOCK, ())),
        sorted(os.sched_getaffinity(0)),  # Libraries count their cores on loading.
        os.getpriority(os.PRIO_PROCESS, 0),
        os.getpgrp(),
        sys.executable,
    )


def _identity(fd: int) -> tuple[int, int] | None:
    with suppress(OSError):  # It may be closed.
        status = os.fstat(fd)
        return status.st_dev, status.st_ino
    return None


class _Server:
    """It ends when nothing refers to it."""

    def __init__(self, modules: list[str], own_group: bool, state: ProcessState) -> None:
        self._parent = os.getpid()
        self.requests, theirs = socket.socketpair()
        with theirs:
            self._popen = start_python([*modules, __name__], theirs.fileno(), own_group, state)

    def is_running(self) -> bool:
        return self._popen.poll() is None

    def __del__(self, is_finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
        # `weakref.finalize` does nothing in the exit handler that ends the last actors.
        if hasattr(self, "_popen") and not is_finalizing():
            self.requests.close()
            if os.getpid() == self._parent:
                self._popen.kill()
            self._popen.wait()


_servers: weakref.WeakValueDictionary[str, _Server] = weakref.WeakValueDictionary()
_kept: _Server | None = None
_lock = threading.Lock()


def _forget_servers() -> None:
    global _kept, _lock
    _servers.clear()
    _kept, _lock = None, threading.Lock()


os.register_at_fork(after_in_child=_forget_servers)


def main(parent: int, requests_fd: int) -> None:
    """Runs a `Launcher`'s server. A child that returns from here exits as any program does."""
    channel_fd, (state, child_main, setup) = fork_server.serve(parent, requests_fd)
    state.restore()
    # Python reseeds its own generator in a fork, but these would be the same in every child.
    if numpy_random := sys.modules.get("numpy.random"):
        numpy_random.seed()
    if torch := sys.modules.get("torch"):
        torch.default_generator.seed()
    child_main(channel_fd, setup)


class InheritingLauncher:
    """Starts children that are copies of this process, as it was when the launcher was made.

    Its server is a fork of this process, which calls `prepare` first. So `main` and all that it
    refers to need no pickle. Each child leads a process group.
    """

    def __init__(self, main: Main, prepare: Callable[[], None]) -> None:
        self._requests, theirs = socket.socketpair()
        parent, random_state = os.getpid(), random.getstate()
        flush_output()
        with theirs:
            if (server := os.fork()) == 0:
                self._requests.close()
                _serve_in_fork(parent, theirs.detach(), main, prepare, random_state)
        weakref.finalize(self, _end_forked_server, self._requests, server, parent).atexit = False

    def start(self, channel_fd: int, setup: bytes) -> Process:
        return Process(self._requests, channel_fd, setup)


def _serve_in_fork(
    parent: int,
    requests_fd: int,
    child_main: Main,
    prepare: Callable[[], None],
    random_state: tuple[object, ...],
) -> NoReturn:
    """Neither the server nor a child may return into the program that it is a copy of."""
    try:
        disown_inherited()
        os.setpgid(0, 0)
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        prepare()
        channel_fd, setup = fork_server.serve(parent, requests_fd)
        random.setstate(random_state)  # Python reseeds it in every fork.
        child_main(channel_fd, setup)
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(1)


def _end_forked_server(requests: socket.socket, server: int, parent: int) -> None:
    with requests, suppress(ChildProcessError):  # The program may collect its children itself.
        if os.getpid() == parent:
            requests.shutdown(socket.SHUT_WR)  # Later forks hold it open too.
            os.waitpid(server, 0)
