"""Finds the classes that a message names, and rebuilds records without running their code."""

import dataclasses
import sys
from collections.abc import Iterator
from functools import cached_property
from typing import Any
from weakref import WeakValueDictionary

from oxcart._errors import EncodeError

NOT_IMPORTED = "it has not imported that class; import it there, or give it to oxcart.register"

_registered: dict[str, type] = {}
# So that a class that no module holds, such as a local one, is known when it comes back.
_sent: WeakValueDictionary[str, type] = WeakValueDictionary()


def name_of(cls: type) -> str:
    # In a child of multiprocessing, the script has another name.
    module = "__main__" if cls.__module__ == "__mp_main__" else cls.__module__
    return f"{module}:{cls.__qualname__}"


def is_torchs(cls: type) -> bool:
    """Whether torch defines it. Then torch is imported."""
    return str(cls.__module__).partition(".")[0] == "torch"


def learn(cls: type) -> None:
    _registered[name_of(cls)] = cls


def announce(cls: type) -> str:
    """The name of a class that is being sent."""
    _sent[name := name_of(cls)] = cls
    return name


def classes_named(name: str) -> Iterator[type]:
    """Looks only into dicts, so that no name can make a module load or code run."""
    return (cls for cls in _candidates(name) if isinstance(cls, type) and name_of(cls) == name)


def _candidates(name: str) -> Iterator[object]:
    yield _registered.get(name)
    module, _, path = name.partition(":")
    found: object = sys.modules.get(module)
    neighbours = getattr(found, "__dict__", {})
    for part in path.split("."):
        found = getattr(found, "__dict__", {}).get(part)
    yield found
    yield _sent.get(name)
    yield from list(neighbours.values())  # As after `Step = namedtuple("step", ...)`.


def attributes_of(obj: object) -> dict[str, object]:
    """Those in its `__dict__`. What can be derived again is left out."""
    return {
        name: value
        for name, value in getattr(obj, "__dict__", {}).items()
        if name != "__orig_class__"
        and not isinstance(getattr(type(obj), name, None), cached_property)
    }


def fields_of(cls: type) -> tuple[str, ...] | None:
    """None unless `cls` is a namedtuple, or a dataclass that is no other kind of container."""
    if issubclass(cls, tuple):
        fields = getattr(cls, "_fields", None)
        return fields if isinstance(fields, tuple) else None
    if not dataclasses.is_dataclass(cls) or cls.__new__ is not object.__new__:
        return None
    if getattr(cls, "_is_tensorclass", False):
        return None
    return tuple(field.name for field in dataclasses.fields(cls))


def open_record(obj: Any) -> dict[str, object] | None:
    """Its fields, and then the attributes that `__post_init__` or a subclass has set."""
    if (fields := fields_of(type(obj))) is None:
        return None
    if isinstance(obj, tuple):
        return dict(zip(fields, obj, strict=True))
    return {field: getattr(obj, field) for field in fields} | attributes_of(obj)


def build_record(name: str, values: dict[str, object], is_tuple: bool | None = None) -> object:
    reason = NOT_IMPORTED
    for cls in classes_named(name):
        fields = fields_of(cls)
        if fields is None or is_tuple not in (None, issubclass(cls, tuple)):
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
