"""Closes a pool's envs, each within a time of its own, and then ends the workers."""

import signal
import threading
import time
from collections import deque
from collections.abc import Callable, Mapping
from typing import Any, NoReturn, Protocol

from oxcart import _core
from oxcart._errors import Error, describe_error
from oxcart._logs import logger
from oxcart._processes.finalization import finalize, join_threads

GRACE = 5.0  # Seconds for each env to close, and before that for the orders in flight.
INTERRUPT = signal.SIGRTMIN + 3  # One that neither launchers nor envs have a use for.
CLOSE = b"close"  # The order to close one env, which `close_env` answers.
# The orders that follow a worker's last `CLOSE`, for `wind_up`. Each has its own grace.
LAST_ORDERS = {b"joining a worker's threads": join_threads, b"ending a worker": finalize}

_TIME_TO_YIELD = 1.0  # Seconds that an env has to give way, before its worker is killed.
_INSPECT_EVERY = 0.005  # A worker's end does not wake the pool.


class Worker(Protocol):
    def poll(self) -> str | None: ...
    def interrupt(self) -> None: ...
    def kill(self) -> None: ...


class Interrupted(BaseException):
    """Raised in an env that is out of time. Its worker then heeds only orders to close."""


def allow_interrupts() -> None:
    def interrupt(*_: object) -> NoReturn:
        raise Interrupted("its pool is closing, and it is out of time")

    signal.signal(INTERRUPT, interrupt)


def close_env(name: str, env: Any) -> bytes:
    return _attempt(name, lambda: hasattr(env, "close") and env.close())


def wind_up(order: bytes) -> bytes:
    return _attempt(order.decode(), LAST_ORDERS[order])


def _attempt(name: str, work: Callable[[], object]) -> bytes:
    """Returns what went wrong, if anything did."""
    try:
        work()
    except BaseException as error:
        return f"{name} {describe_failure(error)}".encode(errors="backslashreplace")
    return b""


def describe_failure(error: BaseException) -> str:
    type_name, message, trace = describe_error(error)
    return f"raised {type_name}: {message}\n\nIn its worker:\n{trace.rstrip()}"


def raise_closed(by_finalizer: bool) -> NoReturn:
    """A pool that is in use is finalized only at exit, when other threads are to end in silence."""
    if by_finalizer and threading.current_thread() is not threading.main_thread():
        raise SystemExit
    raise Error("the EnvPool is closed")


def close_envs(
    channel: _core.EnvChannel, workers: Mapping[int, Worker], envs_in_slot: list[int], grace: float
) -> None:
    """However it ends, as by Ctrl-C, the workers are gone afterwards."""
    try:
        closings = [
            _Closing(channel, *each, envs_in_slot[each[0]], grace) for each in workers.items()
        ]
        while closings := [closing for closing in closings if closing.advance()]:
            channel.wait(1, _INSPECT_EVERY)
    finally:
        for worker in workers.values():
            worker.kill()


class _Closing:
    """Of one worker. It is given one order at a time, after those that it has already."""

    def __init__(
        self, channel: _core.EnvChannel, index: int, worker: Worker, envs_in_slot: int, grace: float
    ) -> None:
        self._channel, self._index, self._worker, self._grace = channel, index, worker, grace
        self._slots = range(*channel.envs_of(index))
        self._orders = deque((slot, CLOSE) for _ in range(envs_in_slot) for slot in self._slots)
        self._orders += ((self._slots[0], order) for order in LAST_ORDERS)
        self._has_ordered = self._has_interrupted = False
        self._deadline = time.monotonic() + grace

    def advance(self) -> bool:
        """Returns whether the worker has more to do."""
        channel = self._channel
        notes = channel.take(self._own(channel.failed() + channel.answered()))
        if self._has_ordered:
            for note in notes.values():
                logger.warning("closing an EnvPool: %s", note.decode(errors="replace"))
        if not self._own(channel.busy()):
            if not self._orders:
                return False
            slot, order = self._orders.popleft()
            channel.send([slot], [order])
            self._has_ordered, self._has_interrupted = True, False
            self._deadline = time.monotonic() + self._grace
        if end := self._worker.poll():
            return self._give_up(end) if self._orders else self._dismiss()
        if time.monotonic() > self._deadline:
            if self._has_interrupted:
                return self._give_up(f"was stuck for over {self._grace:g} s, and is killed")
            self._worker.interrupt()
            self._has_interrupted, self._deadline = True, time.monotonic() + _TIME_TO_YIELD
        return True

    def _give_up(self, reason: str) -> bool:
        logger.warning("closing an EnvPool: its worker %d %s", self._index, reason)
        self._worker.kill()
        return self._dismiss()

    def _dismiss(self) -> bool:
        self._channel.reset_worker(self._index)
        self._channel.take(self._own(self._channel.failed() + self._channel.answered()))
        return False

    def _own(self, slots: list[int]) -> list[int]:
        return [slot for slot in slots if slot in self._slots]
