"""The Batcher's constructor and its ways of waiting. The batching itself is in the core."""

from collections.abc import AsyncIterator, Generator, Iterator
from typing import Any

from oxcart import _checks, _core
from oxcart._checks import Device, Values
from oxcart._errors import BatchError, Error, Timeout
from oxcart._options import Pads, clean_pads
from oxcart._waiting import ready


class Batcher(_core.Batcher):
    """Joins trees into batches of exactly `size` along `dim`. Any threads may add and get.

    `values` and `pad` are as in `Batching`. Batches are on `device`, wherever their items were.
    Adding waits while `capacity` finished batches are unread.
    """

    def __init__(
        self,
        size: int,
        *,
        dim: int = 0,
        device: Device = "cpu",
        values: Values = "match",
        capacity: int | None = None,
        pad: Pads | None = None,
    ) -> None:
        super().__init__(
            _checks.integer("size", size, 1),
            _checks.dim("dim", dim),
            _checks.values(values),
            None if capacity is None else _checks.integer("capacity", capacity, 1),
            clean_pads(pad),
            _checks.device(device),
        )

    def get(self, timeout: float | None = None) -> Any:
        """The oldest finished batch. Raises Timeout, or BatchError once closed and empty."""
        if taken := self._take(timeout):
            return taken[0]
        if self._exhausted():
            raise _closed()
        raise Timeout(f"no batch was finished within {timeout} s")

    def __bool__(self) -> bool:
        """True even with no batch ready, so that `if batcher:` tells a batcher from None."""
        return True

    def __iter__(self) -> Iterator[Any]:
        while taken := self._take(None):
            yield taken[0]

    def __await__(self) -> Generator[Any, None, Any]:
        if taken := (yield from self._take_later().__await__()):
            return taken[0]
        raise _closed()

    async def __aiter__(self) -> AsyncIterator[Any]:
        while taken := await self._take_later():
            yield taken[0]

    async def _take_later(self) -> tuple[Any, ...]:
        while not (taken := self._take(0)) and not self._exhausted():
            await ready(self)
        return taken


def _closed() -> Error:
    return BatchError("the batcher is closed, and has no batch left")
