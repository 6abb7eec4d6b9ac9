"""`spawn`, and the handle that it returns."""

import inspect
import secrets
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from typing import Any, Self

from oxcart import _checks
from oxcart._actors.callers import acquire_caller
from oxcart._actors.spawned import Setup, run_actor
from oxcart._actors.supervisor import Exit, ProcessInfo, Supervisor
from oxcart._batching.options import Limits
from oxcart._calls.peer import Peer
from oxcart._calls.remote import Remote
from oxcart._envs.registry import pickle_env_specs
from oxcart._processes.launchers import Launcher
from oxcart._processes.pickling import dumps
from oxcart._processes.settings import Settings
from oxcart._trees.containers import registrations


class Actor(Remote):
    """A Remote whose processes end on leaving a `with` block."""

    def __init__(self, supervisor: Supervisor, retries: int) -> None:
        super().__init__(supervisor.peer, supervisor.group, None, retries=retries)
        self._supervisor = supervisor

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._supervisor.end()


def spawn(
    cls: Callable[..., object],
    /,
    *,
    args: Iterable[Any] = (),
    kwargs: Mapping[str, Any] | None = None,
    name: str | None = None,
    replicas: int = 1,
    restarts: float = 0,
    retries: float = 0,
    on_exit: Callable[[Exit], object] | None = None,
    max_queued: int | None = None,
    **peer_options: Any,
) -> Actor:
    """Starts `cls(*args, **kwargs)` as an actor in a new process, and returns once it is ready.

    The process ends with this one, or on leaving a `with` block. If the constructor raises, so does
    this, with RemoteError.

    replicas: so many processes, named `name-0` and so on. A call goes to the least loaded.
    restarts: how often each is made again if it dies. It may be `math.inf`.
    retries: how often a call that may have run in one that died is sent again.
    on_exit: is called, on another thread, with an Exit for each process that ends unasked.
    max_queued: a replica refuses calls, with Overloaded, while so many wait for it.
    peer_options: go to the actor's peer, and to the one that calls it.
    """
    _checks.function("cls", cls)
    if not isinstance(args, tuple | list):
        raise TypeError(f"args must be a tuple or a list, not {type(args).__name__}")
    restarts, retries = _checks.repeats("restarts", restarts), _checks.repeats("retries", retries)
    max_queued = _checks.limit("max_queued", max_queued)
    if on_exit is not None and inspect.iscoroutinefunction(_checks.function("on_exit", on_exit)):
        raise TypeError("on_exit runs on a thread with no event loop, so it cannot be an async def")
    name = _random_name(cls) if name is None else name
    Peer(name, **peer_options).close()  # A bad name or option is refused here.
    most = peer_options.get("limits", Limits()).max_connections
    replicas = _checks.integer("replicas", replicas, 1, most)
    names = [name] if replicas == 1 else [f"{name}-{index}" for index in range(replicas)]
    group = name if replicas == 1 else f"{name}-*"

    def pickle_setup() -> bytes:
        known = _classes(), pickle_env_specs(), Settings(with_threads=True)
        serving = peer_options, max_queued, restarts > 0 or replicas > 1
        setup = Setup(cls, tuple(args), dict(kwargs or {}), *serving, *known)
        return dumps("the actor's class or its arguments", setup)

    launcher = Launcher(run_actor)
    caller = acquire_caller(peer_options, {group, *names})
    supervisor = Supervisor(caller, group, names, restarts, on_exit)
    supervisor.start(launcher, pickle_setup)
    return Actor(supervisor, retries)


def processes(actor: Actor) -> list[ProcessInfo]:
    """The actor's live replicas, in the order of their numbers."""
    if not isinstance(actor, Actor):
        raise TypeError(f"processes takes what spawn returned, not a {type(actor).__name__}")
    return actor._supervisor.processes()


def _random_name(cls: object) -> str:
    label = getattr(cls, "__name__", "")
    return f"{label[:48] if label.isidentifier() else 'actor'}-{secrets.token_hex(8)}"


def _classes() -> list[bytes]:
    """Pickles the known container classes. Any that fails is left out, as it may not be needed."""
    pickled = []
    for registration in registrations():
        with suppress(Exception):
            pickled.append(dumps("a class", (registration, registration.cls.__qualname__)))
    return pickled
