"""The main function of a process that `spawn` has started. Its main thread runs the actor."""

import atexit
import os
import pickle
import signal
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

from oxcart._calls.event_loop import MainLoop
from oxcart._calls.handlers import define_methods, has_async_methods
from oxcart._calls.peer import Peer
from oxcart._envs.registry import register_env_specs
from oxcart._errors import Error, RemoteError, describe_error
from oxcart._processes.finalization import finalize, flush_files
from oxcart._processes.settings import Settings
from oxcart._replay import Replay
from oxcart._trees.containers import register

# Seconds from when the actor is to end.
_METHOD_GRACE = 1.0  # For a running method to return.
THREAD_GRACE = 5.0  # For its threads to end.
# These are real-time signals, since the actor may handle the usual ones.
_END_METHOD = signal.SIGRTMAX
_LEAVE_THREADS = signal.SIGRTMAX - 1


class Setup(NamedTuple):
    cls: Callable[..., object]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    peer_options: dict[str, Any]
    max_queued: int | None
    is_replaceable: bool  # It ends when its peer closes, so that its calls go elsewhere.
    registrations: list[bytes]  # Each is pickled, with the qualified name of its class.
    env_specs: list[bytes]
    settings: Settings


_peer: Peer | None = None
_actor: object = None
_is_serving = _is_joining_threads = False


def current_peer() -> Peer:
    """The peer of the actor that this process runs."""
    if _peer is None:
        raise Error("oxcart.current_peer() works only in a process that oxcart.spawn started")
    return _peer


def run_actor(channel_fd: int, name: bytes) -> None:
    global _is_joining_threads
    channel = Connection(channel_fd)
    atexit.register(flush_files)  # An actor that a daemon thread refers to is never freed.
    try:
        setup = pickle.loads(channel.recv_bytes())
        is_replaceable, (address, serve) = setup.is_replaceable, _start(setup, name.decode())
        del setup  # It holds the constructor's arguments.
    except BaseException as error:
        with suppress(OSError):
            channel.send(RemoteError(*describe_error(error)))
        sys.exit(1)
    with suppress(OSError):
        channel.send((os.getpid(), address))
    try:
        _serve_until_asked(serve, channel, is_replaceable)
    finally:
        atexit.register(_begin_cleanup, channel)  # The last that is registered runs first.
        _is_joining_threads = True


def _start(setup: Setup, name: str) -> tuple[str, Callable[[], None]]:
    """Returns the actor's address, and what serves its methods."""
    global _peer, _actor
    setup.settings.restore()
    for registration in setup.registrations:
        with suppress(ImportError, AttributeError):  # The actor may never need it.
            (cls, *functions), qualified = pickle.loads(registration)
            if cls.__qualname__ != qualified:  # A class that was pickled by value has lost it.
                cls.__qualname__ = qualified
            register(cls, *functions)
    register_env_specs(setup.env_specs)
    _peer = Peer(name, **setup.peer_options)
    loop = MainLoop()
    make = partial(setup.cls, *setup.args, **setup.kwargs)
    _actor = loop.construct(make, inside=has_async_methods(make.func))
    if isinstance(_actor, Replay):
        _peer.expose(_actor, max_queued=setup.max_queued)
        _actor = object()  # The peer serves the replay, and keeps it.
    methods = define_methods(_actor)  # There may be none: its constructor may define functions.
    if loop.is_needed or any(method.is_async for method in methods):
        _peer._expose_on(loop, methods, setup.max_queued)
        serve = loop.run
    else:
        serve = _peer._expose_here(methods, setup.max_queued)
    return _peer.listen(), serve


def _serve_until_asked(
    serve: Callable[[], None], channel: Connection, ends_with_peer: bool
) -> None:
    global _is_serving
    is_asked = threading.Event()

    def end_when_asked() -> None:
        with suppress(EOFError, OSError):
            channel.recv_bytes()
        current_peer().close()
        is_asked.set()
        enforce_graces()

    def enforce_graces() -> None:
        time.sleep(_METHOD_GRACE)
        if _is_serving:
            signal.pthread_kill(main_thread, _END_METHOD)
        time.sleep(THREAD_GRACE - _METHOD_GRACE)
        if _is_joining_threads:
            signal.pthread_kill(main_thread, _LEAVE_THREADS)

    main_thread = threading.get_ident()
    signal.signal(_END_METHOD, _exit_method)
    signal.signal(_LEAVE_THREADS, _exit_without_threads)
    _is_serving = True
    threading.Thread(target=end_when_asked, name="oxcart-parent", daemon=True).start()
    try:
        serve()  # It returns early if there are no methods, or the actor closes its own peer.
        _is_serving = False
        (current_peer()._has_closed if ends_with_peer else is_asked).wait()
    finally:
        _is_serving = False
        if not is_asked.is_set():
            threading.Thread(target=enforce_graces, name="oxcart-exit", daemon=True).start()


def _exit_method(*_: object) -> None:
    if _is_serving:
        raise SystemExit


def _exit_without_threads(*_: object) -> None:
    """Python runs the exit handlers only once every thread but the daemons has ended."""
    if _is_joining_threads:
        finalize()


def _begin_cleanup(channel: Connection) -> None:
    """Asks the parent for the time to clean up, and drops the actor so that its finalizers run."""
    global _actor, _is_joining_threads
    _is_joining_threads = False
    with suppress(OSError):
        channel.send_bytes(b"")
    _actor = None
