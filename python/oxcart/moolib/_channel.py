"""Hands items to threads and asyncio tasks, both first in, first out."""

import asyncio
import threading
from collections import deque
from collections.abc import Callable, Generator
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Generic, TypeVar

from oxcart.moolib._futures import wake

T = TypeVar("T")


@dataclass(eq=False)
class _Waiter(Generic[T]):
    wake: Callable[[], bool]  # False if it cannot be woken any more.
    given: list[T] = field(default_factory=list)


class Channel(Generic[T]):
    """A waiter that is cancelled or interrupted takes nothing with it."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._items: deque[T] = deque()
        self._waiters: deque[_Waiter[T]] = deque()

    def __len__(self) -> int:
        return len(self._items)

    def put(self, item: T) -> None:
        with self._lock:
            self._items.append(item)
            self._hand_out()

    def take_while(self, is_wanted: Callable[[T, list[T]], bool]) -> list[T]:
        """Takes the oldest items, without waiting. `is_wanted` also sees those taken so far."""
        taken: list[T] = []
        with self._lock:
            while self._items and is_wanted(self._items[0], taken):
                taken.append(self._items.popleft())
        return taken

    def get(self) -> T:
        woken = threading.Event()

        def wake_thread() -> bool:
            woken.set()
            return True

        waiter = self._enrol(wake_thread)
        try:
            while not woken.wait(0.1):  # A signal that another thread takes is noticed on waking.
                pass
        except BaseException:
            self._withdraw(waiter)
            raise
        return waiter.given[0]

    def get_async(self) -> Generator[Any, None, T]:
        woken = asyncio.get_running_loop().create_future()
        if taken := self.take_while(lambda _, taken: not taken):
            return taken[0]
        waiter = self._enrol(partial(wake, woken))
        try:
            yield from woken
        except BaseException:
            self._withdraw(waiter)
            raise
        return waiter.given[0]

    def _enrol(self, wake: Callable[[], bool]) -> _Waiter[T]:
        waiter = _Waiter[T](wake)
        with self._lock:
            self._waiters.append(waiter)
            self._hand_out()
        return waiter

    def _withdraw(self, waiter: _Waiter[T]) -> None:
        with self._lock:
            if waiter in self._waiters:
                self._waiters.remove(waiter)
            self._items.extendleft(waiter.given)
            self._hand_out()

    def _hand_out(self) -> None:
        while self._items and self._waiters:
            waiter = self._waiters.popleft()
            waiter.given.append(self._items.popleft())
            if not waiter.wake():
                self._items.appendleft(waiter.given.pop())
