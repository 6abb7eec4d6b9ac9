"""Turns a training state into plain containers and tensors, and back.

Plain means that `torch.load(weights_only=True)` takes it, or that a peer of any release does. What
was converted is listed beside it, so a reader that ignores the list still gets the nearest thing.
"""

import copy
import dataclasses
import inspect
import logging
import random
import sys
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterable, Mapping
from datetime import date, datetime, timedelta
from enum import Enum
from functools import partial, reduce
from pathlib import Path, PurePath
from types import SimpleNamespace
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import torch
from torch import Tensor

from oxcart._errors import EncodeError
from oxcart._trees.arrays import describe_dtype, parse_dtype
from oxcart._trees.containers import registrations

Keys: TypeAlias = tuple[Any, ...]  # From the root to a value.
Conversion: TypeAlias = tuple[Keys, str, Any]  # Where, the kind of value, and what else it needs.

_VALUES = {type(None), bool, int, float, complex, str, torch.Size}
_CONTAINERS = {dict, OrderedDict, list, tuple}
_FACTORIES = {cls.__name__: cls for cls in (int, float, list, dict, set)}
# A state may refer to these, but they are part of the program. Each member keeps its own.
_PROGRAM = type, type(sys), partial, logging.Logger, torch.optim.Optimizer

_Generator: TypeAlias = (
    torch.Generator | np.random.Generator | np.random.RandomState | random.Random
)


class _Opened(NamedTuple):
    kind: str
    contents: Any
    detail: Any = None


def for_checkpoint(state: Any) -> tuple[Any, list[Conversion]]:
    native = Counter, set, torch.dtype, torch.device

    def loads(value: object, kind: str | None) -> bool:
        # Empty bytes are pickled as a call, which `weights_only` refuses.
        return type(value) in native or (type(value) is bytes and value != b"")

    return _Simplifier(loads).run(state)


def for_peer(state: Any, allow_pickle: bool) -> tuple[Any, list[Conversion]]:
    def travels(value: object, kind: str | None) -> bool:
        if kind in ("object", None):
            return allow_pickle or type(value) in _registered()
        return kind in ("array", "scalar", "record", "bytes")

    return _Simplifier(travels).run(state)


class _Simplifier:
    def __init__(self, is_native: Callable[[Any, str | None], bool]) -> None:
        self._is_native = is_native
        self._conversions: list[Conversion] = []

    def run(self, state: Any) -> tuple[Any, list[Conversion]]:
        return self._simplify(state, (), ()), self._conversions

    def _simplify(self, value: Any, keys: Keys, holders: tuple[int, ...]) -> Any:
        if type(value) in _VALUES or isinstance(value, Tensor):
            return value
        if type(value) not in _CONTAINERS:
            opened = _Opened("own", None) if id(value) in holders else _open(value)
            is_native = self._is_native(value, opened and opened.kind)
            if is_native and not isinstance(value, Counter | set):
                return value
            if opened is None:
                raise EncodeError(
                    f"the state has a {type(value).__name__} at {_quote(keys)}, which only a "
                    "pickle could hold; have its state_dict give tensors and plain values"
                )
            contents = self._simplify(opened.contents, keys, (*holders, id(value)))
            if is_native:
                return type(value)(contents)
            self._conversions.append((keys, opened.kind, opened.detail))
            return contents
        for key in value if isinstance(value, dict) else ():
            if not _is_plain_key(key):
                raise EncodeError(f"the state has {key!r} as a key at {_quote(keys)}; use a str")
        return _map(value, lambda key, child: self._simplify(child, (*keys, key), holders))


def _open(value: Any) -> _Opened | None:
    """The contents are a plain value, a tensor, or a plain container of any values."""
    name = _name_of(type(value))
    if isinstance(value, np.ndarray | np.generic):
        return None if value.dtype.hasobject else _open_numpy(value)
    if isinstance(value, Enum):
        return _Opened("enum", [value.value], name)
    if isinstance(value, torch.dtype | torch.device | PurePath):
        kind = "path" if isinstance(value, PurePath) else type(value).__name__
        return _Opened(kind, str(value))
    if isinstance(value, bytes | bytearray):
        return _Opened("bytes" if isinstance(value, bytes) else "bytearray", value.hex())
    if isinstance(value, range):
        return _Opened("range", [value.start, value.stop, value.step])
    if isinstance(value, date):
        return _Opened("date", value.isoformat(), isinstance(value, datetime))
    if isinstance(value, timedelta):
        return _Opened("timedelta", [value.days, value.seconds, value.microseconds])
    if isinstance(value, _Generator):
        return _open_generator(value)
    if isinstance(value, Counter):
        return _Opened("counter", dict(value))
    if isinstance(value, set | frozenset):
        return _Opened("set", list(value), isinstance(value, frozenset))
    if isinstance(value, defaultdict):
        return _Opened("defaultdict", dict(value), getattr(value.default_factory, "__name__", None))
    if isinstance(value, deque):
        return _Opened("deque", list(value), value.maxlen)
    if isinstance(value, _PROGRAM) or inspect.isroutine(value):
        return _Opened("own", None)
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return _Opened("record", tuple(value), name)
    allocate: object = type(value).__new__
    is_python_object = allocate is object.__new__
    if is_python_object and dataclasses.is_dataclass(value):
        fields = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
        return _Opened("record", fields | getattr(value, "__dict__", {}), name)
    if hasattr(value, "state_dict") and hasattr(value, "load_state_dict"):
        return _Opened("stateful", [value.state_dict()], name)
    if isinstance(value, dict):
        return _Opened("mapping", dict(value))
    if (is_python_object or isinstance(value, SimpleNamespace)) and hasattr(value, "__dict__"):
        return _Opened("object", dict(vars(value)), name)
    return None


def _open_numpy(value: np.ndarray[Any, Any] | np.generic) -> _Opened:
    array = np.array(value, order="C")
    detail = describe_dtype(array.dtype), array.itemsize, array.shape
    is_torchs = array.dtype.kind in "biuf" and array.itemsize <= 8 and array.dtype.isnative
    if is_torchs and isinstance(value, np.generic):
        return _Opened("scalar", value.item(), detail)
    tensor = torch.from_numpy(array if is_torchs else array.reshape(-1).view(np.uint8))
    return _Opened("scalar" if isinstance(value, np.generic) else "array", tensor, detail)


def _open_generator(value: _Generator) -> _Opened:
    if isinstance(value, torch.Generator):
        return _Opened("generator", value.get_state())
    if isinstance(value, random.Random):
        return _Opened("generator", value.getstate())
    if isinstance(value, np.random.RandomState):
        return _Opened("generator", value.get_state(legacy=False))
    return _Opened("generator", value.bit_generator.state)


def restore(
    plain: Any, conversions: Iterable[Conversion], own: Any, may_borrow: Callable[[Keys], bool]
) -> Any:
    """Undoes the conversions, in a copy that shares only the tensors which it `may_borrow`.

    `own` is the reader's state of the same objects. It supplies classes, functions, and the devices
    and layouts of tensors, so that no state can make a module load or code run.
    """
    converted = {tuple(keys): (kind, detail) for keys, kind, detail in conversions}

    def rebuild(value: Any, own: Any, keys: Keys) -> Any:
        if type(value) in _CONTAINERS:
            opened = None if type(own) in _CONTAINERS else _open(own)
            parts = opened.contents if opened else own
            value = _map(value, lambda key, child: rebuild(child, _part(parts, key), (*keys, key)))
        elif isinstance(value, Tensor):
            value = value if may_borrow(keys) else _copy_like(own, value)
        else:
            value = copy.deepcopy(value)
        if keys in converted:
            return _build(*converted[keys], value, own, keys)
        # The first release sent every kind of dict as a plain one, and so saved it again.
        is_special = isinstance(own, Counter | defaultdict)
        return _filled(own, value) if is_special and type(value) is dict else value

    return rebuild(plain, own, ())


def _build(kind: str, detail: Any, contents: Any, own: Any, keys: Keys) -> Any:
    match kind:
        case "array" | "scalar":
            dtype, shape = parse_dtype(detail[0], detail[1]), detail[2]
            if not isinstance(contents, Tensor):
                return dtype.type(contents)
            array = contents.cpu().contiguous().numpy().reshape(-1).view(dtype).reshape(shape)
            return array if kind == "array" else array[()]
        case "dtype":
            return vars(torch)[contents.removeprefix("torch.")]
        case "device" | "path":
            return torch.device(contents) if kind == "device" else Path(contents)
        case "bytes" | "bytearray":
            return (bytes if kind == "bytes" else bytearray).fromhex(contents)
        case "range":
            return range(*contents)
        case "date":
            return (datetime if detail else date).fromisoformat(contents)
        case "timedelta":
            return timedelta(*contents)
        case "generator":
            return _set_generator(own, contents, keys)
        case "counter":
            return Counter(contents)
        case "set":
            return frozenset(contents) if detail else set(contents)
        case "defaultdict":
            return defaultdict(getattr(own, "default_factory", _FACTORIES.get(detail)), contents)
        case "deque":
            return deque(contents, detail)
        case "mapping":
            return _filled(own, contents) if isinstance(own, dict) else contents
        case "own":
            return own
        case "stateful" if _name_of(type(own)) == detail:
            own.load_state_dict(*contents)
            return own
        case "object" if _name_of(type(own)) == detail:
            vars(own).update(contents)
            return own
    return _build_instance(
        type(own) if _name_of(type(own)) == detail else None, detail, contents, keys
    )


def _set_generator(own: Any, state: Any, keys: Keys) -> Any:
    if isinstance(own, torch.Generator | np.random.RandomState):
        own.set_state(state)
    elif isinstance(own, np.random.Generator):
        own.bit_generator.state = state
    elif isinstance(own, random.Random):
        own.setstate(state)
    else:
        raise ValueError(f"have a generator at {_quote(keys)} of the state before loading it")
    return own


def _build_instance(cls: Any, name: str, contents: Any, keys: Keys) -> Any:
    if cls is None:
        module, _, path = str(name).partition(":")
        cls = reduce(
            lambda space, part: getattr(space, "__dict__", {}).get(part),
            path.split("."),
            sys.modules.get(module),
        )
    if isinstance(cls, type):
        if issubclass(cls, Enum):
            return cls(*contents)
        if issubclass(cls, tuple) and hasattr(cls, "_fields"):
            return tuple.__new__(cls, contents)
        if dataclasses.is_dataclass(cls) or cls in _registered():
            instance: object = object.__new__(cls)
            for field, value in contents.items():
                object.__setattr__(instance, field, value)
            return instance
    raise ValueError(
        f"cannot rebuild the {name} at {_quote(keys)} of the state: have one in that place before "
        "loading, or import its class and make it a dataclass"
    )


def _map(container: Any, function: Callable[[Any, Any], Any]) -> Any:
    if not isinstance(container, dict):
        return type(container)(function(index, child) for index, child in enumerate(container))
    items = (
        (key.item() if isinstance(key, np.generic) else key, container[key]) for key in container
    )
    mapped: Any = type(container)((key, function(key, child)) for key, child in items)
    if hasattr(container, "_metadata"):  # The versions of a model's modules.
        mapped._metadata = copy.deepcopy(container._metadata)
    return mapped


def _is_plain_key(key: object) -> bool:
    if type(key) is tuple:
        return all(_is_plain_key(each) and not isinstance(each, np.generic) for each in key)
    return type(key.item() if isinstance(key, np.generic) else key) in {*_VALUES, bytes}


def _part(parts: Any, key: Any) -> Any:
    if isinstance(parts, Mapping):
        return parts.get(key)
    is_sequence = isinstance(parts, list | tuple) and isinstance(key, int)
    return parts[key] if is_sequence and 0 <= key < len(parts) else None


def _filled(own: dict[Any, Any], items: dict[Any, Any]) -> dict[Any, Any]:
    """A dict of `own`'s type."""
    result = copy.copy(own)
    result.clear()
    for key, value in items.items():
        result[key] = value
    return result


def _copy_like(own: object, tensor: Tensor) -> Tensor:
    tensor = tensor.detach()
    if not isinstance(own, Tensor):
        return tensor.clone()
    is_dense = own.layout == tensor.layout == torch.strided and not tensor.is_quantized
    if is_dense and own.shape == tensor.shape:
        return torch.empty_like(own, dtype=tensor.dtype).copy_(tensor)
    return tensor.to(own.device, copy=True)


def _registered() -> set[type]:
    return {known.cls for known in registrations()}


def _name_of(cls: type) -> str:
    module = "__main__" if cls.__module__ == "__mp_main__" else cls.__module__
    return f"{module}:{cls.__qualname__}"


def _quote(keys: Keys) -> str:
    return repr(".".join(map(str, keys)))
