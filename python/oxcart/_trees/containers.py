"""Opens and rebuilds the containers that the core does not know by type."""

import argparse
import importlib
import sys
from collections import ChainMap, OrderedDict, deque
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from enum import Enum
from types import MappingProxyType, SimpleNamespace
from typing import Any, Generic, Literal, NamedTuple, TypeAlias, TypeVar

import numpy as np

from oxcart import _checks
from oxcart._errors import EncodeError
from oxcart._optional import has_torch, imported_torch, is_tensor
from oxcart._trees import mappings
from oxcart._trees.classes import (
    announce,
    build_record,
    classes_named,
    fields_of,
    is_torchs,
    learn,
    name_of,
    open_record,
)

T = TypeVar("T")

# The core knows its kinds of node by these names.
Kind: TypeAlias = Literal[
    "custom list", "custom dict", "dict", "ordered dict", "namedtuple", "dataclass"
]

_SAME = "oxcart:Same"
_TENSORDICT = "tensordict:TensorDict"
_STATE_DICT = "torch:state_dict"  # An OrderedDict with the versions of its modules.
_MAPPING = "mapping "
_TORCH_TUPLES = "torch:Size", "torch.return_types:"  # How their names start.


class Each(list[T]):
    """A list with one item per call of a batch, or per item of a Batcher's batch."""

    def __repr__(self) -> str:
        return f"Each({super().__repr__()})"


@dataclass(frozen=True)
class Same(Generic[T]):
    """In a batched handler's result: `value` goes whole to every caller, whatever it holds."""

    value: T


class BatchSize(tuple[int, ...]):
    """A leaf that gains and loses dims along with the arrays beside it."""

    def resized(self, dim: int, size: int) -> "BatchSize":
        sizes = list(self)
        sizes[dim] = size
        return BatchSize(sizes)


class Registration(NamedTuple):
    cls: type
    flatten: Callable[[Any], tuple[Any, Any]] | None
    unflatten: Callable[[Any, Any], Any] | None


class _Functions(NamedTuple):
    flatten: Callable[[Any], tuple[Any, Any]]
    unflatten: Callable[[Any, Any], Any]


class Opened(NamedTuple):
    kind: Kind
    type_name: str
    context: object
    keys: tuple[object, ...]
    children: tuple[object, ...]


_by_class: dict[type, Registration] = {}
_by_name: dict[str, Registration] = {}

_STANDARD = {
    deque: _Functions(lambda items: (items, items.maxlen), deque),
    MappingProxyType: _Functions(
        lambda items: (items, None), lambda items, _: MappingProxyType(items)
    ),
    ChainMap: _Functions(lambda items: (items, None), lambda items, _: ChainMap(items)),
    SimpleNamespace: _Functions(
        lambda space: (vars(space), None), lambda items, _: SimpleNamespace(**items)
    ),
    argparse.Namespace: _Functions(
        lambda space: (vars(space), None), lambda items, _: argparse.Namespace(**items)
    ),
}
_STANDARD_BY_NAME = {name_of(cls): functions for cls, functions in _STANDARD.items()}


def register(
    cls: type[T],
    flatten: Callable[[T], tuple[Any, Any]] | None = None,
    unflatten: Callable[[Any, Any], T] | None = None,
) -> type[T]:
    """Makes `cls` known as a container, and returns it. Both ends must register it.

    A namedtuple, a dataclass, an enum, or a subclass of dict or UserDict needs no functions. For
    another class, `flatten(obj)` returns `(children, context)`, and `unflatten(children, context)`
    undoes that. The children are a list or a dict of trees. The context is made of plain values,
    and is never batched.
    """
    _checks.instance("cls", cls, type)
    tensor = getattr(imported_torch(), "Tensor", ())
    if cls in _BUILT_IN or issubclass(cls, (np.generic, tensor)):
        raise ValueError(f"{cls.__name__} has a meaning in trees already, and cannot be registered")
    if flatten or unflatten or not _needs_no_functions(cls):
        _checks.function(f"flatten for {cls.__name__}", flatten)
        _checks.function(f"unflatten for {cls.__name__}", unflatten)
    _by_class[cls] = _by_name[name_of(cls)] = Registration(cls, flatten, unflatten)
    learn(cls)
    return cls


def _needs_no_functions(cls: type) -> bool:
    return fields_of(cls) is not None or issubclass(cls, Enum) or mappings.base_of(cls) is not None


_BUILT_IN = (
    *(type(None), bool, int, float, complex, str, bytes),
    *(list, tuple, dict, OrderedDict, Each, Same, np.ndarray),
)


def registrations() -> list[Registration]:
    """What another interpreter must register to know this one's classes, its script's included."""
    in_script = [
        Registration(cls, None, None)
        for cls in _classes_in(sys.modules["__main__"], "__main__:")
        if _needs_no_functions(cls)
    ]
    return in_script + list(_by_class.values())


def _classes_in(namespace: object, prefix: str) -> Iterator[type]:
    for cls in list(vars(namespace).values()):
        if isinstance(cls, type) and name_of(cls).startswith(prefix):
            yield cls
            yield from _classes_in(cls, f"{name_of(cls)}.")


def open_container(obj: Any, prefers_pickle: bool = False) -> Opened | None:
    """With `prefers_pickle`, it leaves out what a pickle would keep more of, unless registered."""
    cls = type(obj)
    if cls is OrderedDict:
        if (metadata := getattr(obj, "_metadata", None)) is not None:
            return _open_custom(_STATE_DICT, obj, dict(metadata))
        return Opened("ordered dict", "", None, tuple(obj), tuple(obj.values()))
    if cls is Same:
        return _open_custom(_SAME, [obj.value], None)
    if (known := _by_class.get(cls)) and known.flatten:
        return _open_custom(name_of(cls), *known.flatten(obj))
    if isinstance(obj, tuple) and is_torchs(cls) and _torch_tuple(name_of(cls)):
        return _open_custom(name_of(cls), obj, None)
    if (values := open_record(obj)) is not None:
        kind: Kind = "namedtuple" if isinstance(obj, tuple) else "dataclass"
        return Opened(kind, announce(cls), None, tuple(values), tuple(values.values()))
    tensordict = sys.modules.get("tensordict")
    if cls is getattr(tensordict, "TensorDict", None):
        return _open_tensordict(obj)
    if prefers_pickle and not known:
        return None
    if standard := _STANDARD.get(cls):
        return _open_custom(name_of(cls), *standard.flatten(obj))
    if not isinstance(obj, Mapping):
        return None
    if isinstance(obj, getattr(tensordict, "TensorDictBase", ())):
        return _open_tensordict(obj)
    items = dict(obj.items())
    if (state := mappings.state_of(obj, items)) is not None:
        return _open_custom(_MAPPING + announce(cls), items, state)
    return None if prefers_pickle else Opened("dict", "", None, tuple(items), tuple(items.values()))


def build_container(kind: Kind, name: str, children: Any, context: Any) -> object:
    if kind in ("namedtuple", "dataclass"):
        return build_record(name, children, is_tuple=kind == "namedtuple")
    if (known := _by_name.get(name)) and known.unflatten:
        return known.unflatten(children, context)
    if standard := _STANDARD_BY_NAME.get(name):
        return standard.unflatten(children, context)
    if name.startswith(_TORCH_TUPLES) and (build := _torch_tuple(name)):
        return build(children)
    if name == _SAME:
        return Same(*children)
    if name == _STATE_DICT:
        state: Any = OrderedDict(children)
        state._metadata = OrderedDict(context)
        return state
    if name == _TENSORDICT:
        return _build_tensordict(children, context)
    if kind == "custom dict" and name.startswith(_MAPPING):
        cls = next(classes_named(name.removeprefix(_MAPPING)), dict)
        return mappings.build(cls, children, context)
    raise EncodeError(f"the receiver has not given {name} and its functions to oxcart.register")


def open_any_container(obj: Any) -> Opened | None:
    """For trees that stay in this process, where any mapping will do.

    A Padded and a Same stay whole.
    """
    if (name := name_of(type(obj))) == "oxcart:Padded" or type(obj) is Same:
        return None
    opened = open_container(obj)
    if opened and (opened.kind == "dict" or opened.type_name.startswith(_MAPPING)):
        return opened._replace(kind="custom dict", type_name=_MAPPING + name, context=None)
    return opened


def build_any_container(
    kind: Kind, name: str, children: Any, context: Any, original: Any
) -> object:
    if name.startswith(_MAPPING):
        return mappings.build_like(original, children)
    return build_container(kind, name, children, context)


def _torch_tuple(name: str) -> Callable[[Any], object] | None:
    """What builds a shape or a result such as `topk`'s. Without torch, they are plain tuples."""
    if not has_torch():
        return tuple
    from oxcart._trees import torch_values

    return torch_values.TUPLES.get(name)


def _open_custom(name: str, children: Any, context: object) -> Opened:
    if isinstance(children, Mapping):
        return Opened("custom dict", name, context, tuple(children), tuple(children.values()))
    if is_tensor(children) or isinstance(children, np.ndarray | str | bytes):
        raise EncodeError(f"flatten for {name} must give its children as a list or a dict")
    return Opened("custom list", name, context, (), tuple(children))


def _open_tensordict(tensordict: Any) -> Opened:
    children = {key: tensordict[key] for key in tensordict.keys()}  # noqa: SIM118 (iterating gives rows)
    children[None] = BatchSize(tensordict.batch_size)
    return _open_custom(_TENSORDICT, children, tensordict.names)


def _build_tensordict(children: dict[str | None, Any], names: list[str | None]) -> object:
    batch_size = tuple(children.pop(None))
    keeps_names = len(names) == len(batch_size) and any(names)
    tensordict = importlib.import_module("tensordict")
    return tensordict.TensorDict(children, batch_size, names=names if keeps_names else None)
