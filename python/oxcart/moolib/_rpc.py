"""moolib's Rpc."""

import secrets
import weakref
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from oxcart import _checks
from oxcart.moolib import _arguments, _threads
from oxcart.moolib._call_batches import FixedBatches
from oxcart.moolib._calls import Call
from oxcart.moolib._endpoint import Endpoint, Receiver
from oxcart.moolib._futures import Future
from oxcart.moolib._handlers import Handler
from oxcart.moolib._queue import DynamicQueue, Queue
from oxcart.moolib._replies import Work, alone


def create_uid() -> str:
    """16 random hex digits."""
    return secrets.token_hex(8)


class Rpc:
    """A named peer. It closes when the last reference to it goes, which cancels its futures."""

    def __init__(self) -> None:
        self._endpoint = Endpoint()
        self._handlers: dict[str, Handler] = {}
        weakref.finalize(self, self._endpoint.close)

    def set_name(self, name: str) -> None:
        """Belongs before `listen` and `connect`. Later, it makes all links anew."""
        self._endpoint.configure(name=_arguments.text("name", name))

    def get_name(self) -> str:
        return self._endpoint.name

    def listen(self, address: str) -> None:
        """Takes host:port, [v6]:port, tcp://host:port, ipc://name, or a port for all interfaces."""
        self._endpoint.listen(_arguments.text("address", address))

    def connect(self, address: str) -> None:
        """Returns at once, and dials for ever. It also listens, so that others can find it."""
        self._endpoint.connect(_arguments.text("address", address))

    def set_timeout(self, seconds: float, /) -> None:
        """For calls and all-reduces, those in flight included. It is 120 s at first."""
        self._endpoint.caller.timeout = _arguments.seconds("the timeout", seconds)

    def set_transports(self, names: Sequence[str], /) -> None:
        """Takes "tcp" and "ipc". Without "ipc", links stay off shared memory."""
        if isinstance(names, str):
            raise TypeError("the transports must be a list of names, not a str")
        chosen = {_arguments.text("a transport", name).lower() for name in names}
        if unknown := chosen - {"tcp", "ipc"}:
            raise RuntimeError(f"the transports are 'tcp' and 'ipc', not {min(unknown)!r}")
        self._endpoint.configure(transport="auto" if "ipc" in chosen else "tcp")

    def debug_info(self) -> None:
        """Prints this peer's links."""
        links = self._endpoint.peer().stats()["links"]
        print(f"Rpc {self.get_name()!r} has {len(links)} links")
        for name, link in links.items():
            print(
                f"  {name}: {link['transport']}, {link['calls_in_flight']} calls in flight, "
                f"{link['bytes_sent']} bytes sent, {link['bytes_received']} received"
            )

    def async_(self, peer: str, function: str, /, *args: object, **kwargs: object) -> Future:
        """Starts a call. Its tensors must stay unchanged until it is done."""
        return Future(self._call(peer, function, args, kwargs))

    def sync(self, peer: str, function: str, /, *args: object, **kwargs: object) -> Any:
        return self.async_(peer, function, *args, **kwargs).result()

    def async_callback(
        self,
        peer: str,
        function: str,
        callback: Callable[[Any, str | None], object],
        /,
        *args: object,
        **kwargs: object,
    ) -> None:
        """A pool thread later runs `callback(result, None)` or `callback(None, message)`."""
        _checks.function("callback", callback)
        call = self._call(peer, function, args, kwargs)

        def report() -> None:
            if call.has_ended:
                _threads.submit(partial(callback, call.value, call.error))

        call.when_done(report)

    def define(
        self,
        name: str,
        function: Callable[..., object],
        /,
        *,
        batch_size: int | None = None,
        device: str = "cpu",
        **_: object,
    ) -> None:
        """Serves `function` on pool threads. With `batch_size`, it gets that many calls stacked."""
        self._define(name, function, False, batch_size, device)

    def define_deferred(
        self,
        name: str,
        function: Callable[..., object],
        /,
        *,
        batch_size: int | None = None,
        device: str = "cpu",
        **_: object,
    ) -> None:
        """Like `define`, but `function(reply, *args, **kwargs)` answers through `reply(value)`."""
        self._define(name, function, True, batch_size, device)

    def define_queue(
        self,
        name: str,
        /,
        *,
        batch_size: int | None = None,
        dynamic_batching: bool = False,
        device: str = "cpu",
        **_: object,
    ) -> Queue:
        """With `dynamic_batching`, `batch_size` is the most that one await takes."""
        name, timeout = _arguments.text("name", name), self._endpoint.caller.timeout
        if dynamic_batching and batch_size is not None:
            dynamic = DynamicQueue(timeout, _arguments.integer("batch_size", batch_size, 1))
            self._endpoint.define(name, dynamic._receive)
            return dynamic
        queue = Queue(timeout)
        self._endpoint.define(name, _receiver(queue.enqueue, batch_size, device))
        return queue

    def undefine(self, name: str) -> None:
        """Waits for the function's running handlers. An unknown name is ignored."""
        self._endpoint.undefine(_arguments.text("name", name))
        if handler := self._handlers.pop(name, None):
            handler.retire()

    def _call(
        self, peer: str, function: str, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Call:
        _arguments.text("a peer's name", peer)
        return self._endpoint.call(
            peer, _arguments.text("a function's name", function), args, kwargs
        )

    def _define(
        self,
        name: str,
        function: Callable[..., object],
        is_deferred: bool,
        batch_size: int | None,
        device: str,
    ) -> None:
        _arguments.text("name", name)
        handler = Handler(self._endpoint, name, _checks.function("function", function), is_deferred)
        self._endpoint.define(name, _receiver(handler.start, batch_size, device))
        self._handlers[name] = handler


def _receiver(start: Callable[[Work], object], batch_size: int | None, device: str) -> Receiver:
    if batch_size is None:
        return lambda request: start(alone(request))
    return FixedBatches(batch_size, device, start)
