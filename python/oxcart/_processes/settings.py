"""Carries what a script has set for torch and for logging to a process that does not run it."""

import logging
import os
import pickle
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import partial, wraps
from typing import Any, TypeAlias

from oxcart._import_hook import after_torch_import
from oxcart._optional import imported_torch
from oxcart._processes.pickling import dumps

_Setting: TypeAlias = tuple[Callable[[], Any], Callable[[Any], object]]  # Its getter and setter.


def _torch_settings() -> dict[str, _Setting]:
    import torch

    cudnn = torch.backends.cudnn
    return {
        "dtype": (torch.get_default_dtype, torch.set_default_dtype),
        "threads": (torch.get_num_threads, torch.set_num_threads),
        "determinism": (torch.get_deterministic_debug_mode, torch.set_deterministic_debug_mode),
        "precision": (torch.get_float32_matmul_precision, torch.set_float32_matmul_precision),
        **{
            name: (partial(getattr, cudnn, name), partial(setattr, cudnn, name))
            for name in ("enabled", "benchmark", "deterministic")
        },
    }


def _thread_variables() -> list[str | None]:
    return [os.environ.get(name) for name in ("OMP_NUM_THREADS", "MKL_NUM_THREADS")]


# Torch reads them once, so a script that changes one later means that for its children.
_thread_variables_at_import: list[str | None] = []
after_torch_import(lambda: _thread_variables_at_import.extend(_thread_variables()))


def _pickle_torch_settings(with_threads: bool) -> bytes:
    """They stay pickled in the child until it imports torch, if it ever does."""
    values = {}
    for name, (get, _) in _torch_settings().items():
        with suppress(RuntimeError):  # There is no one precision if backends have their own.
            values[name] = get()
    if not with_threads or _thread_variables() != _thread_variables_at_import:
        del values["threads"]
    return pickle.dumps(values)


def _restore_torch_settings(pickled: bytes) -> None:
    settings = _torch_settings()
    for name, value in pickle.loads(pickled).items():
        get, set_to = settings[name]
        if get() != value:  # Some setters are slow, or switch a library's own choice off.
            set_to(value)


class Settings:
    """The settings of torch and logging, as they are at this moment."""

    _inherited: bytes | None = None  # Torch's, which this process passes on if it has no torch yet.

    def __init__(self, with_threads: bool) -> None:
        self._torch = (
            _pickle_torch_settings(with_threads) if imported_torch() else Settings._inherited
        )
        loggers = {"": logging.root, **logging.root.manager.loggerDict}
        self._levels = {
            name: logger.level
            for name, logger in loggers.items()
            if isinstance(logger, logging.Logger) and (logger.level or not name)
        }
        self._outputs = [output for each in logging.root.handlers if (output := _describe(each))]

    def restore(self) -> None:
        Settings._inherited = self._torch
        if self._torch:
            after_torch_import(partial(_restore_torch_settings, self._torch))
        for name, level in self._levels.items():
            logging.getLogger(name).setLevel(level)
        if not logging.root.handlers:  # A module that is imported here too may have added them.
            _add_until_configured([_rebuild(output) for output in self._outputs])


def _add_until_configured(handlers: list[logging.Handler]) -> None:
    """`basicConfig` does nothing if the root has handlers, and these are only the defaults."""
    configure = logging.basicConfig

    @wraps(configure)
    def configure_anew(**options: Any) -> None:
        for handler in handlers:
            logging.root.removeHandler(handler)
            handler.close()
        configure(**options)

    for handler in handlers:
        logging.root.addHandler(handler)
        logging.basicConfig = configure_anew


def _describe(handler: logging.Handler) -> bytes | None:
    """Pickles how to make the handler, if two processes can write to its destination at once."""
    make: Callable[[], logging.Handler]
    if type(handler) is logging.FileHandler and handler.mode == "a":
        make = partial(logging.FileHandler, handler.baseFilename, "a", handler.encoding, True)
    elif type(handler) is logging.StreamHandler and handler.stream in (sys.stdout, sys.stderr):
        make = partial(_stream_handler, handler.stream is sys.stdout)
    else:
        return None
    with suppress(Exception):  # A filter may hold a lock. It may also keep secrets out of the log.
        return dumps("a log's handler", (make, handler.level, handler.formatter, handler.filters))
    return None


def _stream_handler(to_stdout: bool) -> logging.Handler:
    return logging.StreamHandler(sys.stdout if to_stdout else sys.stderr)


def _rebuild(output: bytes) -> logging.Handler:
    make, *parts = pickle.loads(output)
    handler: logging.Handler = make()
    handler.level, handler.formatter, handler.filters = parts
    return handler
