"""Joins the results of the chunks of one call."""

from collections.abc import Iterable, Mapping
from dataclasses import is_dataclass, replace
from typing import Any, Protocol

import numpy as np

from oxcart import _checks, _core
from oxcart._batching.conversion import is_sparse, library_of
from oxcart._batching.copies import pad_items
from oxcart._batching.options import Pad
from oxcart._batching.padding import Padded
from oxcart._checks import Device
from oxcart._errors import BatchError
from oxcart._optional import is_tensor
from oxcart._trees.containers import BatchSize, Each, Same


def is_array(leaf: object) -> bool:
    return is_tensor(leaf) or isinstance(leaf, np.ndarray)


def moved(leaf: Any, device: Device | None) -> Any:
    if isinstance(leaf, Padded):
        return replace(leaf, data=moved(leaf.data, device), mask=moved(leaf.mask, device))
    return leaf.to(device) if is_tensor(leaf) else leaf


class _Joiner(Protocol):
    def add(self, output: Any, input_rows: int, /) -> None: ...
    def finish(self) -> object: ...


class ChunkResults:
    """The chunks' results, joined leaf by leaf."""

    def __init__(self, rows: int, dim: int, device: Device | None) -> None:
        self._rows, self._dim, self._device = rows, dim, device
        self._structure: _core.Structure | None = None
        self._joiners: list[_Joiner] = []
        self._input_rows: list[int] = []
        self._row_list: str | None = None

    def add(self, tree: object, input_rows: int) -> None:
        if tree is None:
            return
        structure, leaves = _core.take_apart(tree, False)
        if self._structure is None:
            self._structure, self._joiners = structure, list(map(self._joiner_for, leaves))
            self._row_list = _find_row_list(tree, input_rows, self._dim)
        self._input_rows.append(input_rows)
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
        # Its rows' values would come back as one chunk's if equal, and its rows' arrays mixed up.
        if self._row_list and len(self._input_rows) > 1 and len(set(self._input_rows)) == 1:
            raise BatchError(
                f"every chunk of {self._input_rows[0]} rows gave the list {self._row_list}. Return "
                "an oxcart.Each if it has an item for each row, and otherwise a tuple"
            )
        return self._structure.build([joiner.finish() for joiner in self._joiners])

    def _joiner_for(self, leaf: object) -> _Joiner:
        if is_tensor(leaf):
            return _TensorJoiner(self._rows, self._dim, self._device)
        if isinstance(leaf, np.ndarray):
            return _ArrayJoiner(self._dim)
        if isinstance(leaf, BatchSize) and -len(leaf) <= self._dim < len(leaf):
            return _BatchSizeJoiner(leaf, self._dim)
        if isinstance(leaf, Each):
            return _EachJoiner()
        if isinstance(leaf, Padded):
            return _PaddedJoiner(leaf, self._device)
        return _SameValue(leaf)


def _has_rows(leaf: Any, rows: int, dim: int) -> bool:
    if is_array(leaf):
        return bool(-leaf.ndim <= dim < leaf.ndim and leaf.shape[dim] == rows)
    return isinstance(leaf, Each | Padded)


def _find_row_list(tree: Any, rows: int, dim: int) -> str | None:
    """Describes a list of `rows` items, none of which has the chunk's rows, if the tree has one."""
    if type(tree) is list and len(tree) == rows:
        leaves = _core.take_apart(tree, False)[1]
        if not any(_has_rows(leaf, rows, dim) for leaf in leaves):
            return f"{tree!r:.60}"
    children: Iterable[object] = ()
    if isinstance(tree, Mapping):
        children = tree.values()
    elif isinstance(tree, list | tuple) and not isinstance(tree, Each):
        children = tree
    elif is_dataclass(tree) and not isinstance(tree, Same):
        children = getattr(tree, "__dict__", {}).values()
    return next(filter(None, (_find_row_list(child, rows, dim) for child in children)), None)


class _TensorJoiner:
    """Chunks that give a row for each row, and need no gradients, are written in place."""

    def __init__(self, rows: int, dim: int, device: Device | None) -> None:
        self._rows, self._dim, self._device = rows, dim, device
        self._first: tuple[object, str] | None = None  # What must not differ, and in words.
        self._whole: Any = None  # It has the first `_written` rows, and `_pieces` any others.
        self._written = 0
        self._pieces: list[Any] = []

    def add(self, output: Any, input_rows: int, /) -> None:
        if not is_tensor(output):
            raise BatchError(f"expected a tensor, not {type(output).__name__}")
        if output.is_nested:
            raise BatchError("nested tensors cannot be joined")
        if is_sparse(output):
            output = output.to_sparse()  # Only COO can be joined.
        self._check(output)
        self._device = self._device or output.device
        is_plain = type(output) is library_of(output).Tensor and not (
            output.requires_grad or output.is_sparse or output.is_quantized or output.is_mkldnn
        )
        if self._pieces or not is_plain or output.shape[self._dim] != input_rows:
            # The function may reuse its buffer.
            self._pieces.append(output.to(self._device, copy=not output.requires_grad))
            return
        if self._whole is None:
            shape = list(output.shape)
            shape[self._dim] = self._rows
            self._whole = output.new_empty(shape, device=self._device)
        self._whole.narrow(self._dim, self._written, input_rows).copy_(output)
        self._written += input_rows

    def _check(self, output: Any) -> None:
        shape = tuple(output.shape)
        if not -len(shape) <= self._dim < len(shape):
            raise BatchError(f"a tensor of shape {shape} has no dim {self._dim} to be joined along")
        row = list(shape)
        del row[self._dim]
        form = output.is_sparse, output.dtype, row
        if self._first is not None and form == self._first[0]:
            return
        dtype = str(output.dtype).removeprefix("torch.")
        summary = f"{'sparse ' if output.is_sparse else ''}{dtype} of shape {shape}"
        if self._first is not None:
            raise BatchError(f"one chunk gave {self._first[1]}, and a later one {summary}")
        self._first = form, summary

    def finish(self) -> object:
        if self._whole is not None:
            if not self._pieces and self._written == self._rows:
                return self._whole
            self._pieces.insert(0, self._whole.narrow(self._dim, 0, self._written))
        return library_of(self._pieces[0]).cat(self._pieces, self._dim)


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
        is_masked = any(isinstance(piece, np.ma.MaskedArray) for piece in self._pieces)
        return (np.ma if is_masked else np).concatenate(self._pieces, self._dim)


class _BatchSizeJoiner:
    def __init__(self, first: BatchSize, dim: int) -> None:
        self._first, self._dim, self._rows = first, dim, 0

    def add(self, output: Any, input_rows: int, /) -> None:
        self._rows += output[self._dim]

    def finish(self) -> object:
        return self._first.resized(self._dim, self._rows)


class _EachJoiner:
    def __init__(self) -> None:
        self._items: Each[object] = Each()

    def add(self, output: Any, input_rows: int, /) -> None:
        self._items += _checks.instance("a later chunk's result", output, Each)

    def finish(self) -> object:
        return self._items


class _PaddedJoiner:
    """Each chunk may be padded to a size of its own. All are widened to the largest."""

    def __init__(self, first: Padded, device: Device | None) -> None:
        self._form = first.dims, first.batch_dim, first.side
        self._value, self._device = first._value, device
        self._chunks: list[Padded] = []

    def add(self, output: Any, input_rows: int, /) -> None:
        padded = moved(_checks.instance("a later chunk's result", output, Padded), self._device)
        if (form := (padded.dims, padded.batch_dim, padded.side)) != self._form:
            raise BatchError(
                f"one chunk gave the dims, batch_dim and side {self._form}, and a later one {form}"
            )
        if is_sparse(padded.data):
            raise BatchError("only a Padded of dense data can be joined")
        # The function may reuse its buffers.
        data, mask, sizes = map(_copy, (padded.data, padded.mask, padded.sizes))
        self._chunks.append(replace(padded, data=data, mask=mask, sizes=sizes))

    def finish(self) -> object:
        chunks = self._chunks
        # Only one that is straight from `pad` knows its value, but any padding shows it.
        paddings = (chunk.data[~chunk.mask].flatten() for chunk in chunks)
        value = next((padding[0].item() for padding in paddings if len(padding)), self._value)
        return Padded(
            self._join([chunk.data for chunk in chunks], value),
            self._join([chunk.mask for chunk in chunks], False),
            library_of(chunks[0].sizes).concatenate([chunk.sizes for chunk in chunks]),
            *self._form,
        )

    def _join(self, parts: list[Any], value: complex) -> Any:
        dims, batch_dim, side = self._form
        rows = [row for part in parts for row in library_of(part).moveaxis(part, batch_dim, 0)]
        if not rows:
            return parts[0]
        return pad_items(rows, Pad(dims, value, side=side), batch_dim)[0]


def _copy(array: Any) -> Any:
    return array.clone() if is_tensor(array) else array.copy()


class _SameValue:
    def __init__(self, value: object) -> None:
        self._value = value

    def add(self, output: Any, input_rows: int, /) -> None:
        if output is not self._value and not _are_equal(output, self._value):
            raise BatchError(
                f"one chunk gave {self._value!r:.60}, and a later one {output!r:.60}. Only arrays "
                "and an oxcart.Each may differ, inside containers that oxcart knows"
            )

    def finish(self) -> object:
        return self._value


def _are_equal(a: Any, b: Any) -> bool:
    try:
        if isinstance(a, Same) and isinstance(b, Same):
            ours, leaves = _core.take_apart(a.value, False)
            others = ours.align(*_core.take_apart(b.value, False))
            return all(x is y or _are_equal(x, y) for x, y in zip(leaves, others, strict=True))
        if is_array(a) and isinstance(b, type(a)):
            is_alike = (a.shape, a.dtype) == (b.shape, b.dtype)
            matches: Any = is_alike and (a == b) | ((a != a) & (b != b))
            return is_alike and bool(matches.all())
        return type(a) is type(b) and bool(a == b or (a != a and b != b))
    except (BatchError, RuntimeError, ValueError):  # Unlike trees, or objects that hold arrays.
        return False
