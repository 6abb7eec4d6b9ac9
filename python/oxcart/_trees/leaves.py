"""Describes and rebuilds the dtypes that only NumPy has."""

import ast
from functools import lru_cache
from typing import Any

import numpy as np

from oxcart._errors import EncodeError

_LONGEST_DTYPE = 1 << 16  # Characters of description.


def describe_dtype(dtype: np.dtype[Any]) -> str:
    """The description that a .npy file would hold."""
    description = repr(np.lib.format.dtype_to_descr(dtype))
    if parse_dtype(description, dtype.itemsize) != dtype:
        raise EncodeError(f"the dtype {dtype} is not one of NumPy's own")
    return description


@lru_cache(maxsize=256)
def parse_dtype(description: str, itemsize: int) -> np.dtype[Any]:
    if len(description) > _LONGEST_DTYPE:
        raise EncodeError(f"a dtype's description is longer than {_LONGEST_DTYPE} characters")
    dtype = np.lib.format.descr_to_dtype(ast.literal_eval(description))
    if dtype.hasobject or dtype.subdtype or dtype.itemsize != itemsize:
        raise EncodeError(f"the dtype {dtype} is not {itemsize} bytes of plain data")
    return dtype
