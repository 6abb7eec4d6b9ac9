"""Checks of arguments, with moolib's errors: TypeError for a type, and otherwise RuntimeError."""

from collections.abc import Iterator
from contextlib import contextmanager

from oxcart import _checks


@contextmanager
def runtime_errors() -> Iterator[None]:
    try:
        yield
    except (ValueError, OSError) as error:
        raise RuntimeError(str(error)) from None


def text(name: str, value: str) -> str:
    return _checks.instance(name, value, str)


def integer(name: str, value: int, lowest: int = -(2**63)) -> int:
    with runtime_errors():
        return _checks.integer(name, value, lowest)


def seconds(name: str, value: float) -> float:
    with runtime_errors():
        return _checks.seconds(name, value)
