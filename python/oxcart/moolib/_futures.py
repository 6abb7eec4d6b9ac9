"""Future and AllReduce: what programs hold of an operation in flight."""

import asyncio
import math
import threading
import time
from collections.abc import Callable, Generator
from contextlib import suppress
from functools import partial
from typing import Any

from oxcart.moolib import _arguments

_LOOK_EVERY = 0.1  # Seconds, for a waiter to notice a timeout.


class Operation:
    """Ends once, in a value or an error. Any thread may use it.

    The error is text, since an exception would keep frames alive, and the Rpcs in them open.
    """

    def __init__(self) -> None:
        self.value: Any = None
        self.error: str | None = None
        self.has_ended = False
        self.is_cancelled = False  # It may still end.
        self._lock = threading.RLock()
        self._listeners: list[Callable[[], object]] = []

    def done(self) -> bool:
        self.poll()
        return self.has_ended or self.is_cancelled

    def poll(self) -> None:
        """Catches up with what has happened, without waiting."""

    def block(self, seconds: float) -> None:
        """Returns once it may be done, or after `seconds`."""
        raise NotImplementedError

    def when_done(self, listener: Callable[[], object]) -> None:
        """`listener` must neither block nor raise."""
        with self._lock:
            self._listeners.append(listener)
            if self.has_ended or self.is_cancelled:
                self._notify()

    def end(self, value: object = None, error: str | None = None) -> None:
        with self._lock:
            if not self.has_ended:
                self.value, self.error = value, error
                self.has_ended, self.is_cancelled = True, False
                self._notify()

    def cancel(self) -> None:
        with self._lock:
            if not self.done():
                self.is_cancelled = True
                self._notify()

    def _notify(self) -> None:
        while self._listeners:
            self._listeners.pop()()


def wake(future: asyncio.Future[None]) -> bool:
    """From any thread. False if the future's loop has closed."""

    def resolve() -> None:
        if not future.done():
            future.set_result(None)

    with suppress(RuntimeError):
        future.get_loop().call_soon_threadsafe(resolve)
        return True
    return False


class RpcError:
    """What `exception()` returns. It is not an exception."""

    def __init__(self, message: str) -> None:
        self._message = message

    def __str__(self) -> str:
        return self._message

    def __repr__(self) -> str:
        return f"RpcError({self._message!r})"


class _Handle:
    def __init__(self, operation: Operation) -> None:
        self._operation = operation

    def result(self, timeout: float = math.inf) -> Any:
        """Waits, then returns the value or raises RuntimeError. Any number of times."""
        self.wait(timeout)
        operation = self._operation
        if operation.is_cancelled:
            raise RuntimeError("the operation was cancelled")
        if operation.error is not None:
            raise RuntimeError(operation.error)
        return operation.value

    get = result

    def wait(self, seconds: float = math.inf, /) -> None:
        """Raises RuntimeError if `seconds` pass first. The operation then carries on."""
        deadline = time.monotonic() + _arguments.seconds("the timeout", seconds)
        while not self._operation.done():
            if (left := deadline - time.monotonic()) <= 0:
                raise RuntimeError(f"Future timed out after {seconds} s; the operation carries on")
            self._operation.block(min(left, _LOOK_EVERY))

    def done(self) -> bool:
        """True after success, failure or cancellation."""
        return self._operation.done()

    def exception(self) -> RpcError | None:
        """Never waits. None unless the operation has failed."""
        self._operation.poll()
        error = self._operation.error
        return None if error is None else RpcError(error)

    def cancel(self) -> None:
        """Ends the waiting on this side only."""
        self._operation.cancel()

    def __await__(self) -> Generator[Any, None, Any]:
        if not self.done():
            woken = asyncio.get_running_loop().create_future()
            self._operation.when_done(partial(wake, woken))
            yield from woken
        if self._operation.is_cancelled:
            raise asyncio.CancelledError
        return self.result()

    def __iter__(self) -> Generator[Any, None, Any]:
        return self.__await__()


class Future(_Handle):
    """A call in flight. A reply that comes after `cancel` replaces the cancellation."""


class AllReduce(_Handle):
    """An all-reduce in flight. `cancel` withdraws this member, which stalls the others."""

    def __await__(self) -> Generator[Any, None, Any]:
        # A lone member's are done at once, and its loop must not starve the task that updates.
        yield from asyncio.sleep(0).__await__()
        return (yield from super().__await__())
