"""Casts that change no value."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray


def changed_by_cast(array: NDArray[Any], dtype: np.dtype[Any]) -> NDArray[Any]:
    """Those of the array's real numbers that `dtype` cannot hold."""
    with np.errstate(invalid="ignore", over="ignore"):
        cast = array.astype(dtype)
        # NumPy compares a large integer with a float by rounding it, so the way back counts too.
        differs = (cast != array) | (cast.astype(array.dtype) != array)
    if array.dtype.kind == dtype.kind == "f":
        differs &= ~np.isnan(array)
    return array[differs]  # type: ignore[no-any-return]


def common_dtype(arrays: Sequence[NDArray[Any]]) -> np.dtype[Any] | None:
    """What NumPy promotes them to, or None if that would change a value or make text of one."""
    dtypes = {array.dtype for array in arrays}
    if len(dtypes) == 1:
        return dtypes.pop()
    kinds = {dtype.kind for dtype in dtypes}
    if not (kinds <= set("biufc") or kinds in ({"U"}, {"S"})):
        return None
    dtype: np.dtype[Any] = np.result_type(*dtypes)
    if dtype.kind in "fc":
        real = np.finfo(dtype).dtype
        if any(changed_by_cast(a, real).size for a in arrays if a.dtype.kind in "iu"):
            return None
    return dtype
