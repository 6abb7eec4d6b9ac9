"""moolib's Rpc."""

import secrets
import weakref
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from oxcart import _checks
from oxcart.moolib import _arguments, _threads
from oxcart.moolib._batched_calls import FixedBatches
from oxcart.moolib._endpoint import Endpoint, Receiver, native_name
from oxcart.moolib._futures import Future, Outcome
from oxcart.moolib._packing import pack
from oxcart.moolib._queue import Queue
from oxcart.moolib._requests import Handler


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
        self._endpoint.timeout = _arguments.seconds("the timeout", seconds)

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
        if _arguments.text("a peer's name", peer) == self._endpoint.name:
            raise RuntimeError(f"the Rpc {peer!r} cannot call itself")
        defined_as = native_name(_arguments.text("a function's name", function))
        arguments = pack((args, kwargs))
        with _arguments.runtime_errors():
            return Future(self._endpoint, peer, function, defined_as, arguments)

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

        def report(outcome: Outcome) -> None:
            _threads.submit(partial(callback, outcome.value, outcome.error and str(outcome.error)))

        self.async_(peer, function, *args, **kwargs)._when_answered(report)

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
        name, timeout = _arguments.text("name", name), self._endpoint.timeout
        most = None
        if dynamic_batching and batch_size is not None:
            most, batch_size = _arguments.integer("batch_size", batch_size, 1), None
        queue = Queue(timeout, most)
        self._endpoint.define(name, _receiver(queue.enqueue, batch_size, device))
        return queue

    def undefine(self, name: str) -> None:
        """Waits for the function's running handlers. An unknown name is ignored."""
        self._endpoint.undefine(_arguments.text("name", name))
        if handler := self._handlers.pop(name, None):
            handler.retire()

    def _define(
        self,
        name: str,
        function: Callable[..., object],
        is_deferred: bool,
        batch_size: int | None,
        device: str,
    ) -> None:
        _arguments.text("name", name)
        _checks.function("function", function)
        handler = Handler(name, function, is_deferred, self._endpoint.closed)
        self._endpoint.define(name, _receiver(handler.start, batch_size, device))
        self._handlers[name] = handler


def _receiver(start: Receiver, batch_size: int | None, device: str) -> Receiver:
    return start if batch_size is None else FixedBatches(batch_size, device, start)
