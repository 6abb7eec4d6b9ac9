"""The Batcher's constructor and its ways of waiting. The batching itself is in the core."""

from collections.abc import AsyncIterator, Generator, Iterator
from typing import Any

from oxcart import _checks, _core
from oxcart._batching.options import Pads, clean_pads
from oxcart._calls.waiting import batch_ready
from oxcart._checks import Device, Values
from oxcart._errors import BatchError, Error, Timeout


class Batcher(_core.Batcher):
    """Joins trees into batches of `size` along `dim`. Any threads may add and get.

    `values`, `pad` and `max_cost` are as in `Batching`: a padded batch ends early rather than pass
    `max_cost` or, with none, be mostly padding. Batches are on `device`, wherever their items were.
    Adding waits while `capacity` finished batches are unread.
    """

    _as_numpy = False  # Whether a peer with arrays="numpy" collects into it.

    def __init__(
        self,
        size: int,
        *,
        dim: int = 0,
        device: Device = "cpu",
        values: Values = "match",
        capacity: int | None = None,
        pad: Pads | None = None,
        max_cost: int | None = None,
    ) -> None:
        super().__init__(
            _checks.integer("size", size, 1),
            _checks.dim("dim", dim),
            _checks.values(values),
            None if capacity is None else _checks.integer("capacity", capacity, 1),
            clean_pads(pad),
            _checks.device(device),
            None if max_cost is None else _checks.integer("max_cost", max_cost, 1),
        )

    def get(self, timeout: float | None = None) -> Any:
        """The oldest finished batch. Raises Timeout, or BatchError once closed and empty."""
        if taken := self._take(timeout, self._as_numpy):
            return taken[0]
        if self._exhausted():
            raise _closed()
        raise Timeout(f"no batch was finished within {timeout} s")

    def close(self, *, drop_last: bool = False) -> None:
        """Refuses further items, and ends iteration once all batches are read.

        A partial batch is finished, or with `drop_last` discarded.
        """
        self._close(_checks.flag("drop_last", drop_last))

    def __bool__(self) -> bool:
        """True even with no batch ready, so that `if batcher:` tells a batcher from None."""
        return True

    def __iter__(self) -> Iterator[Any]:
        while taken := self._take(None, self._as_numpy):
            yield taken[0]

    def __await__(self) -> Generator[Any, None, Any]:
        if taken := (yield from self._take_later().__await__()):
            return taken[0]
        raise _closed()

    # Not a generator, which one wait that is cancelled would end for good.
    def __aiter__(self) -> AsyncIterator[Any]:
        return self

    async def __anext__(self) -> Any:
        if taken := await self._take_later():
            return taken[0]
        raise StopAsyncIteration

    async def _take_later(self) -> tuple[Any, ...]:
        while not (taken := self._take(0, self._as_numpy)) and not self._exhausted():
            await batch_ready(self)
        return taken


def _closed() -> Error:
    return BatchError("the batcher is closed, and has no batch left")
