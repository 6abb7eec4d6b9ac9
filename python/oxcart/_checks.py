"""Checks of arguments. Each takes the argument's name, and returns its value in a clean form."""

import math
import operator
from collections.abc import Iterable, Mapping, Sequence
from datetime import timedelta
from typing import TYPE_CHECKING, Any, Literal, TypeAlias, TypeVar, Union

import numpy as np

from oxcart._optional import extra, imported_torch

if TYPE_CHECKING:
    import torch

T = TypeVar("T")

Device: TypeAlias = Union[str, int, "torch.device"]
Devices: TypeAlias = Device | Sequence[Device]
Dims: TypeAlias = int | Sequence[int] | Literal["all"]
Side: TypeAlias = Literal["right", "left"]
Mode: TypeAlias = Literal["stack", "cat"]
ValueMode: TypeAlias = Literal["match", "each", "stack"]
Values: TypeAlias = ValueMode | Mapping[str, ValueMode]

_LARGEST = 2**63 - 1
_MOST_DIMS = 64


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


def mask(value: Any, rows: int) -> list[bool]:
    """A flag for each row, from a list or an array. One flag stands for all."""
    given = np.asarray(value.tolist() if hasattr(value, "tolist") else value)
    flags = given.ravel().tolist() * (1 if given.ndim else rows)
    if len(flags) != rows:
        raise ValueError(f"the mask has {len(flags)} entries, but the session has {rows} rows")
    return [flag("each entry of a mask", entry) for entry in flags]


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


def limit(name: str, value: Any) -> int | None:
    """A count of 0 or more, or None for no limit, which math.inf gives too."""
    is_endless = value is None or (isinstance(value, float) and value == math.inf)
    return None if is_endless else integer(name, value, 0)


def repeats(name: str, value: Any) -> int:
    """A count of 0 or more, or math.inf. None could mean either extreme, and is refused."""
    most = 2**32 - 1
    return most if isinstance(value, float) and value == math.inf else integer(name, value, 0, most)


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


def dim(name: str, value: Any) -> int:
    return integer(name, value, -_MOST_DIMS, _MOST_DIMS - 1)


def dims(value: Any) -> tuple[int, ...] | Literal["all"]:
    if isinstance(value, str):
        choice("dims", value, "all")
        return "all"
    return tuple(dim("dims", each) for each in several(value))


def several(value: Any) -> Iterable[Any]:
    """One value counts as a list of one."""
    is_many = isinstance(value, Iterable) and getattr(value, "ndim", 1) > 0
    return value if is_many and not isinstance(value, str | bytes) else [value]


def number(name: str, value: Any) -> complex:
    """Takes one of NumPy's or torch's scalars too."""
    if getattr(value, "ndim", None) == 0:
        value = value.item()
    kinds: tuple[type[complex], ...] = bool, int, float, complex
    for kind in kinds:
        if isinstance(value, kind):
            return kind(value)
    raise _wrong_type(name, "a number", value)


def real(name: str, value: Any) -> float:
    if not hasattr(value, "__float__"):
        raise _wrong_type(name, "a number", value)
    return float(value)


def device(value: Device, name: str = "device") -> str:
    """Gives "cpu" or "cuda:N". A GPU must exist, and is the current one if it has no index."""
    if not isinstance(value, (str, int, getattr(imported_torch(), "device", str))):
        raise _wrong_type(name, "a str or a torch.device", value)
    text = f"cuda:{value}" if isinstance(value, int) else str(value).strip()
    kind, colon, index = text.partition(":")
    if kind not in ("cpu", "cuda") or (colon and not index.isdecimal()):
        raise ValueError(f"{name} must be 'cpu', 'cuda' or 'cuda:N', not {text!r}")
    if kind == "cpu":
        return "cpu"
    with extra("torch"):
        import torch

    if not torch.cuda.is_available():
        why = "torch finds no CUDA device" if torch.version.cuda else "this torch has no CUDA"
        raise ValueError(f"{name} is {text!r}, but {why}")
    current = torch.cuda.current_device()  # It starts CUDA, too.
    if index and int(index) >= torch.cuda.device_count():
        raise ValueError(
            f"{name} is {text!r}, but torch finds {torch.cuda.device_count()} CUDA devices"
        )
    return f"cuda:{int(index) if index else current}"


def devices(value: Devices) -> tuple[str, ...]:
    if found := tuple(map(device, several(value))):
        return found
    raise ValueError("device cannot be an empty list")
