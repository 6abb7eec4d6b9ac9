"""The arrays that an EnvPool's results are written to, and where they lie in shared memory."""

import math
from collections.abc import Mapping
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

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


def write_row(arrays: Row, batch: int, env: int, row: Row) -> None:
    if row.keys() != arrays.keys():
        raise ValueError(f"a result has the keys {sorted(row)}, but the first had {list(arrays)}")
    for key, array in arrays.items():
        if row[key].shape != array.shape[2:]:
            raise ValueError(f"{key!r} has the shape {row[key].shape}, but had {array.shape[2:]}")
        array[batch, env] = row[key]
