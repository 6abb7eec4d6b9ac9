"""Queues of calls, for asyncio to serve."""

import math
import time
from collections.abc import Generator
from typing import Any, NamedTuple

from oxcart.moolib._call_batches import join_dynamic, outline
from oxcart.moolib._channel import Channel
from oxcart.moolib._replies import Work
from oxcart.moolib._requests import MoolibExpired, Request


class _Entry(NamedTuple):
    arrived: float
    item: Any
    outline: object = None


class Queue:
    """`await queue` gives `(reply, args, kwargs)`. `Rpc.define_queue` makes one."""

    def __init__(self, timeout: float = math.inf, /) -> None:
        self._timeout = timeout
        self._entries = Channel[_Entry]()

    def enqueue(self, work: Work, /) -> None:
        for stale in self._put(_Entry(time.monotonic(), work)):
            stale.item[0].fail(MoolibExpired())

    def __await__(self) -> Generator[Any, None, Work]:
        work: Work = (yield from self._entries.get_async()).item
        return work

    def __iter__(self) -> Generator[Any, None, Work]:
        return self.__await__()

    def _put(self, entry: _Entry) -> list[_Entry]:
        """Returns the entries that it evicts."""
        oldest = entry.arrived - self._timeout
        stale = self._entries.take_while(lambda queued, _: queued.arrived < oldest)
        self._entries.put(entry)
        return stale


class DynamicQueue(Queue):
    """Each await takes up to `most` of the calls that are queued, or else the next to arrive."""

    def __init__(self, timeout: float, most: int) -> None:
        super().__init__(timeout)
        self._most = most

    def _receive(self, request: Request) -> None:
        for stale in self._put(_Entry(request.arrived, request, outline(request))):
            stale.item.fail(MoolibExpired())

    def __await__(self) -> Generator[Any, None, Work]:
        entries = self._entries.take_while(self._fits) or [(yield from self._entries.get_async())]
        return join_dynamic([entry.item for entry in entries])

    def _fits(self, entry: _Entry, taken: list[_Entry]) -> bool:
        return not taken or (len(taken) < self._most and entry.outline == taken[0].outline)
