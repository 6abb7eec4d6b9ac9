"""Fits items to a batch by moolib's lenient rules. A native Batcher does the copying."""

from typing import Any

import torch
from torch import Tensor

import oxcart
from oxcart._batching.conversion import is_unchanged
from oxcart._checks import Mode
from oxcart.moolib import _arguments
from oxcart.moolib._trees import map_leaves, map_tensors


class Joiner:
    """For one thread at a time. Adding returns the batches that it has finished."""

    def __init__(self, size: int, device: str, dim: int) -> None:
        self._size = _arguments.integer("the batch size", size, 1)
        self._dim = _arguments.integer("dim", dim, 0)
        with _arguments.runtime_errors():
            device = _arguments.text("device", device)
            self._batcher = oxcart.Batcher(self._size, dim=self._dim, device=device)
        self._filled = 0
        # Of the open batch: how it is filled, and its first item without the tensors' data.
        self._mode: Mode = "stack"
        self._model: Any = None

    def stack(self, item: object) -> list[Any]:
        self._begin("stack", item)
        self._batcher.stack([self._fit(*pair, None) for pair in self._pairs(item)])
        return self._advance(1)

    def cat(self, item: object) -> list[Any]:
        self._begin("cat", item)
        lengths = {self._length_of(tensor) for _, tensor in self._pairs(item)}
        if len(lengths) > 1:
            raise RuntimeError(f"the tensors of one cat have the lengths {sorted(lengths)}")
        finished, start, length = [], 0, max(lengths, default=0)
        while start < length:
            self._begin("cat", item)
            rows = min(length - start, self._size - self._filled)
            self._batcher.cat(
                [
                    self._fit(model, tensor.narrow(self._dim, start, rows), rows)
                    for model, tensor in self._pairs(item)
                ]
            )
            finished += self._advance(rows)
            start += rows
        return finished

    def _begin(self, mode: Mode, item: object) -> None:
        if not self._filled:
            self._mode = mode
            self._model = map_tensors(lambda tensor: tensor.detach().to("meta"), item)
        elif mode != self._mode:
            raise RuntimeError(f"cannot {mode} onto a batch that was begun with {self._mode}")

    def _pairs(self, item: object) -> list[tuple[Tensor, Tensor]]:
        """Each tensor of the model, with the item's in its place."""
        pairs = []

        def collect(model: object, leaf: object) -> None:
            if isinstance(model, Tensor):
                if not isinstance(leaf, Tensor):
                    raise RuntimeError(f"the batch has a tensor where a {type(leaf).__name__} came")
                pairs.append((model, leaf))

        map_leaves(collect, self._model, item)
        return pairs

    def _length_of(self, tensor: Tensor) -> int:
        self._check_rank(tensor, self._dim + 1)
        return tensor.shape[self._dim]

    def _check_rank(self, tensor: Tensor, least: int) -> None:
        if tensor.dim() < least:
            raise RuntimeError(
                f"cannot {self._mode} a tensor of {tensor.dim()} dimensions along dim {self._dim}"
            )

    def _fit(self, model: Tensor, tensor: Tensor, rows: int | None) -> Tensor:
        self._check_rank(model, self._dim)
        shape = list(model.shape)
        if rows is not None:
            shape[self._dim] = rows
        return _cast(tensor.detach(), model.dtype).expand(shape)

    def _advance(self, rows: int) -> list[Any]:
        self._filled = (self._filled + rows) % self._size
        if self._filled:
            return []
        tensors = iter(self._batcher.get())
        return [map_tensors(lambda _: next(tensors), self._model)]


def _cast(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """Floats are rounded, as moolib's programs expect. No number is truncated or overflows."""
    if tensor.dtype == dtype:
        return tensor
    cast = tensor.to(dtype)
    if tensor.is_floating_point() and cast.is_floating_point():
        is_kept = cast.isfinite().equal(tensor.isfinite())
    else:
        is_kept = is_unchanged(tensor, cast)
    if not is_kept:
        raise RuntimeError(
            f"the batch's first item has {dtype}, which cannot hold the {tensor.dtype} that came"
        )
    return cast
