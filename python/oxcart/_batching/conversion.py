"""Takes arrays and lists where tensors are meant. No number is changed on the way.

A `library` is torch or NumPy. What is converted becomes one of its arrays.
"""

import importlib
from collections.abc import Iterable, Sequence
from functools import cache
from itertools import chain
from numbers import Integral
from operator import countOf
from types import ModuleType
from typing import Any

import numpy as np

from oxcart import _core
from oxcart._errors import BatchError
from oxcart._optional import has_torch, imported_torch, is_tensor


@cache  # To look for torch is to search the whole of sys.path.
def default_library() -> ModuleType:
    """Torch wherever it is installed, whether or not the program has imported it yet."""
    return importlib.import_module("torch") if has_torch() else np


def library_of(array: object) -> ModuleType:
    return default_library() if is_tensor(array) else np


def empty_dtype(library: ModuleType) -> Any:
    """The dtype of an array that is made from no numbers."""
    return np.dtype(float) if library is np else library.get_default_dtype()


def as_array(name: str, value: Any, library: ModuleType) -> Any:
    """A tensor stays as it is."""
    if is_tensor(value):
        return value
    if isinstance(value, np.ndarray) and isinstance(value, np.ma.MaskedArray):
        raise TypeError(f"{name} is a masked array, whose mask would be lost; fill it first")
    try:
        if not isinstance(value, np.ndarray | np.generic):
            return _from_numbers(name, value, library)
        array = np.asarray(value, value.dtype.newbyteorder("="))
        if library is np:
            return _of_numbers(array)
        # Torch takes neither negative strides, nor another byte order, nor read-only memory.
        is_usable = array.flags.carray and min(array.strides, default=0) >= 0
        return library.from_numpy(array if is_usable else array.copy())
    except BatchError:
        raise
    except (TypeError, ValueError, RuntimeError, OverflowError) as error:
        wanted = "an array" if library is np else "a tensor"
        raise TypeError(f"{name}, a {type(value).__name__}, is not {wanted}: {error}") from None


def _of_numbers(array: np.ndarray) -> np.ndarray:
    if _core.promoted_name([array.dtype]) is None:
        raise TypeError(f"its dtype, {array.dtype}, is not that of numbers of at most 64 bits")
    return array


def _from_numbers(name: str, numbers: Any, library: ModuleType) -> Any:
    """Python's floats have 64 bits, which `torch.as_tensor` would round to its default dtype."""
    convert = np.asarray if library is np else library.as_tensor
    array = _of_numbers(convert(numbers)) if library is np else convert(numbers)
    kind = str(array.dtype)
    has_fractions = "float" in kind or "complex" in kind
    if not has_fractions or not isinstance(numbers, Sequence | float | complex):
        return array
    flat: list[Any] = [numbers]
    for _ in range(array.ndim):
        flat = list(chain.from_iterable(flat))
    kinds = set(map(type, flat))
    if len(kinds) <= 1 and all(hasattr(each, "dtype") for each in kinds):
        return array
    wide = "complex128" if "complex" in kind else "float64"
    if kinds != {float} and any(isinstance(n, Integral) and float(n) != int(n) for n in flat):
        raise BatchError(f"{name} has numbers that its dtype, {wide}, cannot hold")
    return convert(numbers, dtype=getattr(library, wide))


def as_items(items: Iterable[Any]) -> list[Any]:
    """Items made of Python's numbers take the dtype of the others, or else a common one."""
    if is_tensor(items) and items.dim() == 0:
        raise BatchError("items must be a sequence, not a tensor without dims")
    given = list(items.unbind() if is_tensor(items) else items)
    if _are_tensors(given):
        return given
    arrays = _each_as_array(given)
    typed = next((index for index, item in enumerate(given) if hasattr(item, "dtype")), None)
    dtype = _common_dtype(arrays) if typed is None else arrays[typed].dtype
    return [
        array if hasattr(item, "dtype") else _cast(array, dtype, index)
        for index, (item, array) in enumerate(zip(given, arrays, strict=True))
    ]


def as_promoted_items(items: list[Any]) -> list[Any]:
    """All items take a common dtype, as in `torch.stack`."""
    arrays = items if _are_tensors(items) else _each_as_array(items)
    if len({array.dtype for array in arrays}) == 1:
        return arrays
    dtype = _common_dtype(arrays)
    return [
        array if is_sparse(array) else _cast(array, dtype, index)
        for index, array in enumerate(arrays)
    ]


def is_sparse(array: object) -> bool:
    return is_tensor(array) and array.layout != library_of(array).strided


def _are_tensors(items: list[Any]) -> bool:
    return countOf(map(type, items), getattr(imported_torch(), "Tensor", None)) == len(items)


def _each_as_array(items: list[Any]) -> list[Any]:
    """An empty list has no shape of its own, so it gets that of another item."""
    library = default_library()
    arrays = [as_array(f"item {index}", item, library) for index, item in enumerate(items)]
    empty = [
        index
        for index, item in enumerate(items)
        if not hasattr(item, "dtype") and arrays[index].shape == (0,)
    ]
    if 0 < len(empty) < len(items):
        model = arrays[min(set(range(len(items))).difference(empty))]
        shape = 0, *model.shape[1:]
        for index in empty:
            arrays[index] = (
                np.empty(shape, model.dtype) if library is np else model.new_empty(shape)
            )
    return arrays


def _common_dtype(arrays: list[Any]) -> Any:
    """Empty items have no say: `torch.tensor([])` is a float, whatever it stands for."""
    found = {array.dtype for array in arrays if 0 not in array.shape} or {arrays[0].dtype}
    dtypes = sorted(found, key=str)
    if (name := _core.promoted_name(dtypes)) is None:
        raise BatchError(f"no dtype suits all of {list(map(str, dtypes))}")
    library = library_of(arrays[0])
    return np.dtype(name) if library is np else getattr(library, name)


def _cast(array: Any, dtype: Any, index: int) -> Any:
    if array.dtype == dtype:
        return array
    if not _core.survives_cast(array, dtype, f"item {index}"):
        raise BatchError(f"item {index} has numbers that the batch's dtype, {dtype}, cannot hold")
    return array.to(dtype) if is_tensor(array) else array.astype(dtype)
