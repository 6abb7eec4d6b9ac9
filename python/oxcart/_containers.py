"""Opens and rebuilds the containers that the core does not know by type."""

import dataclasses
import importlib
import sys
from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping
from functools import cached_property
from typing import Any, NamedTuple, TypeVar
from weakref import WeakValueDictionary

import numpy as np
import torch

from oxcart import _checks
from oxcart._errors import EncodeError

T = TypeVar("T")

# `NodeKind` in the core.
_CUSTOM_LIST, _ORDERED_DICT, _NAMEDTUPLE, _DATACLASS, _CUSTOM_DICT = 4, 6, 8, 9, 10

_TENSORDICT = "tensordict:TensorDict"
_STATE_DICT = "torch:state_dict"  # An OrderedDict with the versions of its modules.
_MAPPING = "mapping "


class Each(list[T]):
    """A list with one item per call of a batch, or per item of a Batcher's batch."""

    def __repr__(self) -> str:
        return f"Each({super().__repr__()})"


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


class Opened(NamedTuple):
    kind: int
    type_name: str
    context: object
    keys: tuple[object, ...]
    children: tuple[object, ...]


_by_class: dict[type, Registration] = {}
_by_name: dict[str, Registration] = {}
# So that a class that no module holds, such as a local one, is known when it comes back.
_sent: WeakValueDictionary[str, type] = WeakValueDictionary()


def register(
    cls: type[T],
    flatten: Callable[[T], tuple[Any, Any]] | None = None,
    unflatten: Callable[[Any, Any], T] | None = None,
) -> type[T]:
    """Makes `cls` known as a container, and returns it. Both ends must register it.

    A namedtuple or dataclass needs no functions. For another class, `flatten(obj)` returns
    `(children, context)`, and `unflatten(children, context)` undoes that. The children are a list
    or a dict of trees. The context is made of plain values, and is never batched.
    """
    _checks.instance("cls", cls, type)
    if cls in _BUILT_IN or issubclass(cls, np.generic | torch.Tensor):
        raise ValueError(f"{cls.__name__} has a meaning in trees already, and cannot be registered")
    if flatten or unflatten or _fields_of(cls) is None:
        _checks.function(f"flatten for {cls.__name__}", flatten)
        _checks.function(f"unflatten for {cls.__name__}", unflatten)
    _by_class[cls] = _by_name[_name_of(cls)] = Registration(cls, flatten, unflatten)
    return cls


_BUILT_IN = (
    *(type(None), bool, int, float, complex, str, bytes),
    *(list, tuple, dict, OrderedDict, Each, np.ndarray),
)


def registrations() -> list[Registration]:
    """What another interpreter must register to know this one's classes, its script's included."""
    in_script = [
        Registration(cls, None, None)
        for cls in _classes_in(sys.modules["__main__"], "__main__:")
        if _fields_of(cls) is not None
    ]
    return in_script + [known for known in _by_class.values() if known.cls not in _TORCH_TUPLES]


def _classes_in(namespace: object, prefix: str) -> Iterator[type]:
    for cls in list(vars(namespace).values()):
        if isinstance(cls, type) and _name_of(cls).startswith(prefix):
            yield cls
            yield from _classes_in(cls, f"{_name_of(cls)}.")


def open_container(obj: Any) -> Opened | None:
    cls = type(obj)
    if cls is OrderedDict:
        if (metadata := getattr(obj, "_metadata", None)) is not None:
            return _open_custom(_STATE_DICT, obj, dict(metadata))
        return Opened(_ORDERED_DICT, "", None, tuple(obj), tuple(obj.values()))
    if (known := _by_class.get(cls)) and known.flatten:
        return _open_custom(_name_of(cls), *known.flatten(obj))
    if (fields := _fields_of(cls)) is not None:
        _sent[name := _name_of(cls)] = cls
        if isinstance(obj, tuple):
            return Opened(_NAMEDTUPLE, name, None, fields, tuple(obj))
        values = {field: getattr(obj, field) for field in fields} | _other_attributes(obj)
        return Opened(_DATACLASS, name, None, tuple(values), tuple(values.values()))
    if cls is getattr(sys.modules.get("tensordict"), "TensorDict", None):
        children = {key: obj[key] for key in obj.keys()}  # noqa: SIM118 (iterating gives rows)
        return _open_custom(_TENSORDICT, {**children, None: BatchSize(obj.batch_size)}, obj.names)
    return None


def build_container(kind: int, name: str, children: Any, context: Any) -> object:
    if kind in (_NAMEDTUPLE, _DATACLASS):
        return _build_record(kind, name, children)
    if (known := _by_name.get(name)) and known.unflatten:
        return known.unflatten(children, context)
    if name == _STATE_DICT:
        state: Any = OrderedDict(children)
        state._metadata = OrderedDict(context)
        return state
    if name == _TENSORDICT:
        return _build_tensordict(children, context)
    raise EncodeError(f"the receiver has not given {name} and its functions to oxcart.register")


def open_any_container(obj: Any) -> Opened | None:
    """For trees that stay in this process, where any mapping will do. A Padded stays whole."""
    if _name_of(type(obj)) == "oxcart:Padded":
        return None
    if (opened := open_container(obj)) or not isinstance(obj, Mapping):
        return opened
    _sent[name := f"{_MAPPING}{_name_of(type(obj))}"] = type(obj)
    return _open_custom(name, obj, None)


def build_any_container(kind: int, name: str, children: Any, context: Any) -> object:
    if not name.startswith(_MAPPING):
        return build_container(kind, name, children, context)
    cls = _sent[name]
    try:
        return cls(**children) if dataclasses.is_dataclass(cls) else cls(children)
    except TypeError:  # Such as a defaultdict. Torch's collation gives a dict for it too.
        return children


def _open_custom(name: str, children: Any, context: object) -> Opened:
    if isinstance(children, Mapping):
        return Opened(_CUSTOM_DICT, name, context, tuple(children), tuple(children.values()))
    if isinstance(children, torch.Tensor | np.ndarray | str | bytes):
        raise EncodeError(f"flatten for {name} must give its children as a list or a dict")
    return Opened(_CUSTOM_LIST, name, context, (), tuple(children))


def _name_of(cls: type) -> str:
    # In a child of multiprocessing, the script has another name.
    module = "__main__" if cls.__module__ == "__mp_main__" else cls.__module__
    return f"{module}:{cls.__qualname__}"


def _fields_of(cls: type) -> tuple[str, ...] | None:
    """None unless `cls` is a namedtuple, or a dataclass that is no other kind of container."""
    if issubclass(cls, tuple):
        fields = getattr(cls, "_fields", None)
        return fields if isinstance(fields, tuple) else None
    if not dataclasses.is_dataclass(cls) or cls.__new__ is not object.__new__:
        return None
    if getattr(cls, "_is_tensorclass", False):
        return None
    return tuple(field.name for field in dataclasses.fields(cls))


def _other_attributes(record: object) -> dict[str, object]:
    """Those that `__post_init__` or a subclass has set. What can be derived again is left out."""
    return {
        name: value
        for name, value in getattr(record, "__dict__", {}).items()
        if name != "__orig_class__"
        and not isinstance(getattr(type(record), name, None), cached_property)
    }


def _classes_named(name: str) -> Iterator[object]:
    """Looks only into dicts, so that no name can make a module load or code run."""
    if known := _by_name.get(name):
        yield known.cls
    module, _, path = name.partition(":")
    found: object = sys.modules.get(module)
    neighbours = getattr(found, "__dict__", {})
    for part in path.split("."):
        found = getattr(found, "__dict__", {}).get(part)
    yield found
    yield _sent.get(name)
    yield from list(neighbours.values())  # As after `Step = namedtuple("step", ...)`.


def _build_record(kind: int, name: str, values: dict[str, object]) -> object:
    reason = "it has not imported that class; import it there, or give it to oxcart.register"
    for cls in _classes_named(name):
        if not isinstance(cls, type) or _name_of(cls) != name:
            continue
        fields = _fields_of(cls)
        if fields is None or issubclass(cls, tuple) != (kind == _NAMEDTUPLE):
            reason = "its class of that name is of another kind"
        elif not _suits(cls, fields, values):
            reason = f"its class of that name has the fields {list(fields)}, not {list(values)}"
        elif issubclass(cls, tuple):
            return tuple.__new__(cls, [values[field] for field in fields])
        else:
            record: object = object.__new__(cls)
            for field in fields:
                object.__setattr__(record, field, values.pop(field))
            getattr(record, "__dict__", {}).update(values)
            return record
    raise EncodeError(f"the receiver cannot rebuild a {name}: {reason}")


def _suits(cls: type, fields: tuple[str, ...], values: dict[str, object]) -> bool:
    takes_others = not issubclass(cls, tuple) and cls.__dictoffset__ != 0
    return values.keys() >= set(fields) if takes_others else values.keys() == set(fields)


def _build_tensordict(children: dict[str | None, Any], names: list[str | None]) -> object:
    batch_size = tuple(children.pop(None))
    keeps_names = len(names) == len(batch_size) and any(names)
    tensordict = importlib.import_module("tensordict")
    return tensordict.TensorDict(children, batch_size, names=names if keeps_names else None)


def _register_tuple(cls: type[Any]) -> None:
    register(cls, lambda items: (items, None), lambda items, _: cls(items))


# A shape, and the results of the likes of `max` and `topk`.
_TORCH_TUPLES = {torch.Size, *torch.return_types.all_return_types}
for _cls in _TORCH_TUPLES:
    _register_tuple(_cls)
