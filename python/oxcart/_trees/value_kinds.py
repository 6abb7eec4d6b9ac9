"""How a type of value is turned into a plain form, and back."""

from collections.abc import Callable
from typing import Any, NamedTuple

from oxcart._errors import EncodeError


class ValueKind(NamedTuple):
    cls: type
    open: Callable[[Any], object]
    build: Callable[[Any], object]


def in_text(cls: type[Any], to_text: Callable[[Any], str] = str, parse: Any = None) -> ValueKind:
    return ValueKind(cls, to_text, lambda text: (parse or cls)(checked(text, str)))


def in_fields(cls: type[Any], *names: str) -> ValueKind:
    return ValueKind(
        cls,
        lambda value: {name: getattr(value, name) for name in names},
        lambda fields: cls(*(fields[name] for name in names)),
    )


def checked(plain: Any, cls: type) -> Any:
    if type(plain) is not cls:
        raise EncodeError(f"malformed tree: a {type(plain).__name__} stands for a {cls.__name__}")
    return plain
