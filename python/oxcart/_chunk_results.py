"""Joins the results of the chunks of one call."""

from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor

from oxcart import _core
from oxcart._containers import BatchSize
from oxcart._errors import BatchError


class _Joiner(Protocol):
    def add(self, output: Any, input_rows: int, /) -> None: ...
    def finish(self) -> object: ...


class ChunkResults:
    """The chunks' results, joined leaf by leaf."""

    def __init__(self, rows: int, dim: int, device: torch.device | None) -> None:
        self._rows, self._dim, self._device = rows, dim, device
        self._structure: _core.Structure | None = None
        self._joiners: list[_Joiner] = []

    def add(self, tree: object, input_rows: int) -> None:
        if tree is None:
            return
        structure, leaves = _core.take_apart(tree, False)
        if self._structure is None:
            self._structure, self._joiners = structure, list(map(self._joiner_for, leaves))
        try:
            leaves = self._structure.align(structure, leaves)
        except BatchError as error:
            raise BatchError(f"the chunks' results differ in structure {error}") from None
        for index, (joiner, leaf) in enumerate(zip(self._joiners, leaves, strict=True)):
            try:
                joiner.add(leaf, input_rows)
            except (BatchError, TypeError) as error:
                where = repr(self._structure.paths()[index]).replace("''", "the root")
                raise BatchError(f"cannot join the chunks' results at {where}: {error}") from None

    def finish(self) -> object:
        if self._structure is None:
            return None
        return self._structure.build([joiner.finish() for joiner in self._joiners])

    def _joiner_for(self, leaf: object) -> _Joiner:
        if isinstance(leaf, Tensor):
            return _core.ChunkJoiner(self._rows, self._dim, self._device)
        if isinstance(leaf, np.ndarray):
            return _ArrayJoiner(self._dim)
        if isinstance(leaf, BatchSize) and -len(leaf) <= self._dim < len(leaf):
            return _BatchSizeJoiner(leaf, self._dim)
        return _SameValue(leaf)


class _ArrayJoiner:
    def __init__(self, dim: int) -> None:
        self._dim = dim
        self._pieces: list[np.ndarray] = []

    def add(self, output: Any, input_rows: int, /) -> None:
        if not isinstance(output, np.ndarray) or not -output.ndim <= self._dim < output.ndim:
            raise BatchError(f"expected an array with a dim {self._dim}, not {output!r:.60}")
        first = self._pieces[0] if self._pieces else output
        if self._row_form(output) != self._row_form(first):
            raise BatchError(
                f"one chunk gave {first.dtype} of shape {first.shape}, "
                f"and a later one {output.dtype} of shape {output.shape}"
            )
        self._pieces.append(output.copy())  # The function may reuse its buffer.

    def _row_form(self, array: np.ndarray) -> object:
        is_text = array.dtype.kind in "SU"  # Its width is not part of its kind.
        shape = np.moveaxis(array, self._dim, 0).shape[1:]
        return array.dtype.kind if is_text else array.dtype, shape

    def finish(self) -> object:
        return np.concatenate(self._pieces, self._dim)


class _BatchSizeJoiner:
    def __init__(self, first: BatchSize, dim: int) -> None:
        self._first, self._dim, self._rows = first, dim, 0

    def add(self, output: Any, input_rows: int, /) -> None:
        self._rows += output[self._dim]

    def finish(self) -> object:
        return self._first.resized(self._dim, self._rows)


class _SameValue:
    def __init__(self, value: object) -> None:
        self._value = value

    def add(self, output: Any, input_rows: int, /) -> None:
        if output is not self._value and (
            type(output) is not type(self._value) or output != self._value
        ):
            raise BatchError(
                f"one chunk gave {self._value!r:.60}, and a later one {output!r:.60}; "
                "only arrays may differ"
            )

    def finish(self) -> object:
        return self._value
