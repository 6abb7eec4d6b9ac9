"""A comparer of trees that forgives nothing but strides and autograd history."""

import dataclasses
import struct
from argparse import Namespace
from collections import defaultdict, deque
from collections.abc import Mapping
from types import SimpleNamespace

import numpy as np
import torch
from tensordict import TensorDict


def assert_same(actual, expected, path="tree"):
    """Checks types, key order, dtypes, shapes, layouts and every bit of every value."""
    kind = torch.Tensor if type(expected) is torch.nn.Parameter else type(expected)
    assert type(actual) is kind, f"{path}: {type(actual)} in place of {kind}"
    if isinstance(expected, torch.Tensor):
        assert not actual.requires_grad, f"{path} is attached to a graph"
        expected = expected.detach()
    if isinstance(expected, np.ndarray):
        assert actual.flags.writeable, f"{path} is read-only"

    (actual_facts, actual_children), (facts, children) = _open(actual), _open(expected)
    if actual_facts != facts:  # Not an assert: pytest would take minutes to diff large leaves.
        raise AssertionError(f"{path}: {actual_facts!r:.300} in place of {facts!r:.300}")
    assert list(actual_children) == list(children), f"{path} has other children"
    for label, child in children.items():
        assert_same(actual_children[label], child, f"{path}.{label}")


def _open(node):
    """Returns what can be compared with ==, and the subtrees by label."""
    match node:
        case torch.Tensor():
            return _open_tensor(node)
        case np.ndarray() | np.generic():
            # A long double's padding bytes are arbitrary.
            data = repr(node.tolist()) if node.dtype.char in "gG" else node.tobytes()
            return (node.dtype, node.shape, data), {}
        case TensorDict():
            return (node.batch_size, node.names), dict(node.items())
        case Mapping():  # The repr tells 1 from 1.0 and True.
            return (repr(list(node)), isinstance(node, defaultdict) and node.default_factory), node
        case deque():
            return node.maxlen, dict(enumerate(node))
        case SimpleNamespace() | Namespace():
            return None, vars(node)
        case list() | tuple():
            return len(node), dict(enumerate(node))
        case float() | complex():
            return struct.pack("dd", node.real, node.imag), {}
        case _ if dataclasses.is_dataclass(node):
            return None, {f.name: getattr(node, f.name) for f in dataclasses.fields(node)}
        case _:
            return node, {}


def _open_tensor(tensor):
    kind = (tensor.dtype, tensor.layout, tensor.device)
    if tensor.is_nested:
        return (*kind, "nested"), dict(enumerate(tensor.unbind()))
    kind = (*kind, tensor.shape)
    if tensor.is_quantized:
        if tensor.qscheme() == torch.per_tensor_affine:
            scaling = (tensor.q_scale(), tensor.q_zero_point())
        else:
            scaling = (
                tensor.q_per_channel_axis(),
                tensor.q_per_channel_scales().tolist(),
                tensor.q_per_channel_zero_points().tolist(),
            )
        return (*kind, scaling), {"integers": tensor.int_repr()}
    if tensor.layout == torch.sparse_coo:
        merged = tensor.coalesce()
        return kind, {"indices": merged.indices(), "values": merged.values()}
    if tensor.layout == torch.sparse_csr:
        parts = tensor.crow_indices(), tensor.col_indices(), tensor.values()
        return kind, dict(zip(("rows", "columns", "values"), parts, strict=True))
    return (*kind, _bytes_of(tensor)), {}


def _bytes_of(tensor):
    if tensor.numel() == 0:
        return b""
    plain = tensor.resolve_conj().resolve_neg()
    return plain.unsqueeze(-1).view(torch.uint8).numpy().tobytes()
