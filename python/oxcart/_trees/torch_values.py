"""Torch's own values and tuples. The other modules import this one when they first meet one."""

from oxcart._optional import extra

with extra("torch"):
    import torch
    from torch.torch_version import TorchVersion

from collections.abc import Callable
from typing import Any

from oxcart._errors import EncodeError
from oxcart._trees.classes import name_of
from oxcart._trees.value_kinds import ValueKind, in_text


def _constants(cls: type) -> ValueKind:
    def name(constant: object) -> str:
        return str(constant).removeprefix("torch.")

    constants = {name(value): value for value in vars(torch).values() if type(value) is cls}

    def find(text: str) -> object:
        if text not in constants:
            raise EncodeError(f"the receiver's torch has no {cls.__name__} {text!r:.60}")
        return constants[text]

    return in_text(cls, name, find)


KINDS = {
    "torch:dtype": _constants(torch.dtype),
    "torch:layout": _constants(torch.layout),
    "torch:memory_format": _constants(torch.memory_format),
    "torch:device": in_text(torch.device),
    "torch:TorchVersion": in_text(TorchVersion),
    "torch:Size": ValueKind(torch.Size, tuple, torch.Size),  # As a key. Elsewhere it is a tuple.
}
NAMES = {kind.cls: name for name, kind in KINDS.items()}


def _build_size(items: list[Any]) -> object:
    # A batch of shapes has a tensor or an Each for each dim, which a Size cannot hold.
    return torch.Size(items) if all(isinstance(item, int) for item in items) else tuple(items)


# What builds a shape, and the results of the likes of `max` and `topk`.
TUPLES: dict[str, Callable[[list[Any]], object]] = {
    name_of(torch.Size): _build_size,
    **{name_of(cls): cls for cls in torch.return_types.all_return_types},
}
