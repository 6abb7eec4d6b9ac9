"""Takes arrays and lists where tensors are meant. No number is changed on the way."""

import math
from collections.abc import Iterable, Sequence
from functools import reduce
from itertools import chain
from numbers import Integral
from operator import countOf
from typing import Any

import numpy as np
import torch
from torch import Tensor

from oxcart._errors import BatchError


def as_tensor(name: str, value: Any) -> Tensor:
    if isinstance(value, Tensor):
        return value
    if isinstance(value, np.ma.MaskedArray):
        raise TypeError(f"{name} is a masked array, whose mask would be lost; fill it first")
    try:
        if not isinstance(value, np.ndarray | np.generic):
            return _from_numbers(name, value)
        # Torch takes neither negative strides, nor another byte order, nor read-only memory.
        array = np.asarray(value, value.dtype.newbyteorder("="))
        is_usable = array.flags.carray and min(array.strides, default=0) >= 0
        return torch.from_numpy(array if is_usable else array.copy())
    except BatchError:
        raise
    except (TypeError, ValueError, RuntimeError, OverflowError) as error:
        raise TypeError(f"{name}, a {type(value).__name__}, is not a tensor: {error}") from None


def _from_numbers(name: str, numbers: Any) -> Tensor:
    """Python's floats have 64 bits, which `torch.as_tensor` would round to its default dtype."""
    tensor = torch.as_tensor(numbers)
    if not _has_fractions(tensor.dtype) or not isinstance(numbers, Sequence | float | complex):
        return tensor
    flat: list[Any] = [numbers]
    for _ in range(tensor.dim()):
        flat = list(chain.from_iterable(flat))
    kinds = set(map(type, flat))
    if len(kinds) <= 1 and all(issubclass(kind, np.generic | Tensor) for kind in kinds):
        return tensor
    wide = torch.complex128 if tensor.is_complex() else torch.float64
    if kinds != {float} and any(isinstance(n, Integral) and float(n) != int(n) for n in flat):
        raise BatchError(f"{name} has numbers that its dtype, {wide}, cannot hold")
    return torch.as_tensor(numbers, dtype=wide)


def as_tensors(items: Iterable[Any]) -> list[Tensor]:
    """Items made of Python's numbers take the dtype of the others, or else a common one."""
    if isinstance(items, Tensor) and items.dim() == 0:
        raise BatchError("items must be a sequence, not a tensor without dims")
    given = list(items.unbind() if isinstance(items, Tensor) else items)
    if countOf(map(type, given), Tensor) == len(given):
        return given
    tensors = _each_as_tensor(given)
    typed = next((index for index, item in enumerate(given) if hasattr(item, "dtype")), None)
    dtype = _common_dtype(tensors) if typed is None else tensors[typed].dtype
    return [
        tensor if hasattr(item, "dtype") else _cast(tensor, dtype, index)
        for index, (item, tensor) in enumerate(zip(given, tensors, strict=True))
    ]


def as_promoted_tensors(items: Sequence[Any]) -> list[Tensor]:
    """All items take a common dtype, as in `torch.stack`."""
    tensors = _each_as_tensor(items)
    if len({tensor.dtype for tensor in tensors}) == 1:
        return tensors
    dtype = _common_dtype(tensors)
    return [
        _cast(tensor, dtype, index) if tensor.layout == torch.strided else tensor
        for index, tensor in enumerate(tensors)
    ]


def _each_as_tensor(items: Sequence[Any]) -> list[Tensor]:
    """An empty list has no shape of its own, so it gets that of another item."""
    if countOf(map(type, items), Tensor) == len(items):
        return list(items)
    tensors = [as_tensor(f"item {index}", item) for index, item in enumerate(items)]
    empty = [
        index
        for index, item in enumerate(items)
        if not hasattr(item, "dtype") and tensors[index].shape == (0,)
    ]
    if 0 < len(empty) < len(items):
        model = tensors[min(set(range(len(items))).difference(empty))]
        for index in empty:
            tensors[index] = model.new_empty(0, *model.shape[1:])
    return tensors


def _common_dtype(tensors: list[Tensor]) -> torch.dtype:
    """Empty items have no say: `torch.tensor([])` is a float, whatever it stands for."""
    dtypes = {tensor.dtype for tensor in tensors if tensor.numel()} or {tensors[0].dtype}
    try:
        return reduce(torch.promote_types, sorted(dtypes, key=str))
    except RuntimeError:
        raise BatchError(f"torch has no dtype for all of {sorted(map(str, dtypes))}") from None


def _has_fractions(dtype: torch.dtype) -> bool:
    return dtype.is_floating_point or dtype.is_complex


def _cast(tensor: Tensor, dtype: torch.dtype, index: int) -> Tensor:
    if tensor.dtype == dtype:
        return tensor
    cast = tensor.to(dtype)
    if not is_unchanged(tensor.detach(), cast.detach()):
        raise BatchError(f"item {index} has numbers that the batch's dtype, {dtype}, cannot hold")
    return cast


def is_unchanged(before: Tensor, after: Tensor) -> bool:
    """Whether a cast kept the numbers. A float need only read the same: float32 holds 0.1."""
    if before.is_complex() and not after.is_complex():
        return False
    # Wrapping around can be undone by the cast back.
    signed = [x.real for x in (before, after) if x.dtype.is_signed]
    if len(signed) == 1 and (signed[0] < 0).any():
        return False
    back = (after if before.is_complex() else after.real).to(before.dtype)
    if back.equal(before):
        return True
    if not (_has_fractions(before.dtype) and _has_fractions(after.dtype)):
        return False
    digits = round(-math.log10(torch.finfo(after.dtype).resolution))
    return all(
        old == new or math.isnan(old) or old == float(f"{new:.{digits}g}")
        for old, new in zip(_real_numbers(before), _real_numbers(back), strict=True)
    )


def _real_numbers(tensor: Tensor) -> list[float]:
    return (torch.view_as_real(tensor) if tensor.is_complex() else tensor).flatten().tolist()
