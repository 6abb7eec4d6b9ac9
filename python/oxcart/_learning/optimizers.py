"""Checks an Accumulator's optimizers, and loads their states exactly."""

from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from oxcart import _checks, _signatures

# Where torch has it, it also silences the warning about the casts.
_keep_dtypes = getattr(torch.optim, "preserve_state_dtype_on_load", nullcontext)


def listed(optimizer: Optimizer | Sequence[Optimizer]) -> list[Optimizer]:
    is_list = isinstance(optimizer, list | tuple) and len(optimizer) > 0
    optimizers: Any = optimizer if is_list else [optimizer]
    checked = [_checks.instance("optimizer", each, Optimizer) for each in optimizers]
    for each in checked:
        closure = _signatures.signature(each.step).parameters.get("closure")
        if closure is not None and closure.default is closure.empty:
            raise TypeError(
                f"{type(each).__name__} computes the loss again within its step, so a group cannot "
                "use it: an Accumulator gives one gradient for each step"
            )
    return checked


def load(
    optimizer: Optimizer, saved: dict[str, Any], saved_types: Mapping[Any, torch.dtype]
) -> None:
    """Takes over `saved`. `saved_types` has the dtype that each parameter had when it was saved.

    Torch's own loading may cast the state to its parameter's dtype, keeps a layout that a fused
    step would misread, and replaces a learning rate that is a tensor.
    """
    pairs = [
        (parameter, saved["state"][index])
        for own, group in zip(optimizer.param_groups, saved.get("param_groups", ()), strict=False)
        for parameter, index in zip(own["params"], group["params"], strict=False)
        if isinstance(saved.get("state", {}).get(index), dict)
    ]
    for parameter, state in pairs:
        for key, value in state.items():
            if isinstance(value, Tensor) and key != "step":
                state[key] = _fitted(value, parameter, saved_types.get(parameter))
    settings = [dict(group) for group in optimizer.param_groups]
    with _keep_dtypes():
        optimizer.load_state_dict(saved)
    for parameter, state in pairs:
        _undo_casts(optimizer.state[parameter], state)
    _keep_tensors(settings, optimizer.param_groups)


def _fitted(value: Tensor, parameter: Tensor, saved_type: torch.dtype | None) -> Tensor:
    if value.dtype == saved_type:  # The model may have changed its precision since.
        value = value.to(parameter.dtype)
    is_dense = value.layout == parameter.layout == torch.strided
    if is_dense and value.shape == parameter.shape and value.stride() != parameter.stride():
        return torch.empty_like(parameter, dtype=value.dtype).copy_(value)
    return value


def _undo_casts(loaded: dict[str, Any], saved: dict[str, Any]) -> None:
    for key in loaded.keys() & saved.keys() - {"step"}:
        now, value = loaded[key], saved[key]
        if isinstance(now, Tensor) and isinstance(value, Tensor) and now.dtype != value.dtype:
            loaded[key] = value.to(now.device)
        elif isinstance(value, str):  # Torch takes it for a container.
            loaded[key] = value


def _keep_tensors(before: list[dict[str, Any]], groups: list[dict[str, Any]]) -> None:
    """Settings that are tensors stay the same objects, which groups and the program may share."""
    kept = [
        (group, key, old[key])
        for old, group in zip(before, groups, strict=True)
        for key, value in group.items()
        if _are_alike(old.get(key), value)
    ]
    for group, key, tensor in kept:
        tensor.detach().copy_(group[key])
    for group, key, tensor in kept:
        if torch.equal(tensor, group[key].to(tensor.device)):
            group[key] = tensor


def _are_alike(a: object, b: object) -> bool:
    are_tensors = isinstance(a, Tensor) and isinstance(b, Tensor)
    return are_tensors and (a.shape, a.dtype) == (b.shape, b.dtype)  # type: ignore[attr-defined]
