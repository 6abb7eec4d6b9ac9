"""Takes arrays and lists where tensors are meant."""

from collections.abc import Iterable
from functools import reduce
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
            return torch.as_tensor(value)
        # Torch takes neither negative strides, nor another byte order, nor read-only memory.
        array = np.asarray(value, value.dtype.newbyteorder("="))
        is_usable = array.flags.carray and min(array.strides, default=0) >= 0
        return torch.from_numpy(array if is_usable else array.copy())
    except (TypeError, ValueError, RuntimeError) as error:
        raise TypeError(f"{name}, a {type(value).__name__}, is not a tensor: {error}") from None


def as_tensors(items: Iterable[Any]) -> list[Tensor]:
    """Python's numbers have no dtype of their own, so items made of them get a common one."""
    if isinstance(items, Tensor) and items.dim() == 0:
        raise BatchError("items must be a sequence, not a tensor without dims")
    given = list(items.unbind() if isinstance(items, Tensor) else items)
    if countOf(map(type, given), Tensor) == len(given):
        return given
    tensors = [as_tensor(f"item {index}", item) for index, item in enumerate(given)]
    typed = [tensors[index] for index, item in enumerate(given) if hasattr(item, "dtype")]
    untyped = [index for index, item in enumerate(given) if not hasattr(item, "dtype")]
    filled = [index for index in untyped if tensors[index].numel()]
    if filled:
        dtypes = [tensors[index].dtype for index in filled]
        dtype = typed[0].dtype if typed else reduce(torch.promote_types, dtypes)
        for index in filled:
            tensors[index] = _numbers_as(dtype, given[index], tensors[index], index)
    for model in typed[:1] or [tensors[index] for index in filled[:1]]:
        for index in untyped:
            if tensors[index].shape == (0,):
                tensors[index] = model.new_empty(0, *model.shape[1:])
    return tensors


def _numbers_as(dtype: torch.dtype, numbers: Any, natural: Tensor, index: int) -> Tensor:
    """Floats may be rounded, as by `torch.tensor`. Nothing else may change."""
    if natural.is_complex() or (natural.dtype == dtype and not dtype.is_floating_point):
        return natural
    if natural.is_floating_point():
        exact = torch.as_tensor(numbers, dtype=torch.float64)
        tensor = exact.to(dtype)
        if dtype.is_floating_point or dtype.is_complex:
            is_kept = tensor.isfinite().equal(exact.isfinite())
        else:
            is_kept = tensor.double().equal(exact)
    else:
        tensor = natural.to(dtype)
        is_kept = tensor.real.to(natural.dtype).equal(natural)
    if not is_kept:
        raise BatchError(f"item {index} has numbers that the batch's dtype, {dtype}, cannot hold")
    return tensor
