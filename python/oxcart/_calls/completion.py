"""Waits for several futures, as concurrent.futures does for its own."""

import math
import select
import time
from collections.abc import Generator, Iterable, Iterator, Mapping
from concurrent.futures import ALL_COMPLETED, FIRST_COMPLETED, FIRST_EXCEPTION
from datetime import timedelta
from typing import Any, NamedTuple, TypeAlias

from oxcart import _checks
from oxcart._core import Future, Mailbox
from oxcart._errors import Timeout

Futures: TypeAlias = Iterable[Future] | Mapping[Any, Future]

_LONGEST_POLL = 86_400.0  # Seconds. poll's own limit is 24 days.


class DoneAndNotDone(NamedTuple):
    done: set[Future]
    not_done: set[Future]


def wait(
    fs: Futures, timeout: float | None = None, return_when: str = ALL_COMPLETED
) -> DoneAndNotDone:
    """Waits until `return_when` holds, or for `timeout` seconds. It cancels nothing.

    `fs` may be a dict with futures as its values or as its keys.
    """
    _checks.choice("return_when", return_when, ALL_COMPLETED, FIRST_COMPLETED, FIRST_EXCEPTION)
    futures, deadline = _distinct(fs), _deadline(timeout)
    if return_when == ALL_COMPLETED:
        for future in futures:
            if not future._ends_within(deadline - time.monotonic()):
                break
    else:
        for future in _as_they_end(futures.copy(), deadline):
            if return_when == FIRST_COMPLETED or _has_failed(future):
                break
    done = {future for future in futures if future.done()}
    return DoneAndNotDone(done, set(futures) - done)


def as_completed(fs: Futures, timeout: float | None = None) -> Iterator[Future]:
    """Gives each future as it ends. It raises Timeout if some are left `timeout` seconds from now.

    `fs` may be a dict with futures as its values or as its keys.
    """
    futures, deadline = _distinct(fs), _deadline(timeout)

    def give() -> Iterator[Future]:
        total = len(futures)
        if left := (yield from _as_they_end(futures, deadline)):
            message = f"{left} of {total} futures had not ended within {timeout} s; they go on"
            raise Timeout(message, may_have_run=True)

    return give()


def _distinct(fs: Futures) -> list[Future]:
    if isinstance(fs, Mapping) and not isinstance(next(iter(fs), None), Future):
        fs = fs.values()
    if not isinstance(fs, Iterable):
        raise TypeError(f"fs must be a list, set or dict of futures, not {type(fs).__name__}")
    return list(dict.fromkeys(map(_checked, fs)))


def _checked(future: Future) -> Future:
    if (kind := type(future)) is not Future:
        raise TypeError(f"fs must hold only oxcart.Future, not {kind.__module__}.{kind.__name__}")
    return future


def _deadline(timeout: Any) -> float:
    if isinstance(timeout, timedelta):
        timeout = timeout.total_seconds()
    if hasattr(timeout, "__float__") and timeout < 0:  # What is left of a deadline may be.
        timeout = 0
    return math.inf if timeout is None else time.monotonic() + _checks.seconds("timeout", timeout)


def _has_failed(future: Future) -> bool:
    # `exception` counts as reading a call's error, which would then never be logged.
    return not future.cancelled() and (future._has_call_error() or future.exception() is not None)


def _as_they_end(futures: list[Future], deadline: float) -> Generator[Future, None, int]:
    """Returns how many are left. It empties `futures`, so that no result is kept once given."""
    pending = dict(enumerate(futures))
    futures.clear()
    for ticket in [ticket for ticket, future in pending.items() if future.done()]:
        yield pending.pop(ticket)
    if len(pending) > 1:
        mailbox, poll = Mailbox(), select.poll()
        poll.register(mailbox, select.POLLIN)
        for ticket in pending:
            pending[ticket]._notify(mailbox, ticket)
        while len(pending) > 1:
            left = max(deadline - time.monotonic(), 0)
            if not poll.poll(1000 * min(left, _LONGEST_POLL)) and left == 0:
                return len(pending)
            for ticket in mailbox.take():
                yield pending.pop(ticket)
    # The last is awaited as `result` does it, which is quicker and notices a deadlock.
    for ticket in list(pending):
        if pending[ticket]._ends_within(deadline - time.monotonic()):
            yield pending.pop(ticket)
    return len(pending)
