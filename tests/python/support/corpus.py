"""Awkward trees, by name. Each is made on demand, and comes out the same in every process."""

import math
from collections import OrderedDict, namedtuple
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from tensordict import TensorDict

Point = namedtuple("Point", "x y")
Nothing = namedtuple("Nothing", "")


class Step(NamedTuple):
    obs: object
    reward: object = 0.0


@dataclass
class Sample:
    data: object
    label: object = None


@dataclass(frozen=True, slots=True)
class Frozen:
    value: object


@dataclass
class Derived(Sample):
    extra: object = field(default=7, kw_only=True)
    hidden: object = field(default=8, init=False)


class Outer:
    @dataclass
    class Inner:
        value: object


QUANTIZED_DTYPES = {torch.qint8, torch.quint8, torch.qint32, torch.quint4x2, torch.quint2x4}
DTYPES = sorted(
    {value for value in vars(torch).values() if isinstance(value, torch.dtype)} - QUANTIZED_DTYPES,
    key=str,
)
NUMPY_DTYPES = [
    *("?", "i1", "u1", "i2", "u2", "i4", "u4", "i8", "u8", "f2", "f4", "f8", "c8", "c16"),
    *("longdouble", "clongdouble", ">i4", ">f8", "U3", "S5", "M8[ns]", "M8[D]", "m8[s]"),
]
EVENT = np.dtype([("x", "i2"), ("t", ">u8"), ("on", "?"), ("at", "f4", (2,))])


def patterned(shape, dtype):
    """A tensor of any dtype whose bytes vary, so that a misplaced one shows."""
    count = math.prod(shape)
    data = (torch.arange(count * dtype.itemsize) * 37 + 11) % (2 if dtype == torch.bool else 251)
    return data.to(torch.uint8).view(dtype).view(shape)


def _grid(*shape):
    return torch.arange(math.prod(shape), dtype=torch.float32).view(shape)


def _tensors_of(dtype):
    return [patterned(shape, dtype) for shape in [(), (0, 3), (2,), (3, 5)]]


def _arrays_of(dtype):
    array = np.arange(6).astype(dtype)
    return [array, array.reshape(2, 3).T, array[:0], array[1:2].reshape(()), array[1]]


def _complex():
    return torch.complex(_grid(2, 3), _grid(2, 3) + 10)


def _coo(indices, values, shape):
    return torch.sparse_coo_tensor(indices, values, shape, check_invariants=True)


def _nested(layout, *shapes):
    return torch.nested.nested_tensor([_grid(*shape) for shape in shapes], layout=layout)


def _jagged_with_holes():
    starts, lengths = torch.tensor([0, 2, 1]), torch.tensor([2, 3, 1])
    return torch.nested.narrow(_grid(3, 5, 2), 1, starts, lengths, layout=torch.jagged)


def _deep(depth):
    return [_deep(depth - 1)] if depth else _grid(2)


def _reordered():
    ordered = OrderedDict(a=1, b=_grid(2), c=3)
    ordered.move_to_end("a")
    return ordered


PLAIN = {
    "none": lambda: None,
    "bools": lambda: [True, False, 1, 0, 1.0],
    "ints": lambda: [s * 2**n + d for s in (1, -1) for n in (0, 7, 31, 63, 64) for d in (-1, 0, 1)],
    "huge-ints": lambda: [2**200 + 1, -(7**9000)],
    "floats": lambda: [0.0, -0.0, 0.1, 5e-324, 1.7e308, math.inf, -math.inf, math.nan],
    "complex": lambda: [1 + 2j, complex(-0.0, math.nan)],
    "strings": lambda: ["", "a\0b", "żółć 牛车 🐂"],
    "lone-surrogate": lambda: "\udc80",
    "bytes": lambda: [b"", bytes(range(256))],
    "long-text": lambda: ["é" * 300_000, bytes(range(256)) * 20_000],
}

CONTAINERS = {
    "empty-containers": lambda: [{}, [], (), OrderedDict(), Nothing(), [[]], ((),)],
    "dict-order": lambda: [{"b": _grid(1), "a": _grid(2)}, {"a": _grid(2), "b": _grid(1)}],
    "odd-keys": lambda: {
        key: index
        for index, key in enumerate([None, True, 2, -(2**70), 0.5, 1j, "", "a.b", "2", b"2"])
    },
    "tuple-keys": lambda: {(): 0, (1, "a"): _grid(2), (1,): 2, (None, b"x", 0.5): 3},
    "equal-keys-of-other-types": lambda: [{1: "int"}, {1.0: "float"}, {True: "bool"}],
    "ordered-dict": _reordered,
    "namedtuples": lambda: [Point(_grid(2), Point(1, 2)), Step({"frame": _grid(2, 2)})],
    "dataclasses": lambda: [Sample(_grid(3), "cat"), Frozen((1, 2)), Derived(1, extra=_grid(1))],
    "inner-dataclass": lambda: Outer.Inner(_grid(2)),
    "shared-subtree": lambda: [[_grid(2)]] * 3,
    "deep": lambda: _deep(50),
    "wide": lambda: {f"key{index}": torch.tensor(index) for index in range(2000)},
    "tensordict": lambda: TensorDict(
        {"obs": _grid(2, 3), "next": TensorDict({"done": _grid(2, 3, 1) > 2}, [2, 3])}, [2]
    ),
    "tensordict-without-batch-size": lambda: [TensorDict({"x": _grid(3)}), TensorDict({}, [4])],
    "tensordict-with-names": lambda: TensorDict({"x": _grid(2, 3)}, [2, 3], names=["env", "time"]),
}

VIEWS = {
    "transposed": lambda: torch.arange(6).view(2, 3).t(),
    "stepped": lambda: torch.arange(6)[::2],
    "expanded": lambda: torch.ones(1).expand(4),
    "offset": lambda: _grid(4, 4)[2:, 1:],
    "overlapping": lambda: _grid(8).unfold(0, 4, 1),
    "channels-last": lambda: _grid(2, 3, 4, 5).contiguous(memory_format=torch.channels_last),
    "many-dims": lambda: _grid(*[1, 2] * 6).permute(*range(11, -1, -1)),
    "large-transposed": lambda: _grid(700, 900).t(),
    "conjugate": lambda: [_complex().conj(), _complex().mH],
    "negative": lambda: [_complex().conj().imag, _complex()[:1, 0].conj().imag],
    "odd-sizes-side-by-side": lambda: [
        patterned((size,), dtype)
        for size in (1, 3, 16383, 16384, 16385)
        for dtype in (torch.uint8, torch.complex128)
    ],
    "requires-grad": lambda: [_grid(2).requires_grad_() * 2, torch.nn.Parameter(_grid(3))],
}

LAYOUTS = {
    "coo": lambda: _grid(2, 3, 4).remainder(3).to_sparse(),
    "coo-duplicates": lambda: _coo([[1, 0, 1]], [1.0, 2.0, 3.0], (3,)),
    "coo-hybrid": lambda: _grid(3, 2).to_sparse(1),
    "coo-all-zero": lambda: torch.zeros(2, 3).to_sparse(),
    "coo-vast": lambda: _coo([[5], [2**40]], [1], (10, 2**41)),
    "coo-large": lambda: _grid(100, 100).to_sparse(),
    "csr": lambda: _grid(3, 4).remainder(2).to_sparse_csr(),
    "csr-batched": lambda: (_grid(2, 3, 4) + 1).to_sparse_csr(),
    "csr-all-zero": lambda: torch.zeros(2, 3).to_sparse_csr(),
    "csr-int32": lambda: torch.sparse_csr_tensor(
        torch.tensor([0, 1, 2]).int(),
        torch.tensor([2, 0]).int(),
        _grid(2),
        (2, 3),
        check_invariants=True,
    ),
    "nested-strided": lambda: _nested(torch.strided, (2, 3), (0, 3), (4, 1)),
    "nested-strided-transposed": lambda: _nested(torch.strided, (2, 3), (4, 1)).transpose(1, 2),
    "nested-jagged": lambda: _nested(torch.jagged, (2, 3), (0, 3), (4, 3)),
    "nested-jagged-transposed": lambda: _nested(torch.jagged, (2, 3), (4, 3)).transpose(1, 2),
    "nested-jagged-with-holes": _jagged_with_holes,
    "quantized-per-tensor": lambda: [
        torch.quantize_per_tensor(_grid(2, 3), 0.25, 3, dtype).t()
        for dtype in (torch.qint8, torch.quint8, torch.qint32)
    ],
    "quantized-per-channel": lambda: torch.quantize_per_channel(
        _grid(2, 3), torch.tensor([0.1, 0.2, 0.3]), torch.tensor([0, 1, 2]), 1, torch.qint8
    ),
}

NUMPY = {
    "numpy-reversed": lambda: np.arange(12).reshape(3, 4)[::-1, ::-2],
    "numpy-fortran": lambda: np.asfortranarray(np.arange(12.0).reshape(3, 4)),
    "numpy-broadcast": lambda: np.broadcast_to(np.arange(3), (2, 3)),
    "numpy-read-only": lambda: np.frombuffer(b"abcdefgh", np.uint16),
    "numpy-unaligned": lambda: np.frombuffer(bytes(range(17)), np.int64, offset=1),
    "numpy-large": lambda: np.arange(300_000.0),
    "numpy-structured": lambda: _arrays_of(EVENT),
    "numpy-field-view": lambda: np.arange(6).astype(EVENT)["x"],
    "numpy-empty-strings": lambda: [np.str_(""), np.bytes_(b""), np.array(["", ""])],
}

CORPUS = {
    **PLAIN,
    **CONTAINERS,
    **VIEWS,
    **LAYOUTS,
    **NUMPY,
    **{str(dtype): partial(_tensors_of, dtype) for dtype in DTYPES},
    **{f"numpy.{dtype}": partial(_arrays_of, dtype) for dtype in NUMPY_DTYPES},
}
