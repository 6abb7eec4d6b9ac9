"""moolib's Batcher."""

import threading
from collections.abc import Callable, Generator
from typing import Any

from oxcart.moolib._channel import Channel
from oxcart.moolib._joiner import Joiner


class Batcher:
    """Joins nested dicts, lists and tuples of tensors into batches of `size` along `dim`.

    A batch's first item fixes its structure, dtypes and other leaves. Later tensors are cast and
    broadcast to fit, but one that a cast would truncate is refused. Data is copied on entry.
    """

    def __init__(self, size: int, device: str = "cpu", dim: int = 0) -> None:
        self._joiner = Joiner(size, device, dim)
        self._adding = threading.Lock()
        self._finished = Channel[Any]()

    def stack(self, tensors: object) -> None:
        """Adds one item, on a new `dim`."""
        self._add(self._joiner.stack, tensors)

    def cat(self, tensors: object) -> None:
        """Appends along `dim`. What overflows begins the next batch."""
        self._add(self._joiner.cat, tensors)

    def empty(self) -> bool:
        return not self._finished

    def size(self) -> int:
        """The number of finished batches."""
        return len(self._finished)

    def get(self) -> Any:
        """Waits for the oldest finished batch."""
        return self._finished.get()

    def __await__(self) -> Generator[Any, None, Any]:
        return self._finished.get_async()

    def _add(self, join: Callable[[object], list[Any]], item: object) -> None:
        with self._adding:
            for batch in join(item):
                self._finished.put(batch)
