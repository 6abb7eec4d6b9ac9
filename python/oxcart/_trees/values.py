"""Values, such as enums, paths and sets, that travel as a type's name and a plain form."""

from datetime import date, datetime, time, timedelta
from decimal import Decimal
from enum import Enum, Flag
from functools import cache
from pathlib import Path, PurePosixPath, PureWindowsPath
from types import EllipsisType
from typing import Any
from uuid import UUID
from zoneinfo import ZoneInfo, available_timezones

import numpy as np

from oxcart._errors import EncodeError
from oxcart._optional import has_torch
from oxcart._trees.classes import (
    NOT_IMPORTED,
    announce,
    build_record,
    classes_named,
    is_torchs,
    open_record,
)
from oxcart._trees.value_kinds import ValueKind, checked, in_fields, in_text

_SCALARS = {bool, int, float, complex, str, bytes}
_zone_names = cache(available_timezones)


def _format_datetime(value: datetime) -> str:
    zone = value.tzinfo.key if isinstance(value.tzinfo, ZoneInfo) else None
    return f"{value.isoformat()}[{zone}]" if zone else value.isoformat()


def _parse_datetime(text: str) -> datetime:
    stamp, _, zone = text.removesuffix("]").partition("[")
    value = datetime.fromisoformat(stamp)
    if not zone:
        return value
    if zone not in _zone_names():  # The name is a file's, so the sender may not choose it freely.
        raise EncodeError(f"the receiver has no time zone {zone!r:.60}; install tzdata there")
    # Converting instead would move a time that the clocks skip, and overflow near `datetime.max`.
    local = value.replace(tzinfo=ZoneInfo(zone))
    return local if local.utcoffset() == value.utcoffset() else local.replace(fold=1)


def _open_dtype(dtype: np.dtype[Any]) -> object:
    description = np.lib.format.dtype_to_descr(dtype)
    if np.lib.format.descr_to_dtype(description) != dtype:
        raise EncodeError(f"the dtype {dtype} is not one of NumPy's own")
    return description


# The receiver runs only what is listed here, whatever name it is sent.
_KINDS = {
    "builtins:set": ValueKind(set, lambda items: items, set),
    "builtins:frozenset": ValueKind(frozenset, lambda items: items, frozenset),
    "builtins:bytearray": ValueKind(bytearray, bytes, lambda data: bytearray(checked(data, bytes))),
    "builtins:range": in_fields(range, "start", "stop", "step"),
    "builtins:slice": in_fields(slice, "start", "stop", "step"),
    "builtins:ellipsis": ValueKind(EllipsisType, lambda _: None, lambda _: ...),
    "pathlib:Path": in_text(type(Path())),
    "pathlib:PurePosixPath": in_text(PurePosixPath),
    "pathlib:PureWindowsPath": in_text(PureWindowsPath),
    "datetime:datetime": in_text(datetime, _format_datetime, _parse_datetime),
    "datetime:date": in_text(date, date.isoformat, date.fromisoformat),
    "datetime:time": in_text(time, time.isoformat, time.fromisoformat),
    "datetime:timedelta": in_fields(timedelta, "days", "seconds", "microseconds"),
    "decimal:Decimal": in_text(Decimal),
    "uuid:UUID": in_text(UUID),
    "numpy:dtype": ValueKind(np.dtype, _open_dtype, np.lib.format.descr_to_dtype),
    "numpy:generic": ValueKind(
        np.generic, lambda cls: np.dtype(cls).char, lambda code: np.dtype(checked(code, str)).type
    ),
}
_NAMES = {kind.cls: name for name, kind in _KINDS.items()}


def open_value(value: Any) -> tuple[str, object] | None:
    """A record counts, since it can be a key or in a set."""
    cls = type(value)
    if isinstance(value, Enum):
        plain = value._value_ if type(value._value_) in _SCALARS else None
        return f"{announce(cls)}:{value._name_ or ''}", plain
    if isinstance(value, np.dtype):
        cls = np.dtype
    elif cls is type and value in np.sctypeDict.values():  # As in `dtype=np.float32`.
        cls = np.generic
    if name := _NAMES.get(cls):
        return name, _KINDS[name].open(value)
    if is_torchs(cls):
        from oxcart._trees import torch_values

        if name := torch_values.NAMES.get(cls):
            return name, torch_values.KINDS[name].open(value)
    fields = open_record(value)
    return None if fields is None else (announce(cls), fields)


def build_value(name: str, plain: Any) -> object:
    if kind := _KINDS.get(name):
        return kind.build(plain)
    if name == "torch:Size" and not has_torch():
        return tuple(plain)
    if name.startswith("torch:"):
        from oxcart._trees import torch_values

        if kind := torch_values.KINDS.get(name):
            return kind.build(plain)
    if name.count(":") > 1:
        module, qualified, member = name.split(":", 2)
        return _build_member(f"{module}:{qualified}", member, plain)
    if type(plain) is not dict:
        raise EncodeError(f"the receiver knows no type of value named {name}")
    return build_record(name, plain)


def _build_member(name: str, member: str, value: Any) -> Enum:
    reason = NOT_IMPORTED
    for cls in classes_named(name):
        if not issubclass(cls, Enum):
            reason = "its class of that name is of another kind"
        elif member in cls.__members__:
            return cls.__members__[member]
        elif issubclass(cls, Flag) and (flags := cls(value))._name_ == (member or None):
            return flags
        else:
            reason = f"its class of that name has no member {member!r}"
    raise EncodeError(f"the receiver cannot rebuild a {name}: {reason}")
