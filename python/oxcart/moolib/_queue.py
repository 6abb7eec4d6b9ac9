"""Queues of calls, for asyncio to serve."""

import asyncio
import concurrent.futures
import math
import threading
import time
from collections import deque
from collections.abc import Generator
from typing import Any

from oxcart.moolib._batched_calls import join_dynamic, outline
from oxcart.moolib._requests import MoolibExpired, Request


class Queue:
    """`await queue` gives `(reply, args, kwargs)`. `Rpc.define_queue` makes one.

    With `most`, an await joins up to so many of the queued calls, or else takes the next to arrive.
    """

    def __init__(self, timeout: float = math.inf, most: int | None = None, /) -> None:
        self._timeout, self._most = timeout, most
        self._lock = threading.RLock()
        self._entries: deque[tuple[float, object, Request]] = deque()  # With arrival and outline.
        self._waiters: list[concurrent.futures.Future[None]] = []

    def enqueue(self, request: Request, /) -> None:
        now = time.monotonic()
        with self._lock:
            while self._entries and self._entries[0][0] < now - self._timeout:
                self._entries.popleft()[2].reply.fail(MoolibExpired())
            self._entries.append((now, outline(request) if self._most else None, request))
            # All are woken, oldest first, so that one which is cancelled takes nothing with it.
            for waiter in self._waiters:
                if not waiter.done() and waiter.set_running_or_notify_cancel():
                    waiter.set_result(None)

    def __await__(self) -> Generator[Any, None, Request]:
        taken = self._take(self._most or 1)
        while not taken:
            yield from self._await_arrival()
            taken = self._take(1)
        return join_dynamic(taken) if self._most else taken[0]

    def __iter__(self) -> Generator[Any, None, Request]:
        return self.__await__()

    def _take(self, most: int) -> list[Request]:
        """The oldest calls, as far as their outlines are equal."""
        taken: list[Request] = []
        with self._lock:
            wanted = self._entries[0][1] if self._entries else None
            while self._entries and len(taken) < most and self._entries[0][1] == wanted:
                taken.append(self._entries.popleft()[2])
        return taken

    def _await_arrival(self) -> Generator[Any, None, None]:
        waiter = concurrent.futures.Future[None]()
        with self._lock:
            if self._entries:
                return
            self._waiters.append(waiter)
        try:
            yield from asyncio.wrap_future(waiter, loop=asyncio.get_running_loop())
        finally:
            with self._lock:
                self._waiters.remove(waiter)
