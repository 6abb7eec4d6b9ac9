"""Starts an actor in a new process, and ends it. `spawned` is the other end."""

import atexit
import os
import threading
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from multiprocessing.connection import Pipe
from typing import Any, Self

from oxcart import _checks
from oxcart._actors.spawned import THREAD_GRACE, Setup, run_actor
from oxcart._calls.peer import Peer
from oxcart._calls.remote import Remote
from oxcart._envs.registry import pickle_env_specs
from oxcart._errors import PeerLost, RemoteError
from oxcart._logs import logger
from oxcart._processes.launchers import Launcher
from oxcart._processes.pickling import dumps
from oxcart._processes.settings import Settings
from oxcart._trees.containers import registrations

# An actor is killed after so many seconds.
_GRACE = THREAD_GRACE + 2.0  # For its method and its threads to end.
_CLEANUP_GRACE = 60.0  # For its finalizers and exit handlers, which may be saving its work.


class _Process:
    def __init__(self) -> None:
        self._channel, theirs = Pipe()
        with theirs:
            # The setup follows on the channel, so that the process starts while it is pickled.
            self._process = Launcher(run_actor).start(theirs.fileno(), b"")
        self._is_to_end = False
        _running.add(self)

    def start(self, setup: bytes) -> tuple[str, str] | RemoteError:
        """The actor's name and address, or what its constructor raised."""
        with suppress(EOFError, OSError):
            self._channel.send_bytes(setup)
            while not self._channel.poll(0.1):
                if self._process.poll() and not self._channel.poll():
                    raise EOFError  # A child of its own holds the channel open.
            answer: tuple[str, str] | RemoteError = self._channel.recv()
            return answer
        raise PeerLost(f"the actor's process {self.wait()} before it was ready")

    def wait(self) -> str | None:
        """Says how the process ended."""
        end = self._process.wait()
        _running.discard(self)
        return end

    def has_crashed(self) -> bool:
        return self._process.has_failed and not self._is_to_end

    def ask_to_end(self) -> None:
        self._is_to_end = True
        with suppress(OSError):
            self._channel.send_bytes(b"")

    def end(self) -> None:
        """Ctrl-C cuts the grace short."""
        try:
            self.ask_to_end()
            # It sends a message when it begins its cleanup.
            if self._process.wait(_GRACE) or not self._channel.poll():
                return
            if not self._process.wait(_CLEANUP_GRACE):
                logger.warning("an actor is killed, since its exit took over %g s", _CLEANUP_GRACE)
        finally:
            self.kill()

    def kill(self) -> None:
        self._process.kill()
        self.wait()
        self._channel.close()


_running: set[_Process] = set()
os.register_at_fork(after_in_child=_running.clear)


@atexit.register
def _end_all() -> None:
    processes = list(_running)
    for process in processes:
        process.ask_to_end()
    for process in processes:
        process.end()


class Actor(Remote):
    """A Remote whose process ends on leaving a `with` block."""

    _peer: Peer

    def __init__(self, peer: Peer, name: str, process: _Process) -> None:
        super().__init__(peer, name, None)
        self._process = process

        def watch() -> None:  # No process will take its place, so calls need not wait for one.
            end = f"the actor {name!r} {process.wait()}"
            if process.has_crashed():  # There may be no call that reports it.
                logger.warning("%s", end)
            peer._end(0.0, end)

        threading.Thread(target=watch, name="oxcart-actor", daemon=True).start()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        if self._process in _running:  # A fork of this process must not end the actor.
            self._peer.close()
            self._process.end()


def spawn(
    cls: Callable[..., object],
    /,
    *,
    args: Iterable[Any] = (),
    kwargs: Mapping[str, Any] | None = None,
    name: str | None = None,
    **peer_options: Any,
) -> Actor:
    """Starts `cls(*args, **kwargs)` as an actor in a new process, and returns once it is ready.

    The process ends with this one, or on leaving a `with` block. `peer_options` go to the actor's
    peer and to the one that calls it. If the constructor raises, so does this, with RemoteError.
    """
    _checks.function("cls", cls)
    if not isinstance(args, tuple | list):
        raise TypeError(f"args must be a tuple or a list, not {type(args).__name__}")
    Peer(name, **peer_options).close()  # A bad name or option is refused here.

    process = _Process()
    try:
        known = _classes(), pickle_env_specs(), Settings(with_threads=True)
        setup = Setup(cls, tuple(args), dict(kwargs or {}), name, peer_options, *known)
        answer = process.start(dumps("the actor's class or its arguments", setup))
        if isinstance(answer, RemoteError):
            process.end()
            raise answer
        name, address = answer
        peer = Peer(**peer_options)
        peer.connect(address)
        return Actor(peer, name, process)
    except BaseException:
        process.kill()
        raise


def _classes() -> list[bytes]:
    """Pickles the known container classes. Any that fails is left out, as it may not be needed."""
    pickled = []
    for registration in registrations():
        with suppress(Exception):
            pickled.append(dumps("a class", (registration, registration.cls.__qualname__)))
    return pickled
