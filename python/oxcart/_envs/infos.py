"""Joins the envs' infos as Gymnasium lays them out, but without changing any value.

Gymnasium casts a key's values to the type of the first, and broadcasts them to its shape.
"""

from collections.abc import Mapping
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from oxcart._envs.casts import common_dtype

Info: TypeAlias = dict[str, Any]


def join_infos(infos: Mapping[int, Info], rows: int) -> Info:
    """Takes them by row. Each key gets a column, and a mask `_key` of the rows that have it."""
    by_key: dict[str, dict[int, Any]] = {}
    for row, info in infos.items():
        for key, value in info.items():
            by_key.setdefault(key, {})[row] = value
    joined: Info = {}
    for key, values in by_key.items():
        joined[key] = _objects(values, rows) if key == "final_obs" else _column(values, rows)
        if (mask := f"_{key}") not in by_key:
            joined[mask] = np.zeros(rows, bool)
            joined[mask][list(values)] = True
    return joined


def split_infos(joined: Info) -> dict[int, Info]:
    """Undoes `join_infos`, or what a vector env does. A key with no mask is in every row."""
    infos: dict[int, Info] = {}
    for key, column in joined.items():
        if str(key).startswith("_") and key[1:] in joined:
            continue
        mask = joined.get(f"_{key}")
        if isinstance(column, dict):
            values: Any = split_infos(column)
            rows = list(values) if mask is None else np.flatnonzero(mask).tolist()
            values = {row: values.get(row, {}) for row in rows}
        elif np.ndim(column) == 0:
            raise ValueError(f"a vector env's info[{key!r}] must have a value for each env")
        else:
            # Python's bools are joined as such, and NumPy's as objects.
            is_flags = np.ndim(column) == 1 and np.asarray(column).dtype.kind == "b"
            values = np.asarray(column).tolist() if is_flags else column
            rows = list(range(len(column))) if mask is None else np.flatnonzero(mask).tolist()
        for row in rows:
            infos.setdefault(row, {})[key] = values[row]
    return infos


def _column(values: dict[int, Any], rows: int) -> Info | NDArray[Any]:
    kinds = set(map(type, values.values()))
    if all(issubclass(kind, dict) for kind in kinds):
        return join_infos(values, rows)
    stacked = _stack(list(values.values()), kinds)
    if stacked is None:
        return _objects(values, rows)
    if len(values) == rows:
        return stacked
    column = np.zeros((rows, *stacked.shape[1:]), stacked.dtype)
    column[list(values)] = stacked
    return column


def _stack(values: list[Any], kinds: set[type]) -> NDArray[Any] | None:
    """None if no array holds them all."""
    if kinds == {np.bool_} or not all(map(_is_numeric, kinds)):  # Gymnasium keeps those as objects.
        return None
    if len(kinds) == 1 and np.ndarray not in kinds:
        stacked = np.array(values)
        return stacked if kinds != {int} or stacked.dtype == int else None
    arrays = [np.asarray(value) for value in values]
    if len({array.shape for array in arrays}) > 1 or (dtype := common_dtype(arrays)) is None:
        return None
    return np.stack(arrays) if dtype.hasobject else np.array(arrays, dtype)


def _is_numeric(kind: type) -> bool:
    """A subclass, such as an enum or a masked array, has more to it than its numbers."""
    return kind in (float, int, bool, np.ndarray, np.bool_) or issubclass(kind, np.number)


def _objects(values: Mapping[int, Any], rows: int) -> NDArray[Any]:
    column = np.full(rows, None, object)
    for row, value in values.items():
        column[row] = value
    return column
