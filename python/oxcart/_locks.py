"""Takes a lock with a timeout, which a `with` statement cannot do."""

from _thread import LockType, RLock
from collections.abc import Callable
from typing import TypeVar

T = TypeVar("T")


def call_holding(lock: LockType | RLock, timeout: float | None, work: Callable[[], T]) -> T | None:
    """Returns None if `lock` is not to be had in time. Ctrl-C never leaves it held.

    Python handles signals after each call that it makes, and on entering a function. So `acquire`
    before a `try` can leak the lock, and so can a context manager that is written in Python.
    """
    outcome: list[bool] = []
    try:
        # No Python code runs between taking the lock and noting it.
        outcome.extend(map(lock.acquire, [True], [-1 if timeout is None else timeout]))
        return work() if outcome == [True] else None
    finally:
        if outcome == [True]:
            lock.release()
