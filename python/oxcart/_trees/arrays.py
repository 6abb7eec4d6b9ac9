"""The dtypes that only NumPy has, and other libraries' arrays."""

import ast
from functools import lru_cache
from typing import Any

import numpy as np

from oxcart._errors import EncodeError
from oxcart._optional import is_tensor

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


def as_numpy(obj: Any, may_pickle: bool) -> np.ndarray[Any, Any] | None:
    """A view of another library's array, such as JAX's, or None for any other object.

    A subclass of ndarray or Tensor is such an object: DLPack would drop its mask, or its unit.
    """
    if not hasattr(type(obj), "__dlpack__") or isinstance(obj, np.ndarray) or is_tensor(obj):
        return None
    try:
        return np.from_dlpack(obj)
    except Exception as error:  # Each library refuses in a way of its own.
        if may_pickle:
            return None
        raise EncodeError(
            f"a {type(obj).__name__} goes as a NumPy array, so it must be on the CPU and have one "
            f"of NumPy's dtypes: {error}"
        ) from None
