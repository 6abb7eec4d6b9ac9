"""Notices when the program imports torch, if it does so after it has imported Oxcart."""

import importlib
import sys
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from importlib import _bootstrap
from importlib.machinery import ModuleSpec
from types import ModuleType

from oxcart._optional import imported_torch

_once: list[Callable[[], object]] = []
_for_each_thread: list[Callable[[], object]] = []


class _Thread(threading.local):
    has_asked = False


_thread = _Thread()


def after_torch_import(action: Callable[[], object]) -> None:
    """Runs `action` now if torch is imported, and otherwise as the last step of its import."""
    if imported_torch():
        action()
    else:
        _once.append(action)


def after_torch_import_in_each_thread(action: Callable[[], object]) -> None:
    """Runs `action` in each thread, at the end of the first `import torch` there.

    It never runs if torch was imported before Oxcart.
    """
    _for_each_thread.append(action)


def skip_in_this_thread() -> None:
    """For a thread that is set up for torch already, so that no later `import` disturbs it."""
    _thread.has_asked = True


class _WatchedSpec(ModuleSpec):
    """CPython sets `_initializing` around a module's code, and reads it in every `import`.

    That read is the only sign of a thread that imports a module once its code has begun to run.
    """

    _initializing: property  # `install` makes it of the two methods.

    def _read(self) -> bool:
        if not _thread.has_asked and "torch" in sys.modules:
            _thread.has_asked = True
            with suppress(ImportError, RuntimeError):  # The statement itself deals with those.
                importlib.import_module("torch")  # It waits for the thread that began.
            if imported_torch():
                _run(_for_each_thread)
        return bool(vars(self).get("_initializing"))

    def _write(self, is_running: bool) -> None:
        _thread.has_asked = True
        has_succeeded = not is_running and "torch" in sys.modules
        try:
            while has_succeeded and _once:
                _once.pop(0)()
        finally:
            vars(self)["_initializing"] = is_running
        if has_succeeded:
            _run(_for_each_thread)


class _WatchedLock(_bootstrap._ModuleLock):  # type: ignore[name-defined, misc]
    """A thread that imports a module while another is still finding it only waits for this lock."""

    def release(self) -> None:
        super().release()
        if not _thread.has_asked and imported_torch():
            _thread.has_asked = True
            _run(_for_each_thread)


def _run(actions: list[Callable[[], object]]) -> None:
    for action in actions:
        action()


class _Finder:
    """Leaves the finding and the loading to the other finders."""

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name != "torch":
            return None
        for finder in sys.meta_path[sys.meta_path.index(self) + 1 :]:
            if hasattr(finder, "find_spec") and (spec := finder.find_spec(name, path, target)):
                if type(spec) is ModuleSpec:
                    spec.__class__ = _WatchedSpec
                    _bootstrap._get_module_lock(name).__class__ = _WatchedLock  # type: ignore[attr-defined]
                return spec
        return None


def install(call_deferring_exceptions: Callable[..., object]) -> None:
    """The core calls it as it loads.

    Before 3.13, CPython discards what a read of `_initializing` raises, and torch causes such reads
    in every training step. So a Ctrl-C is deferred, and the read gives True. The `import` statement
    then runs Python code to wait for the module, and that raises it.
    """
    read = partial(call_deferring_exceptions, _WatchedSpec._read, True)
    _WatchedSpec._initializing = property(read, _WatchedSpec._write)
    if "torch" not in sys.modules:
        sys.meta_path.insert(0, _Finder())
