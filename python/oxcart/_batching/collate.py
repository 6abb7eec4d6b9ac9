"""A collate function for samples of different sizes."""

from collections.abc import Iterable, Mapping
from typing import Any, TypeVar

import numpy as np

from oxcart import _checks, _core
from oxcart._batching.conversion import as_promoted_items
from oxcart._batching.copies import pad_items
from oxcart._batching.options import Pad
from oxcart._checks import Dims
from oxcart._errors import BatchError
from oxcart._optional import is_tensor
from oxcart._trees.containers import BatchSize

T = TypeVar("T")


class PadCollate:
    """A picklable `collate_fn`: takes samples that are trees, and returns one such tree.

    Arrays and lists of numbers are padded and stacked, numbers become a tensor, and other leaves
    a list. Dtypes are those of torch's `default_collate`, but no value is rounded to fit one.
    Sparse stays sparse, and the samples are left as they are.

    dims, value: as in `pad`, or dicts of these by path. An array ignores dims that it lacks.
    batch_first: if false, the batch dim is 1, except for leaves without dims.
    batch_dims: places the batch dim by path, as in {"1": -1}.
    """

    def __init__(
        self,
        *,
        batch_first: bool = True,
        dims: Dims | Mapping[str, Dims] = 0,
        value: complex | Mapping[str, complex] = 0,
        batch_dims: Mapping[str, int] | None = None,
    ) -> None:
        self._batch_first = _checks.flag("batch_first", batch_first)
        self._dims = {path: _checks.dims(each) for path, each in _by_path(dims)}
        self._values = {path: _checks.number("value", each) for path, each in _by_path(value)}
        self._batch_dims = {
            path: _checks.dim("batch_dims", dim)
            for path, dim in _by_path(_checks.instance("batch_dims", batch_dims or {}, Mapping))
        }

    def __call__(self, samples: Iterable[Any]) -> Any:
        trees = [_core.take_apart(sample, True) for sample in samples]
        if not trees:
            raise BatchError("cannot collate no samples: their structure is unknown")
        structure, rows = trees[0][0], []
        for index, tree in enumerate(trees):
            try:
                rows.append(structure.align(*tree))
            except BatchError as error:
                raise BatchError(f"item {index} differs from item 0 in structure {error}") from None

        paths = structure.paths()
        for rule in {*self._dims, *self._values, *self._batch_dims} - {""}:
            if not any(_covers(rule, path) for path in paths):
                raise BatchError(f"no leaf has the path {rule!r}; the samples have {paths}")
        leaves = []
        for path, column in zip(paths, zip(*rows, strict=True), strict=True):
            try:
                leaves.append(self._collate(path, list(column)))
            except (BatchError, TypeError) as error:
                raise BatchError(f"at {path!r}: {error}" if path else str(error)) from None
        return structure.build(leaves)

    def _collate(self, path: str, column: list[Any]) -> object:
        if isinstance(column[0], BatchSize):
            sizes = [max(along) for along in zip(*column, strict=True)]
            sizes.insert(0 if self._batch_first else 1, len(column))
            return BatchSize(sizes if self._batch_first or len(sizes) > 1 else ())
        are_empty = all(type(leaf) is list and not leaf for leaf in column)
        if not (any(map(_is_array, column)) or all(map(_is_number, column)) or are_empty):
            return column
        arrays = as_promoted_items(column)
        rank, dims = arrays[0].ndim, _lookup(self._dims, path, (0,))
        is_ragged = any(array.shape != arrays[0].shape for array in arrays)
        how = Pad(
            dims if dims == "all" else [dim for dim in dims if -rank <= dim < rank],
            # The dtype of a leaf that needs no padding need not hold the value.
            _lookup(self._values, path, 0) if is_ragged else 0,
        )
        default_dim = 0 if self._batch_first or rank == 0 else 1
        return pad_items(arrays, how, _lookup(self._batch_dims, path, default_dim))[0]


def _by_path(option: Any) -> list[tuple[str, Any]]:
    if not isinstance(option, Mapping):
        return [("", option)]
    return [(str(path), each) for path, each in option.items()]


def _covers(rule: str, path: str) -> bool:
    return not rule or f"{path}.".startswith(f"{rule}.")


def _lookup(rules: Mapping[str, T], path: str, default: T) -> T:
    """The longest path wins."""
    covering = [rule for rule in rules if _covers(rule, path)]
    return rules[max(covering, key=len)] if covering else default


def _is_array(leaf: object) -> bool:
    if isinstance(leaf, np.ndarray):
        return leaf.dtype.kind in "biufc"
    if type(leaf) is list:
        return _is_number(_first_in(leaf))
    return is_tensor(leaf) or isinstance(leaf, range)


def _first_in(items: object) -> object:
    """None if there is nothing but empty lists, whose kind other samples must tell."""
    if not isinstance(items, list | tuple):
        return items
    return next((found for found in map(_first_in, items) if found is not None), None)


def _is_number(leaf: object) -> bool:
    if isinstance(leaf, np.generic):
        return leaf.dtype.kind in "biufc"
    return isinstance(leaf, int | float | complex)
