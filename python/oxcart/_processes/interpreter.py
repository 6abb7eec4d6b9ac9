"""Starts a new interpreter that sees what this one does.

A fork of the program would inherit OpenMP's and CUDA's state.
"""

import builtins
import ctypes
import importlib
import os
import pickle
import subprocess
import sys
import time
import warnings
from collections.abc import Mapping
from contextlib import suppress
from itertools import takewhile
from typing import IO, Any

# The parent's script is not run again, so it needs no main guard. Ctrl-C is the parent's to act on.
_BOOTSTRAP = """\
import importlib, pickle, signal, sys
signal.signal(signal.SIGINT, lambda *_: None)
_, modules, parent, channel, setup = sys.argv
with open(int(setup), "rb") as setup:
    sys.path[:], sys.argv[:] = pickle.load(setup)
    pickle.load(setup).restore()
*_, module = map(importlib.import_module, modules.split())
module.main(int(parent), int(channel))
"""


class ProcessState:
    """What a child is to see of this process, as it is at this moment."""

    def __init__(self, added_variables: Mapping[str, str]) -> None:
        self.variables = {**_environment(), **added_variables}
        self.argv, self._orig_argv = list(sys.argv), list(sys.orig_argv)
        self.path = list(sys.path)
        self._cores = os.sched_getaffinity(0)
        self._recursion_limit = sys.getrecursionlimit()
        self._filters = [
            (action, message, (category.__module__, category.__name__), module, line)
            for action, message, categories, module, line in warnings.filters
            for category in (categories if isinstance(categories, tuple) else [categories])
        ]
        self._folder = _present_folder()

    def restore(self) -> None:
        os.environ.clear()
        os.environ.update(self.variables)
        time.tzset()
        if self._folder and self._folder != _present_folder():
            os.chdir(self._folder)
        sys.argv[:], sys.orig_argv[:], sys.path[:] = self.argv, self._orig_argv, self.path
        importlib.invalidate_caches()
        os.sched_setaffinity(0, self._cores)
        sys.setrecursionlimit(self._recursion_limit)
        warnings.resetwarnings()
        warnings.filters[:] = [  # type: ignore[index]
            (action, message, _category(*name), module, line)
            for action, message, name, module, line in self._filters
        ]


def _environment() -> dict[str, str]:
    """Unlike `os.environ`, it has the variables that C code has set."""
    entries: Any = ctypes.POINTER(ctypes.c_char_p).in_dll(ctypes.CDLL(None), "environ")
    # This runs no bytecode, so no other thread can move the array meanwhile.
    copies = list(takewhile(bool, entries)) if entries else []
    parts = (os.fsdecode(entry).partition("=") for entry in copies)
    return {name: text for name, equals, text in parts if name and equals}


def _present_folder() -> str | None:
    with suppress(FileNotFoundError):  # It has been deleted.
        return os.getcwd()
    return None


def _category(module: str, name: str) -> type:
    found = vars(builtins).get(name) if module == "builtins" else None
    return found or _CategoryByName(name, (Warning,), {"__module__": module})


class _CategoryByName(type):
    """Stands for a filter's class of warnings, whose module may be slow to import, or a script."""

    def __subclasscheck__(cls, other: type) -> bool:
        name = cls.__module__, cls.__name__
        return any((base.__module__, base.__name__) == name for base in other.__mro__)


def start_python(
    modules: list[str], channel: int, own_group: bool, state: ProcessState
) -> subprocess.Popen[bytes]:
    """Imports the modules, and calls the last one's `main` with this process's id and `channel`."""
    with memory_file((state.path, state.argv), state) as setup:
        arguments = " ".join(modules), os.getpid(), channel, setup.fileno()
        return subprocess.Popen(
            [sys.executable, *_interpreter_flags(), "-P", "-c", _BOOTSTRAP, *map(str, arguments)],
            stdin=subprocess.DEVNULL,
            pass_fds=[channel, setup.fileno()],
            env=state.variables,
            process_group=0 if own_group else None,
        )


def memfd_create(name: str) -> int:
    """Conda's Python has no `os.memfd_create`."""
    close_on_exec = 1
    if (fd := ctypes.CDLL(None, use_errno=True).memfd_create(name.encode(), close_on_exec)) < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return int(fd)


def memory_file(*values: Any) -> IO[bytes]:
    """Holds a pickle of each, for another process. A pipe would make this one wait for it."""
    file = open(memfd_create("oxcart-setup"), "wb")  # noqa: SIM115
    file.writelines(map(pickle.dumps, values))
    file.seek(0)
    return file


def _interpreter_flags() -> list[str]:
    # As multiprocessing finds them. That leaves out -u, and most of -X.
    flags: list[str] = subprocess._args_from_interpreter_flags()  # type: ignore[attr-defined]
    for name, value in sys._xoptions.items():
        flags += "-X", name if value is True else f"{name}={value}"
    return [*flags, "-u"] if getattr(sys.__stdout__, "write_through", False) else flags
