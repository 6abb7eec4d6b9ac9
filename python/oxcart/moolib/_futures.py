"""moolib's futures, over the native one.

They add a timeout that can change in flight, a cancellation that stays on this side, and sending a
call again after a lost link.
"""

import asyncio
import concurrent.futures
import math
import threading
import time
from collections.abc import Callable, Generator, Hashable
from contextlib import suppress
from typing import Any, NamedTuple

import oxcart
from oxcart.moolib import _arguments
from oxcart.moolib._endpoint import SERVICES, Endpoint, native_name
from oxcart.moolib._packing import Packed, pack, unpack
from oxcart.moolib._requests import MoolibExpired, MoolibUndefined

_POLL_EVERY = 0.1  # Seconds, for a waiter to notice a timeout.


class RpcError(str):
    """What `exception()` returns. A real exception would keep frames, and so Rpcs, alive."""


class Outcome(NamedTuple):
    value: Any = None
    error: RpcError | None = None


class Operation:
    """What a Future and an AllReduce have in common. Any thread may use it."""

    def __init__(self, endpoint: Endpoint) -> None:
        self._endpoint, self._started = endpoint, time.monotonic()
        self._lock = threading.RLock()
        self._native: oxcart.Future | None = None
        self._outcome: Outcome | None = None  # It may still come after a cancellation.
        self._settled = concurrent.futures.Future[Outcome | None]()  # None for a cancellation.
        self._settled.set_running_or_notify_cancel()  # So that no waiter can cancel it.
        self._is_watched = False

    def result(self, timeout: float = math.inf) -> Any:
        """Waits, then returns the value or raises RuntimeError. Any number of times."""
        self.wait(timeout)
        if self._outcome is None:
            raise RuntimeError("the operation was cancelled")
        if self._outcome.error:
            raise RuntimeError(str(self._outcome.error))
        return self._outcome.value

    get = result

    def wait(self, seconds: float = math.inf, /) -> None:
        """Raises RuntimeError if `seconds` pass first. The operation then carries on."""
        deadline = time.monotonic() + _arguments.seconds("the timeout", seconds)
        while not self.done():
            if (left := deadline - time.monotonic()) <= 0:
                raise RuntimeError(f"Future timed out after {seconds} s; the operation carries on")
            with suppress(TimeoutError):
                (self._native or self._settled).exception(min(left, _POLL_EVERY))

    def done(self) -> bool:
        """True after success, failure or cancellation."""
        with self._lock:
            if self._native and self._native.done():
                self._conclude(self._native)
            if self._outcome is None:
                self._expire(time.monotonic() - self._started >= self._endpoint.timeout)
            return self._settled.done()

    def exception(self) -> RpcError | None:
        """Never waits. None unless the operation has failed."""
        return self._outcome.error if self.done() and self._outcome else None

    def cancel(self) -> None:
        """Ends the waiting on this side only. An answer that comes later replaces this."""
        with self._lock:
            if not self.done():
                self._settled.set_result(None)

    def __await__(self) -> Generator[Any, None, Any]:
        if not self.done():
            self._watch()
            yield from asyncio.wrap_future(self._settled)
        if self._outcome is None:
            raise asyncio.CancelledError
        return self.result()

    def __iter__(self) -> Generator[Any, None, Any]:
        return self.__await__()

    def _conclude(self, native: oxcart.Future) -> None:
        """Ends the operation, or else replaces or drops its native future, which is done."""
        raise NotImplementedError

    def _expire(self, is_late: bool) -> None:
        """Ends the operation if there is no use in waiting any longer."""
        raise NotImplementedError

    def _watch(self) -> None:
        """Has the native future's end noticed at once, by those who do not poll."""
        with self._lock:
            self._is_watched = True
            if self._native:
                self._native.add_done_callback(lambda _: self.done())

    def _end(self, value: object = None, error: str | None = None) -> None:
        self._outcome = Outcome(value, None if error is None else RpcError(error))
        self._native = None
        self._endpoint.pending.discard(self)
        if not self._settled.done():
            self._settled.set_result(self._outcome)


class Future(Operation):
    """A call in flight. `function` is the name in messages, and `defined_as` the peer's."""

    def __init__(
        self, endpoint: Endpoint, to: str, function: str, defined_as: str, arguments: Packed
    ) -> None:
        super().__init__(endpoint)
        self._to, self._function, self._defined_as = to, function, defined_as
        self._arguments: Packed | None = arguments
        self._may_have_run: int | None = None  # The number of an earlier sending.
        self._send()
        endpoint.pending.add(self)

    def _send(self) -> None:
        endpoint = self._endpoint
        self._number = next(endpoint.call_numbers)
        stamp = endpoint.caller_id, self._number, self._may_have_run
        to = native_name(self._to)
        self._native = endpoint.peer().submit(to, self._defined_as, stamp, self._arguments)
        if self._is_watched:
            self._watch()

    def _when_answered(self, callback: Callable[[Outcome], object]) -> None:
        self._settled.add_done_callback(lambda done: (got := done.result()) and callback(got))
        self._watch()

    def _conclude(self, native: oxcart.Future) -> None:
        error = native.exception()
        if isinstance(error, oxcart.PeerLost | oxcart.Cancelled):
            self._send_again(error.may_have_run)
            return
        self._note_existence(error)
        match error:
            case None:
                self._deliver(native.result())
            case oxcart.NoSuchFunction() if not self._has_existed():
                missing = f"{self._to}::'{self._function}'"
                self._end(error=f"RPC remote function {missing} does not exist")
            case oxcart.NoSuchFunction() | oxcart.RemoteError(type_name=MoolibUndefined.__name__):
                self._end(error="Remote function not found")
            case oxcart.RemoteError(type_name=MoolibExpired.__name__):
                self._time_out()
            case _:
                self._fail(str(error))

    def _expire(self, is_late: bool) -> None:
        if is_late and self._native and self._native.cancel():
            self._note_existence(self._native.exception())
            self._time_out()

    def _send_again(self, may_have_run: bool) -> None:
        if may_have_run:
            self._may_have_run = self._number
        try:
            self._send()
        except oxcart.Error:  # This Rpc has closed.
            self._native = None
            self._endpoint.pending.discard(self)
            self.cancel()

    def _deliver(self, result: Packed) -> None:
        try:
            value = unpack(result)
        except Exception as error:
            self._fail(f"its result cannot be decoded: {type(error).__name__}: {error}")
        else:
            self._end(value)

    def _note_existence(self, error: oxcart.Error | None) -> None:
        """moolib's messages tell a function that is known to have existed from any other."""
        if error is None or error.may_have_run:
            self._endpoint.known_functions.add((self._to, self._defined_as))

    def _has_existed(self) -> bool:
        return (self._to, self._defined_as) in self._endpoint.known_functions

    def _time_out(self) -> None:
        function = self._function if self._has_existed() else "<unknown>"
        self._end(error=f"Call ({self._to}::{function}) timed out")

    def _fail(self, reason: str) -> None:
        self._end(error=f"Call ({self._to}::{self._function}) failed: {reason}")

    def _end(self, value: object = None, error: str | None = None) -> None:
        self._arguments = None
        super()._end(value, error)


def ask(endpoint: Endpoint, to: str, service: Hashable, method: str, *args: object) -> Future:
    """Calls a method of one of the `services` of the peer `to`, which may be this one."""
    return Future(endpoint, to, method, SERVICES, pack(((service, method, *args), {})))
