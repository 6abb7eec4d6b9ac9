"""moolib's Batcher. It fits items to a batch by lenient rules, and a native one joins them."""

import threading
from collections.abc import Generator
from typing import Any

from torch import Tensor

import oxcart
from oxcart.moolib import _arguments
from oxcart.moolib._trees import map_leaves, map_tensors


class Batcher:
    """Joins nested dicts, lists and tuples of tensors into batches of `size` along `dim`.

    A batch's first item fixes its structure, dtypes and other leaves. Later tensors are cast and
    broadcast to fit, but one that a cast would truncate is refused. Data is copied on entry.
    """

    def __init__(self, size: int, device: str = "cpu", dim: int = 0) -> None:
        self._size = _arguments.integer("the batch size", size, 1)
        self._dim = _arguments.integer("dim", dim, 0)
        with _arguments.runtime_errors():
            device = _arguments.text("device", device)
            # Its items are the batch's number and a list of tensors.
            self._native = oxcart.Batcher(self._size, dim=self._dim, device=device)
        self._adding = threading.Lock()
        self._rows = 0  # Of all batches so far.
        self._mode = "stack"  # Of the open batch.
        self._firsts: dict[int, Any] = {}  # Each unread batch's first item, without the data.

    def stack(self, tensors: object) -> None:
        """Adds one item, on a new `dim`."""
        with self._adding:
            number, pairs = self._match("stack", tensors)
            self._native.stack((number, [_fit(each, first, first.shape) for first, each in pairs]))
            self._rows += 1

    def cat(self, tensors: object) -> None:
        """Appends along `dim`. What overflows begins the next batch."""
        with self._adding:
            lengths = {tensor.shape[self._dim] for _, tensor in self._match("cat", tensors)[1]}
            if len(lengths) > 1:
                raise RuntimeError(f"the tensors of one cat have the lengths {sorted(lengths)}")
            start, length, dim = 0, max(lengths, default=0), self._dim
            while start < length:
                number, pairs = self._match("cat", tensors)
                rows, parts = min(length - start, self._size - self._rows % self._size), []
                for first, tensor in pairs:
                    shape = *first.shape[:dim], rows, *first.shape[dim + 1 :]
                    parts.append(_fit(tensor.narrow(dim, start, rows), first, shape))
                self._native.cat((number, parts))
                self._rows += rows
                start += rows

    def empty(self) -> bool:
        return self._native.empty()

    def size(self) -> int:
        """The number of finished batches."""
        return len(self._native)

    def get(self) -> Any:
        """Waits for the oldest finished batch."""
        return self._rebuild(*self._native.get())

    def __await__(self) -> Generator[Any, None, Any]:
        return self._rebuild(*(yield from self._native.__await__()))

    def _match(self, mode: str, item: object) -> tuple[int, list[tuple[Tensor, Tensor]]]:
        """The open batch's number, and each tensor of its first item with this item's."""
        number, filled = divmod(self._rows, self._size)
        if not filled:
            self._mode = mode
            self._firsts[number] = map_tensors(lambda tensor: tensor.detach().to("meta"), item)
        elif mode != self._mode:
            raise RuntimeError(f"cannot {mode} onto a batch that was begun with {self._mode}")
        pairs = []

        def collect(first: object, leaf: object) -> None:
            if not isinstance(first, Tensor):
                return
            if not isinstance(leaf, Tensor):
                raise RuntimeError(f"the batch has a tensor where a {type(leaf).__name__} came")
            rank, least = (leaf.dim(), self._dim + 1) if mode == "cat" else (first.dim(), self._dim)
            if rank < least:
                raise RuntimeError(
                    f"cannot {mode} a tensor of {rank} dimensions along dim {self._dim}"
                )
            pairs.append((first, leaf))

        map_leaves(collect, self._firsts[number], item)
        return number, pairs

    def _rebuild(self, number: int, tensors: list[Tensor]) -> Any:
        joined = iter(tensors)
        return map_tensors(lambda _: next(joined), self._firsts.pop(number))


def _fit(tensor: Tensor, first: Tensor, shape: tuple[int, ...]) -> Tensor:
    cast = tensor.detach()
    if tensor.dtype != first.dtype and not _is_kept(tensor, cast := cast.to(first.dtype)):
        raise RuntimeError(
            f"the batch's first item has {cast.dtype}, which cannot hold the {tensor.dtype} "
            "that came"
        )
    return cast.expand(shape)


def _is_kept(before: Tensor, after: Tensor) -> bool:
    """Floats are rounded, as moolib's programs expect. No number is truncated or overflows."""
    if before.is_complex() and not after.is_complex():
        return False
    if all(each.is_floating_point() or each.is_complex() for each in (before, after)):
        return after.isfinite().equal(before.isfinite())
    signed = [each.real for each in (before, after) if each.dtype.is_signed]
    has_wrapped = len(signed) == 1 and (signed[0] < 0).any()  # The cast back would undo that.
    return not has_wrapped and after.real.to(before.dtype).equal(before)
