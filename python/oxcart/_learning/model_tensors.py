"""Reads and writes a model's gradients and buffers, for an Accumulator's core to compute with."""

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy


class ModelTensors:
    """To walk a model takes long, so each method uses what `parameters` or `buffers` last found."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._parameters: dict[str, Tensor] = {}
        self._buffers: dict[str, Tensor] = {}

    def parameters(self) -> dict[str, Tensor]:
        self._parameters = dict(self._model.named_parameters())
        return {
            name: _placeholder(each) if is_lazy(each) else each
            for name, each in self._parameters.items()
        }

    def take_gradients(self, sparse: set[str]) -> dict[str, Tensor]:
        taken = {}
        for name, parameter in self._parameters.items():
            if (gradient := parameter.grad) is None:
                continue
            parameter.grad = None
            if not gradient.is_sparse:
                gradient = gradient.to_dense()
                gradient = gradient.to_sparse(1) if name in sparse else gradient
            taken[name] = gradient
        return taken

    def set_gradients(self, means: dict[str, Tensor]) -> None:
        for name, parameter in self._parameters.items():
            parameter.grad = _gradient_for(parameter, means[name]) if name in means else None

    def buffers(self) -> dict[str, Tensor]:
        self._buffers = {
            name: each
            for name, each in buffers_with_data(self._model).items()
            if each.layout == torch.strided and not each.is_quantized
        }
        return self._buffers

    def write_buffers(self, values: dict[str, Tensor]) -> None:
        for name, value in values.items():
            buffer = self._buffers[name]
            if buffer.is_inference():
                with torch.inference_mode():
                    buffer.copy_(value)
            else:
                buffer.copy_(value)


def buffers_with_data(model: nn.Module) -> dict[str, Tensor]:
    return {
        name: each
        for name, each in model.named_buffers()
        if not (is_lazy(each) or each.is_meta or each.is_mkldnn or each.is_nested)
    }


def _placeholder(lazy: Tensor) -> Tensor:
    return torch.empty(0, dtype=lazy.dtype, device=lazy.device, requires_grad=lazy.requires_grad)


def _gradient_for(parameter: Tensor, mean: Tensor) -> Tensor:
    """A fused optimizer reads a gradient with its parameter's strides."""
    dtype = getattr(parameter, "grad_dtype", None) or mean.dtype
    if mean.is_sparse or parameter.is_contiguous():
        return mean.to(parameter.device, dtype)
    return torch.empty_like(parameter, dtype=dtype).copy_(mean)
