"""A call, as the Rpc that serves it sees it."""

import time
from collections.abc import Callable
from typing import Any, TypeAlias

from oxcart import _core
from oxcart.moolib._packing import pack

# The caller's id, the number of this sending, and that of an earlier one which may have run.
Stamp: TypeAlias = tuple[int, int, int | None]


class MoolibExpired(Exception):
    """The server's own timeout has passed. Callers know this, like the next, by its name."""


class MoolibUndefined(Exception):
    """The function was undefined before the call could start."""


class Request:
    """Dropping one that is unanswered fails the call."""

    def __init__(self, run: _core.Run, timeout: Callable[[], float]) -> None:
        self.args: tuple[Any, ...] = ()
        self.kwargs: dict[str, Any] = {}
        self.arrived = time.monotonic()
        self._timeout = timeout
        self._unanswered = [run]  # Popping is atomic, and a run must be answered only once.

    def answer(self, value: object) -> None:
        packed = pack(value)
        if time.monotonic() - self.arrived > self._timeout():
            self.fail(MoolibExpired())
        elif run := self._take():
            run.reply(packed)

    def fail(self, error: BaseException) -> None:
        if run := self._take():
            run.fail(error)

    def _take(self) -> _core.Run | None:
        try:
            return self._unanswered.pop()
        except IndexError:
            return None


class RepeatGuard:
    """Lets a call that is sent again run only on a server that cannot have had it before."""

    def __init__(self) -> None:
        self._first_heard: dict[int, int] = {}

    def check(self, stamp: Stamp) -> None:
        caller, number, earlier = stamp
        first = self._first_heard[caller] = min(number, self._first_heard.get(caller, number))
        if earlier is not None and earlier >= first:
            raise ConnectionError("the link was lost with the call in flight; it is not run twice")
