"""The two ways in which a function keeps state between calls or steps."""

import inspect
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from typing import Any, TypeAlias

from oxcart import _checks

OnClose: TypeAlias = Callable[[list[int], str], object]


@dataclass(eq=False)
class State:
    """What a function keeps for each session. Its handler takes that first, and returns
    `(state, result)`.

    initial: one row's tree of arrays, or a function that makes any object for each session.
    dim: where a batch has its rows, in each array. 1 suits nn.LSTM.
    max_sessions: past it, `open` raises Overloaded.
    idle: a session ends after so many seconds with no call.
    on_close: `on_close(slots, reason)` runs once for each session that ends.
    """

    initial: Any
    _: KW_ONLY
    dim: int = 0
    max_sessions: int = 65536
    idle: float | None = None
    on_close: OnClose | None = None

    def __post_init__(self) -> None:
        self.dim = _checks.dim("dim", self.dim)
        self.max_sessions = _checks.integer("max_sessions", self.max_sessions, 1)
        if self.idle is not None:
            self.idle = _checks.seconds("idle", self.idle)
            if self.idle == 0:
                raise ValueError("idle must be positive; None keeps a session for good")
        _check_plain("initial", self.initial)
        _check_on_close(self.on_close)


@dataclass(eq=False)
class Steps:
    """A streaming function whose calls share batches, and join and leave between steps.

    start: takes the batched arguments of the calls that join, and returns their state.
    step: takes the state of the calls that run, and returns `(state, items, done)`.
    on_close: `on_close(slots, reason)` runs once for each call that `start` was given.
    """

    start: Callable[..., Any]
    step: Callable[[Any], Any]
    _: KW_ONLY
    on_close: OnClose | None = None

    def __post_init__(self) -> None:
        _checks.function("start", self.start)
        _checks.function("step", self.step)
        _check_on_close(self.on_close)


def _check_on_close(on_close: OnClose | None) -> None:
    if on_close is not None:
        _check_plain("on_close", _checks.function("on_close", on_close))


def _check_plain(name: str, value: object) -> None:
    if any(map(inspect.iscoroutinefunction, (value, type(value).__call__))):
        raise TypeError(f"{name} must be a plain function, not an async one")
