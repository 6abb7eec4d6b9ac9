"""The core's `TensorArithmetic`: what it cannot compute itself, on a GPU or with sparse tensors."""

import cmath

import torch
from torch import Tensor


def assign(target: Tensor, source: Tensor, factor: float) -> None:
    if factor == 1:
        target.copy_(source)
    else:
        torch.mul(source.to(target.dtype), factor, out=target)


def add(target: Tensor, source: Tensor, factor: float) -> None:
    target.add_(source.to(target.dtype) if source.is_sparse else source, alpha=factor)


def divide(target: Tensor, divisor: float) -> None:
    target.div_(divisor)


def are_finite(tensors: list[Tensor]) -> bool:
    """A sum is much quicker than a look at each element, and is finite unless it overflows."""
    sums = [each.sum() for each in tensors]
    return all(
        cmath.isfinite(total.item()) or each.isfinite().all()
        for each, total in zip(tensors, sums, strict=True)
    )


def are_equal(a: Tensor, b: Tensor) -> bool:
    return a.equal(b)
