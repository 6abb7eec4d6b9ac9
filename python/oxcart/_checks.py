"""Checks of arguments. Each takes the argument's name, and returns its value in a clean form."""

import operator
from collections.abc import Mapping
from datetime import timedelta
from typing import Any, Literal, TypeAlias, TypeVar

import torch

T = TypeVar("T")

Device: TypeAlias = str | torch.device
Mode: TypeAlias = Literal["stack", "cat"]
ValueMode: TypeAlias = Literal["match", "each", "stack"]
Values: TypeAlias = ValueMode | Mapping[str, ValueMode]

_LARGEST = 2**63 - 1


def _wrong_type(name: str, expected: str, value: object) -> TypeError:
    return TypeError(f"{name} must be {expected}, not {type(value).__name__}")


def instance(name: str, value: T, kind: type) -> T:
    if not isinstance(value, kind):
        raise _wrong_type(name, f"a {kind.__name__}", value)
    return value


def function(name: str, value: T) -> T:
    if not callable(value):
        raise _wrong_type(name, "callable", value)
    return value


def flag(name: str, value: Any) -> bool:
    """Refuses the likes of "false", which is true."""
    if value not in (True, False):
        raise _wrong_type(name, "True or False", value)
    return bool(value)


def integer(name: str, value: Any, lowest: int, highest: int = _LARGEST) -> int:
    """Takes a whole float too, as in 1e9."""
    try:
        number = operator.index(
            int(value) if isinstance(value, float) and value.is_integer() else value
        )
    except TypeError:
        raise _wrong_type(name, "an integer", value) from None
    if number < lowest:
        raise ValueError(f"{name} must be at least {lowest}, not {number}")
    if number > highest:
        raise ValueError(f"{name} must be at most {highest}, not {number}")
    return number


def seconds(name: str, value: Any) -> float:
    if isinstance(value, timedelta):
        value = value.total_seconds()
    if not hasattr(value, "__float__"):
        raise _wrong_type(name, "a number of seconds, or math.inf", value)
    if not value >= 0:
        raise ValueError(f"{name} must be 0 or more seconds, not {value}")
    return float(value)


def choice(name: str, value: T, *choices: str) -> T:
    if instance(name, value, str) not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, not {value!r}")
    return value


def mode(value: Mode) -> Mode:
    return choice("mode", value, "stack", "cat")


def values(value: Values) -> Values:
    modes = "match", "each", "stack"
    if not isinstance(value, Mapping):
        return choice("values", value, *modes)
    return {
        instance("a path in values", path, str): choice(f"values[{path!r}]", how, *modes)
        for path, how in value.items()
    }


def device(value: Device) -> torch.device:
    if not isinstance(value, str | torch.device):
        raise _wrong_type("device", "a str or a torch.device", value)
    if str(value).strip().partition(":")[0] != "cpu":
        raise ValueError(f"device must be 'cpu', not {str(value)!r}")
    return torch.device("cpu")
