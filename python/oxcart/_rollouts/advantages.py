"""Generalized advantage estimation and V-trace, which are one recursion."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from oxcart._optional import extra

if TYPE_CHECKING:
    from torch import Tensor


def advantages(
    unroll: Mapping[str, Any],
    values: "Tensor",
    *,
    gamma: float = 0.99,
    lam: float = 1.0,
    log_ratios: "Tensor | None" = None,
    max_rho: float = 1.0,
    max_c: float = 1.0,
) -> tuple["Tensor", "Tensor"]:
    """Returns the advantage of each step of `unroll`, and the target for its value.

    It is GAE, or V-trace with `log_ratios`. A truncated episode goes on from the value of its last
    observation. A step that is not valid has no advantage, and its value as its target. Neither
    result has gradients.

    values: one for each observation, so `length + 1` on dim 0.
    log_ratios: for each step, the log probability of its action now, minus that when it was taken.
    max_rho, max_c: cap the ratios that weigh each step's error, and that carry later errors back.
    """
    with extra("torch"):
        import torch

    values = torch.as_tensor(values).detach()
    reward, terminated, truncated, valid = (
        torch.as_tensor(unroll[key], device=values.device).detach()
        for key in ("reward", "terminated", "truncated", "valid")
    )
    _check_shape("values", values, (len(reward) + 1, *reward.shape[1:]))
    for name, factor in ("gamma", gamma), ("lam", lam):
        if not 0 <= factor <= 1:
            raise ValueError(f"{name} must be from 0 to 1, not {factor}")
    for name, cap in ("max_rho", max_rho), ("max_c", max_c):
        if not cap >= 0:
            raise ValueError(f"{name} must be 0 or more, not {cap}")
    for name, flags in ("terminated", terminated), ("truncated", truncated), ("valid", valid):
        _check_shape(name, flags, tuple(reward.shape))
    terminated, truncated, valid = terminated.bool(), truncated.bool(), valid.bool()
    values = values.to(torch.promote_types(values.dtype, torch.float32))

    errors = reward + gamma * values[1:].masked_fill(terminated, 0) - values[:-1]
    carries = gamma * lam * (valid & ~terminated & ~truncated).to(errors.dtype)
    rho = c = torch.ones_like(errors)
    if log_ratios is not None:
        log_ratios = torch.as_tensor(log_ratios, device=values.device).detach()
        _check_shape("log_ratios", log_ratios, tuple(reward.shape))
        ratios = log_ratios.to(errors.dtype).masked_fill(~valid, 0).exp()
        rho, c = ratios.clamp(max=max_rho), ratios.clamp(max=max_c)
    errors = errors.masked_fill(~valid, 0)

    corrections = errors.new_zeros(values.shape)  # Each target, less its value.
    weighted, traces = rho * errors, c * carries
    for t in reversed(range(len(errors))):
        torch.addcmul(weighted[t], traces[t], corrections[t + 1], out=corrections[t])
    return rho * (errors + carries * corrections[1:]), values[:-1] + corrections[:-1]


def _check_shape(name: str, tensor: "Tensor", shape: tuple[int, ...]) -> None:
    if tensor.shape != shape:
        raise ValueError(
            f"{name} must have shape {shape} for this unroll, not {tuple(tensor.shape)}"
        )
