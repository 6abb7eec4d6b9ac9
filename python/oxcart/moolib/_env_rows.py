"""The arrays that an EnvPool's results are written to, and where they lie in shared memory."""

import math
from collections.abc import Mapping
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from oxcart._envs.casts import changed_by_cast, common_dtype

Row: TypeAlias = dict[str, NDArray[Any]]  # One env's observation, reward and done.

_ALIGNMENT = 64


def make_row(observation: Any, reward: float, done: bool) -> Row:
    fields = observation if isinstance(observation, Mapping) else {"state": observation}
    row = {"done": np.asarray(done), "reward": np.asarray(reward, np.float32)}
    for key, value in fields.items():
        if not isinstance(key, str) or key in ("done", "reward"):
            raise ValueError(f"an observation cannot have the key {key!r}")
        row[key] = np.asarray(value)
        if row[key].dtype.kind not in "biuf":
            raise TypeError(f"{key!r} is a {type(value).__name__}, not an array of numbers")
    return row


class Layout:
    """Every batch's arrays, with the shapes and dtypes of the first row."""

    def __init__(self, first: Row, batch_size: int, num_batches: int) -> None:
        self.size = 0
        self._fields = []
        for key, array in sorted(first.items()):
            shape, dtype = (num_batches, batch_size, *array.shape), array.dtype.newbyteorder("=")
            self._fields.append((key, shape, dtype.str, self.size))
            self.size += math.ceil(math.prod(shape) * dtype.itemsize / _ALIGNMENT) * _ALIGNMENT

    def arrays_in(self, memory: Any) -> Row:
        data = np.frombuffer(memory, np.uint8)
        return {
            key: np.ndarray(shape, dtype, data, offset)
            for key, shape, dtype, offset in self._fields
        }


def write_row(arrays: Row, batch: int, env: int, row: Row) -> Row:
    """Returns the fields whose values the arrays cannot hold, and writes zeros for those."""
    if row.keys() != arrays.keys():
        raise ValueError(f"a result has the keys {sorted(row)}, but the first had {list(arrays)}")
    wider = {}
    for key, array in arrays.items():
        value = row[key]
        if value.shape != array.shape[2:]:
            raise ValueError(f"{key!r} has the shape {value.shape}, but had {array.shape[2:]}")
        if value.dtype == array.dtype or _fits(value, array.dtype):
            array[batch, env] = value
        else:
            array[batch, env], wider[key] = 0, value.copy()
    return wider


def _fits(value: NDArray[Any], dtype: np.dtype[Any]) -> bool:
    """Floats are rounded, since a program's model takes the precision that its envs began with."""
    if value.dtype.kind == dtype.kind == "f":
        return bool(np.abs(value[np.isfinite(value)]).max(initial=0) <= np.finfo(dtype).max)
    return not changed_by_cast(value, dtype).size


class Widener:
    """Gives a field a wider dtype, and memory of its own, from the first value that needs that."""

    def __init__(self) -> None:
        self._dtypes: dict[str, np.dtype[Any]] = {}

    def widen(self, columns: Row, wider: dict[int, Row]) -> None:
        """`wider` has what `write_row` returned, by env."""
        for key in set(self._dtypes).union(*wider.values()):
            values = {env: row[key] for env, row in wider.items() if key in row}
            so_far = np.empty(0, self._dtypes.get(key, columns[key].dtype))
            if (dtype := common_dtype([so_far, columns[key], *values.values()])) is None:
                raise ValueError(
                    f"{key!r} has large integers and other numbers, which no dtype holds"
                )
            self._dtypes[key], columns[key] = dtype, columns[key].astype(dtype)
            for env, value in values.items():
                columns[key][env] = value
