"""Peer: checks its arguments, and owns its Python threads. Calls go straight to the core."""

import threading
import weakref
from collections.abc import Callable, Generator, Iterable
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any, Literal, Self, TypeVar, overload

from oxcart import _checks, _core, _exit, _logs
from oxcart._batching.batcher import Batcher
from oxcart._batching.options import Batching, Limits
from oxcart._calls import gifts, tokens
from oxcart._calls.event_loop import EventLoop
from oxcart._calls.handler_modes import restoring_gradients
from oxcart._calls.handlers import Definition, define_function, define_methods
from oxcart._calls.remote import Remote
from oxcart._calls.running import serving_peer
from oxcart._calls.state import State, Steps
from oxcart._calls.topics import Subscription
from oxcart._calls.waiting import CallbackThread, next_item, result_of
from oxcart._checks import Devices, Mode
from oxcart._optional import imported_torch, load_tensor_support
from oxcart._replay import Replay

if TYPE_CHECKING:
    import torch

F = TypeVar("F", bound=Callable[..., Any] | Steps)

# A peer that serves others stays open until it is closed, even if nothing refers to it.
_serving: set["Peer"] = set()


class Peer(_core.Peer):
    """A named party that calls, and is called by, others. Any thread may use it.

    name: random if not given.
    timeout: seconds from the start of each call to its deadline.
    transport: "auto" moves links within a host to shared memory; "tcp" keeps them on their socket.
    token: a secret that all peers share, or by default OXCART_TOKEN. It authenticates every link,
        and encrypts those on a socket.
    insecure: with no token, admits other users and hosts, and allows listening beyond loopback.
    allow_pickle: lets any object travel, if the other peer allows it too. Unpickling runs code.
    spin: lets a waiting thread spin briefly before it sleeps, which spends CPU to save latency.
    arrays: with "numpy", tensors arrive as NumPy arrays, as they do where torch is not installed.
    """

    def __init__(
        self,
        name: str | None = None,
        *,
        timeout: float = 60.0,
        transport: Literal["auto", "tcp"] = "auto",
        token: str | bytes | None = None,
        insecure: bool = False,
        allow_pickle: bool = False,
        limits: Limits = Limits(),  # noqa: B008 (it is frozen)
        spin: bool = True,
        arrays: Literal["auto", "numpy"] = "auto",
    ) -> None:
        if name is not None and not _checks.instance("name", name, str):
            raise ValueError("a peer's name cannot be empty; None gives a random one")
        if imported_torch():
            load_tensor_support()  # Now, since a call may come when no file can be opened.
        # The arguments must all convert, since pybind11's error would quote them, token included.
        super().__init__(
            (name or "").encode(),
            _checks.seconds("timeout", timeout),
            _checks.choice("transport", transport, "auto", "tcp") == "auto",
            tokens.resolve(token),
            _checks.flag("insecure", insecure),
            _checks.flag("allow_pickle", allow_pickle),
            _checks.flag("spin", spin),
            _checks.choice("arrays", arrays, "auto", "numpy") == "numpy",
            _checks.instance("limits", limits, Limits),
            _logs.queue(),
        )
        self._arrays = arrays
        self._callbacks = CallbackThread()
        self._has_closed = threading.Event()
        self._shared_loop: EventLoop | None = None
        self._loops: weakref.WeakSet[EventLoop] = weakref.WeakSet()
        weakref.finalize(self, self._callbacks.stop)
        _exit.open_peers.add(self)

    def listen(self, address: str = "127.0.0.1:0", *, advertise: str | None = None) -> str:
        """Takes host:port, [v6]:port, tcp://... or unix://path, and returns the bound address.

        Peers that look for this one by name are given `advertise`, or else that address. Its port
        may be left out.
        """
        if advertise is not None and not _checks.instance("advertise", advertise, str):
            raise ValueError("advertise cannot be empty; None gives the bound address")
        return self._listen(_checks.instance("address", address, str), advertise or "")

    def connect(self, address: str) -> None:
        """Returns at once, and dials `address` whenever there is no link to it."""
        self._connect(_checks.instance("address", address, str))

    @overload
    def define(
        self,
        name: str,
        fn: None = None,
        *,
        batch: Batching | None = None,
        workers: int = 1,
        device: Devices | None = None,
        state: State | None = None,
        max_queued: int | None = None,
    ) -> Callable[[F], F]: ...

    @overload
    def define(
        self,
        name: str,
        fn: F,
        *,
        batch: Batching | None = None,
        workers: int = 1,
        device: Devices | None = None,
        state: State | None = None,
        max_queued: int | None = None,
    ) -> F: ...

    def define(
        self,
        name: str,
        fn: Callable[..., Any] | Steps | None = None,
        *,
        batch: Batching | None = None,
        workers: int = 1,
        device: Devices | None = None,
        state: State | None = None,
        max_queued: int | None = None,
    ) -> Any:
        """Serves `fn` as `name`, on `workers` threads of its own. Without `fn`, it is a decorator.

        It runs with gradients off. The peer's `async def` functions share one event loop.
        Its tensors arrive on `device`, which may be a list with one for each worker.
        With `state`, it is called through sessions. A generator or a Steps is called by `stream`.
        While `max_queued` calls are waiting, further ones fail at once with Overloaded.
        """
        _checks.instance("a function's name", name, str)
        workers = _checks.integer("workers", workers, 1)
        max_queued = _checks.limit("max_queued", max_queued)
        if batch is not None:
            _checks.instance("batch", batch, Batching)
        if state is not None:
            _checks.instance("state", state, State)
        devices = None if device is None else _checks.devices(device)
        if fn is None:
            return partial(
                self.define,
                name,
                batch=batch,
                workers=workers,
                device=devices,
                state=state,
                max_queued=max_queued,
            )

        definition = define_function(name, fn, batch, state)
        if devices:
            definition = definition.placed(devices)
        if definition.is_async:
            if workers > 1:
                raise ValueError("an async function takes no workers: its calls overlap at await")
            self._shared_loop = self._shared_loop or EventLoop()
            self._loops.add(self._shared_loop)
            definition = definition.on(self._shared_loop)
        self._serve([definition], workers, max_queued)
        return fn

    def undefine(self, name: str) -> None:
        """Refuses further calls to `name`. Those that were accepted still run."""
        self._undefine(_checks.instance("a function's name", name, str))

    def expose(self, obj: object, *, prefix: str = "", max_queued: int | None = None) -> None:
        """Defines the public methods of `obj`, which run one at a time, as `prefix` + their names.

        Async ones overlap at `await`, on an event loop of the object's own. A Replay's `add`,
        `sample`, `update` and `len` are served without Python. `max_queued` is as for `define`,
        and counts the calls to all the methods together.
        """
        _checks.instance("prefix", prefix, str)
        max_queued = _checks.limit("max_queued", max_queued)
        if isinstance(obj, Replay):
            if max_queued is not None:
                raise ValueError(
                    "a Replay takes no max_queued, since its calls wait for each other"
                )
            obj._core.expose(self, prefix)
            self._keep_open()
            return
        if isinstance(obj, type):
            raise TypeError(f"expose takes an instance, not the class {obj.__name__}")
        methods = [replace(method, name=prefix + method.name) for method in define_methods(obj)]
        if not methods:
            raise ValueError(f"a {type(obj).__name__} has no public methods to expose")
        is_async = any(method.is_async for method in methods)
        self._expose_on(EventLoop() if is_async else None, methods, max_queued)

    def collect(self, name: str, batcher: Batcher, *, mode: Mode = "stack") -> None:
        """Defines a function that adds its one argument to `batcher`, without Python.

        The batcher must have a capacity. Callers wait while it is reached.
        """
        _checks.instance("a function's name", name, str)
        self._collect(name, _checks.instance("batcher", batcher, Batcher), _checks.mode(mode))
        batcher._as_numpy = self._arrays == "numpy"
        self._keep_open()

    def remote(
        self, to: str, *, timeout: float | None = None, priority: int = 0, retries: float = 0
    ) -> Remote:
        """The functions of the peer `to` or, for a glob, of its least loaded match at each call.

        `timeout` replaces this peer's for their calls. Those of a higher `priority` go first.
        A call whose peer is lost is sent again up to `retries` times, though it may have run.
        """
        return Remote(
            self,
            _checks.instance("a peer's name", to, str),
            None if timeout is None else _checks.seconds("timeout", timeout),
            _checks.integer("priority", priority, -(2**31), 2**31 - 1),
            _checks.repeats("retries", retries),
        )

    def members(self, glob: str, *, at_least: int = 0, timeout: float | None = None) -> list[str]:
        """The sorted names of the live peers that match `glob`, but for this and draining ones.

        It waits a moment for a search that has just begun, and for there to be `at_least`. If there
        are fewer after `timeout`, which by default is this peer's, it raises Timeout.
        """
        return self._members(
            _checks.instance("glob", glob, str),
            _checks.integer("at_least", at_least, 0),
            None if timeout is None else _checks.seconds("timeout", timeout),
        )

    def allocate(
        self, to: str, shape: int | Iterable[int], *, dtype: "torch.dtype | None" = None
    ) -> "torch.Tensor":
        """An uninitialised tensor to fill and `give` to the peer `to`.

        On this host that peer then gets it with no copy. It waits for their link, as a call does,
        but not in a handler, whose caller may have left.
        """
        return gifts.allocate(
            self,
            _checks.instance("a peer's name", to, str),
            [_checks.integer("a size in shape", size, 0) for size in _checks.several(shape)],
            dtype,
            serving_peer() is None,
        )

    def publish(self, topic: str, tree: object, *, version: int | None = None) -> int:
        """Captures `tree` as the topic's newest value. It never waits for a subscriber.

        Returns the version, which by default is the last plus 1, and never goes back.
        """
        given = None if version is None else _checks.integer("version", version, 0)
        published = _core.publish(self, _checks.instance("topic", topic, str), tree, given)
        self._keep_open()
        return published

    def subscribe(self, publisher: str, topic: str) -> Subscription:
        """Follows a topic of the peer `publisher` or, for a glob, of one live match."""
        _checks.instance("a peer's name", publisher, str)
        return Subscription(self, publisher, _checks.instance("topic", topic, str))

    def close(self, drain: float = 0.0) -> None:
        """Lets accepted calls finish for up to `drain` seconds, then fails the rest.

        They may need the thread that runs a handler, so there it returns without waiting.
        """
        seconds = _checks.seconds("drain", drain)
        if seconds and self._is_serving_here():
            _exit.start_thread("oxcart-close", partial(self._end, seconds))
        else:
            self._end(seconds)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<oxcart.Peer {self.name!r}>"

    def _expose_on(
        self, loop: EventLoop | None, methods: list[Definition], max_queued: int | None = None
    ) -> None:
        if loop:
            self._loops.add(loop)
            methods = [method.on(loop) for method in methods]
        self._define_methods(methods, False, max_queued)
        self._keep_open()

    def _expose_here(
        self, methods: list[Definition], max_queued: int | None = None
    ) -> Callable[[], None]:
        """Returns what serves them on the thread that calls it, until this peer closes."""
        serve = self._define_methods(methods, True, max_queued)
        assert serve is not None
        self._keep_open()
        return restoring_gradients()(serve)

    def _is_serving_here(self) -> bool:
        on_loop = any(loop.thread is threading.current_thread() for loop in list(self._loops))
        return on_loop or serving_peer() is self or self._is_own_thread()

    def _serve(
        self, definitions: list[Definition], workers: int, max_queued: int | None = None
    ) -> None:
        self._define(definitions, workers, max_queued)
        self._keep_open()

    def _keep_open(self) -> None:
        _serving.add(self)

    def _end(self, drain: float) -> None:
        try:
            self._close(drain)
        finally:  # Ctrl-C ends the drain, not the closing.
            _serving.discard(self)
            self._callbacks.stop()
            for loop in list(self._loops):
                loop.stop()
            _logs.flush()
            self._has_closed.set()

    # For this peer's futures and streams.

    def _add_done_callback(
        self, future: _core.Future, to: str, callback: Callable[[_core.Future], object]
    ) -> None:
        self._callbacks_for(to).add(future, _checks.function("a callback", callback))

    def _callbacks_for(self, to: str) -> CallbackThread:
        return self._callbacks

    def _await_result(self, future: _core.Future) -> Generator[Any, None, Any]:
        return result_of(future).__await__()

    _await_item = staticmethod(next_item)
