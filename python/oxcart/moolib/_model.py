"""The tensors that an Accumulator keeps alike across a group."""

from collections.abc import Iterable

import torch
from torch import Tensor

from oxcart import _checks


class Model:
    def __init__(self, parameters: Iterable[Tensor], buffers: Iterable[Tensor]) -> None:
        self.parameters = [_checks.instance("a parameter", each, Tensor) for each in parameters]
        self.buffers = [_checks.instance("a buffer", each, Tensor) for each in buffers]
        self.trainable = [each for each in self.parameters if each.requires_grad]
        for parameter in self.trainable:
            if parameter.grad is None:
                parameter.grad = torch.zeros_like(parameter)

    def zero_gradients(self) -> None:
        for parameter in self.trainable:
            _dense_gradient(parameter).zero_()

    def set_gradients(self, sums: list[Tensor], count: int) -> None:
        if not count:
            self.zero_gradients()
            return
        gradients = [_dense_gradient(parameter) for parameter in self.trainable]
        overwrite("gradients", gradients, sums)
        for gradient, total in zip(gradients, sums, strict=True):
            gradient.div_(count)
            # Members of every release round as above. Only a sum that overflowed is divided first.
            if gradient.dtype != total.dtype and gradient.isinf().any():
                gradient.copy_(total / count)


@torch.inference_mode(False)
def copy_to_cpu(tensor: Tensor) -> Tensor:
    return tensor.detach().to("cpu", copy=True)


def overwrite(kind: str, ours: list[Tensor], theirs: list[Tensor]) -> None:
    if len(ours) != len(theirs):
        raise RuntimeError(f"this model has {len(ours)} {kind}, but the group's has {len(theirs)}")
    pairs = list(zip(ours, theirs, strict=True))
    for index, (target, source) in enumerate(pairs):
        if target.shape != source.shape:
            raise RuntimeError(
                f"number {index} of this model's {kind} has the shape {list(target.shape)}, but "
                f"the group's has {list(source.shape)}"
            )
    for target, source in pairs:
        target.detach().copy_(source)


@torch.inference_mode(False)
def _dense_gradient(parameter: Tensor) -> Tensor:
    """Optimizers set it to None."""
    if parameter.grad is None or parameter.grad.layout != torch.strided:
        parameter.grad = torch.zeros_like(parameter)
    elif parameter.grad.requires_grad:
        parameter.grad = parameter.grad.detach()
    return parameter.grad
