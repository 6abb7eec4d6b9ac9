"""A call, as the Rpc that serves it sees it."""

import threading
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple, Protocol, TypeAlias

from oxcart import _checks, _core
from oxcart.moolib import _log, _threads
from oxcart.moolib._packing import pack

# The caller's id, the number of this sending, and that of an earlier one which may have run.
Stamp: TypeAlias = tuple[int, int, int | None]


class MoolibExpired(Exception):
    """The server's own timeout has passed. Callers know this, like the next, by its name."""


class MoolibUndefined(Exception):
    """The function was undefined before the call could start."""


class Reply(Protocol):
    def __call__(self, value: object, /) -> None: ...
    def fail(self, error: BaseException, /) -> None: ...


class Request(NamedTuple):
    """One call, or a batch of them."""

    reply: Reply
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


class RpcDeferredReturn:
    """Answers once, at any time and from any thread. Dropping it unanswered fails the call."""

    def __init__(self, run: _core.HandlerRun, timeout: Callable[[], float]) -> None:
        self._unanswered = [run]  # Popping is atomic, and a run must be answered only once.
        self._arrived, self._timeout = time.monotonic(), timeout

    def __call__(self, value: object, /) -> None:
        """If `value` cannot be pickled, this raises and the call fails."""
        try:
            run = self._unanswered.pop()
        except IndexError:
            raise RuntimeError("this call has been answered already") from None
        try:
            packed = pack(value)
        except Exception as error:
            run.fail(error)
            raise
        if time.monotonic() - self._arrived > self._timeout():
            run.fail(MoolibExpired())
        else:
            run.reply(packed)

    def fail(self, error: BaseException, /) -> None:
        """Gives the caller a RuntimeError that describes `error`, unless it has an answer."""
        _checks.instance("error", error, BaseException)
        with suppress(IndexError):
            self._unanswered.pop().fail(error)


class RepeatGuard:
    """Lets a call that is sent again run only on a server that cannot have had it before."""

    def __init__(self) -> None:
        self._first_heard: dict[int, int] = {}

    def check(self, stamp: Stamp) -> None:
        caller, number, earlier = stamp
        first = self._first_heard[caller] = min(number, self._first_heard.get(caller, number))
        if earlier is not None and earlier >= first:
            raise ConnectionError("the link was lost with the call in flight; it is not run twice")


class Handler:
    """Runs a function on the pool of threads. A deferred one takes the reply handle first."""

    def __init__(
        self, name: str, function: Callable[..., object], is_deferred: bool, closed: threading.Event
    ) -> None:
        self._name, self._function, self._is_deferred = name, function, is_deferred
        self._closed, self._is_retired = closed, False
        self._changed = threading.Condition()
        self._running: set[int] = set()  # Threads.

    def start(self, request: Request) -> None:
        _threads.submit(partial(self._run, request))

    def retire(self) -> None:
        """Starts no more runs, and waits for those of other threads."""
        with self._changed:
            self._is_retired = True
            self._changed.wait_for(lambda: self._running <= {threading.get_ident()})

    def _run(self, request: Request) -> None:
        reply, args, kwargs = request
        with self._changed:
            if self._is_retired or self._closed.is_set():
                reply.fail(MoolibUndefined())
                return
            self._running.add(threading.get_ident())
        try:
            if self._is_deferred:
                self._function(reply, *args, **kwargs)
            else:
                reply(self._function(*args, **kwargs))
        except BaseException as error:
            if not self._closed.is_set():
                trace = traceback.format_exc().rstrip()
                _log.error(f"the function {self._name!r} raised:\n{trace}")
            reply.fail(error)
        finally:
            with self._changed:
                self._running.remove(threading.get_ident())
                self._changed.notify_all()
