"""Lets autograd follow copies that the core makes. It is imported once there are tensors."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from oxcart import _core

Backward = Callable[[Tensor], Sequence[Tensor]]
_unpack_dual: Callable[[Tensor], Any] = torch.autograd.forward_ad.unpack_dual


def are_tracked(tensors: list[Tensor]) -> bool:
    """A forward-mode tangent counts, so that `with_gradient` refuses it rather than drop it."""
    first = tensors[0]
    if not (first.is_floating_point() or first.is_complex()):
        return False
    if torch.is_grad_enabled() and _core.any_requires_grad(tensors):
        return True
    # Outside forward mode the primal is the tensor itself, and no other needs a look.
    if first.layout != torch.strided or _unpack_dual(first).primal is first:
        return False
    return any(_unpack_dual(tensor).tangent is not None for tensor in tensors)


class RaggedCopy(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, results: list[Tensor], backward: Backward, *_: Tensor) -> Tensor:
        context.find_gradients = backward
        return results.pop()

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, *context.find_gradients(gradients[0].to_dense())


def with_gradient(result: Tensor, inputs: Sequence[Tensor], backward: Backward) -> Tensor:
    """Gives `result`, which was computed from `inputs`, its place in the graph."""
    # In a list, or autograd would take it for an input.
    tracked: Tensor = RaggedCopy.apply([result], backward, *inputs)
    return tracked
