"""Calls with moolib's terms: one adjustable timeout, and sending again after a lost link."""

import itertools
import secrets
import time
from collections.abc import Callable
from contextlib import suppress

import oxcart
from oxcart.moolib._addresses import native_name
from oxcart.moolib._futures import Operation
from oxcart.moolib._packing import Packed, unpack
from oxcart.moolib._requests import MoolibExpired, MoolibUndefined


class Caller:
    """What one Rpc's calls share."""

    def __init__(self, peer: Callable[[], oxcart.Peer]) -> None:
        self.timeout = 120.0
        self.pending: set[Call] = set()
        self.resolved: set[tuple[str, str]] = set()  # Functions that are known to have existed.
        self._peer = peer
        self._id = secrets.randbits(63)
        self._numbers = itertools.count()

    def send(
        self, to: str, function: str, arguments: Packed, earlier: int | None
    ) -> tuple[int, oxcart.Future]:
        number = next(self._numbers)
        stamp = self._id, number, earlier
        return number, self._peer().submit(native_name(to), function, stamp, arguments)

    def poll(self) -> None:
        """For the calls that nobody is waiting for."""
        for call in self.pending.copy():
            call.poll()

    def close(self) -> None:
        """Before the peer closes. Calls that have no answer yet are cancelled."""
        for call in self.pending.copy():
            call.cancel()
        self.pending.clear()


class Call(Operation):
    """`function` is the name in messages, and `native` the one that the peer defines."""

    def __init__(
        self, caller: Caller, to: str, function: str, native: str, arguments: Packed
    ) -> None:
        super().__init__()
        self._caller, self._to, self._function, self._native = caller, to, function, native
        self._arguments = arguments
        self._started = time.monotonic()
        self._earlier: int | None = None
        self._sent: oxcart.Future | None
        self._number, self._sent = caller.send(to, native, arguments, None)
        caller.pending.add(self)

    def poll(self) -> None:
        with self._lock:
            sent = self._sent
            if sent is None:
                return
            if sent.done():
                self._conclude(sent)
            elif self._age() >= self._caller.timeout and sent.cancel():
                error = sent.exception()
                if error and error.may_have_run:  # A missing function would have been reported.
                    self._resolve()
                self._time_out()

    def block(self, seconds: float) -> None:
        if sent := self._sent:
            with suppress(oxcart.Timeout):
                sent.exception(min(seconds, max(self._caller.timeout - self._age(), 0)))

    def when_done(self, listener: Callable[[], object]) -> None:
        with self._lock:
            super().when_done(listener)
            self._watch()

    def end(self, value: object = None, error: str | None = None) -> None:
        super().end(value, error)
        self._forget()

    def _forget(self) -> None:
        self._sent, self._arguments = None, (b"", [])
        self._caller.pending.discard(self)

    def _watch(self) -> None:
        if self._sent and self._listeners:
            self._sent.add_done_callback(lambda _: self.poll())

    def _age(self) -> float:
        return time.monotonic() - self._started

    def _conclude(self, sent: oxcart.Future) -> None:
        match error := sent.exception():
            case None:
                self._resolve()
                self._deliver(sent.result())
            case oxcart.PeerLost() | oxcart.Cancelled():
                self._send_again(error.may_have_run)
            case oxcart.NoSuchFunction() if not self._is_resolved():
                missing = f"{self._to}::'{self._function}'"
                self.end(error=f"RPC remote function {missing} does not exist")
            case oxcart.NoSuchFunction() | oxcart.RemoteError(type_name=MoolibUndefined.__name__):
                self.end(error="Remote function not found")
            case oxcart.RemoteError(type_name=MoolibExpired.__name__):
                self._resolve()
                self._time_out()
            case _:
                if error.may_have_run:
                    self._resolve()
                self._fail(str(error))

    def _deliver(self, result: Packed) -> None:
        try:
            value = unpack(result)
        except Exception as error:
            self._fail(f"its result cannot be decoded: {type(error).__name__}: {error}")
        else:
            self.end(value)

    def _send_again(self, may_have_run: bool) -> None:
        if may_have_run:
            self._earlier = self._number
        try:
            self._number, self._sent = self._caller.send(
                self._to, self._native, self._arguments, self._earlier
            )
        except oxcart.Error:  # This Rpc has closed.
            self._forget()
            self.cancel()
        self._watch()

    def _resolve(self) -> None:
        self._caller.resolved.add((self._to, self._native))

    def _is_resolved(self) -> bool:
        return (self._to, self._native) in self._caller.resolved

    def _time_out(self) -> None:
        function = self._function if self._is_resolved() else "<unknown>"
        self.end(error=f"Call ({self._to}::{function}) timed out")

    def _fail(self, reason: str) -> None:
        self.end(error=f"Call ({self._to}::{self._function}) failed: {reason}")
