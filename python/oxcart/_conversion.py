"""Takes arrays and lists where tensors are meant."""

from collections.abc import Iterable
from functools import reduce
from typing import Any

import numpy as np
import torch
from torch import Tensor


def as_tensor(name: str, value: Any) -> Tensor:
    if isinstance(value, Tensor):
        return value
    try:
        if not isinstance(value, np.ndarray | np.generic):
            return torch.as_tensor(value)
        # Torch takes neither negative strides, nor another byte order, nor read-only memory.
        return torch.from_numpy(np.require(value, value.dtype.newbyteorder("="), "CAW"))
    except (TypeError, ValueError, RuntimeError) as error:
        raise TypeError(f"{name}, a {type(value).__name__}, is not a tensor: {error}") from None


def as_tensors(items: Iterable[Any]) -> list[Tensor]:
    """Python's numbers have no dtype of their own, so items made of them get a common one."""
    given = list(items.unbind() if isinstance(items, Tensor) else items)
    if set(map(type, given)) <= {Tensor}:
        return given
    tensors = [as_tensor(f"item {index}", item) for index, item in enumerate(given)]
    untyped = [index for index, item in enumerate(given) if not hasattr(item, "dtype")]
    dtypes = {tensors[index].dtype for index in untyped if tensors[index].numel()}
    typed = (tensors[index] for index, item in enumerate(given) if hasattr(item, "dtype"))
    for index in untyped:
        if tensors[index].numel():
            tensors[index] = tensors[index].to(reduce(torch.promote_types, dtypes))
    model = next(typed, None)
    if model is None:
        model = next((tensor for tensor in tensors if tensor.numel()), None)
    for index in untyped:
        if model is not None and tensors[index].shape == (0,):
            tensors[index] = model.new_empty(0, *model.shape[1:])
    return tensors
