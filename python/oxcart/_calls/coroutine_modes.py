"""Keeps torch's modes from passing between the coroutines and generators that share a thread.

Torch may be imported at any time, even by a handler, or never.
"""

import contextvars
import threading
from collections.abc import Callable, Coroutine, Generator, Iterable
from types import ModuleType
from typing import Any

from oxcart._calls.handler_modes import start_handler
from oxcart._calls.running import serving
from oxcart._import_hook import after_torch_import_in_each_thread, skip_in_this_thread
from oxcart._optional import imported_torch


class _Thread(threading.local):
    stepping: "_OwnModes | None" = None  # Torch may be imported during its step.


_thread = _Thread()
_loaded: ModuleType | None = None


def _torch_modes() -> ModuleType | None:
    global _loaded
    if _loaded is None and imported_torch():
        from oxcart._calls import torch_modes

        _loaded = torch_modes
    return _loaded


class _OwnModes:
    """Work that runs in steps, and keeps its modes from each to the next."""

    _modes: Any = None  # With none yet, it has those of the thread.
    _switch: Any = None

    def _step(self, step: Callable[..., Any], *arguments: object) -> Any:
        outer, _thread.stepping = _thread.stepping, self
        self._switch_on()
        try:
            return step(*arguments)
        finally:
            _thread.stepping = outer
            if self._switch and _loaded:
                modes, self._switch = _loaded.undo(self._switch), None
                self._modes = modes if modes.stream is None else _to_keep(modes)

    def _switch_on(self) -> None:
        if self._switch or not (modes := _loaded or _torch_modes()):
            return
        if self._modes is None:
            skip_in_this_thread()
        # One that is older than torch's import has set no mode, but for a handler's.
        self._switch = modes.switch(self._modes, self._modes is None and serving() is None)


class WithOwnModes(_OwnModes, Coroutine[Any, Any, Any]):
    """A `with torch.autocast(...)` around an `await` then holds for this coroutine alone.

    If it `inherits`, it starts with the modes of the code that made it, as a task does with context
    variables.
    """

    def __init__(self, work: Coroutine[Any, Any, Any], inherits: bool = True) -> None:
        self._work = work
        if inherits and (modes := _torch_modes()):
            self._modes = _to_keep(modes.read())

    def send(self, value: object) -> Any:
        return self._step(self._work.send, value)

    def throw(self, *error: Any) -> Any:
        return self._step(self._work.throw, *error)

    def close(self) -> None:
        self._step(self._work.close)

    def __await__(self) -> Generator[Any, Any, Any]:
        raise TypeError("only its task runs this coroutine")

    def __getattr__(self, name: str) -> Any:  # Debuggers and anyio look at a task's frame.
        return getattr(self._work, name)


class OwnGenerator(_OwnModes):
    """A stream on a worker, with modes and context variables of its own. A call gives an item."""

    def __init__(self, items: Iterable[Any]) -> None:
        self._items = iter(items)
        self._context = contextvars.copy_context()

    def __call__(self) -> Any:
        return self._step(self._context.run, next, self._items)

    def close(self) -> None:
        items, self._items = self._items, iter(())
        if isinstance(items, Generator):
            self._step(self._context.run, items.close)


def _to_keep(modes: Any) -> Any:
    """A loop's own tasks keep no device. They would go back to GPU 0, and make a context there."""
    is_users = serving() or threading.current_thread() is threading.main_thread()
    return modes if is_users else modes._replace(stream=None)


def _catch_up() -> None:
    """Does for a handler that has just imported torch what would have been done before it."""
    if serving():
        start_handler()
    if _thread.stepping:
        _thread.stepping._switch_on()


after_torch_import_in_each_thread(_catch_up)
