"""The layer's own log lines."""

from typing import Protocol

from oxcart.moolib import _arguments

_LEVELS = "none", "error", "info", "verbose", "debug"


class Logger(Protocol):
    def error(self, line: str, /) -> object: ...
    def info(self, line: str, /) -> object: ...


_level = _LEVELS.index("error")
_logger: Logger | None = None


def set_log_level(level: str | int, /) -> None:
    """Takes "none", "error", "info", "verbose" or "debug", or their numbers from 0 to 4."""
    global _level
    if not isinstance(level, str):
        level = _arguments.integer("level", level)
    if level not in (*_LEVELS, *range(len(_LEVELS))):
        raise RuntimeError(f"the log level must be one of {_LEVELS} or 0 to 4, not {level!r}")
    _level = _LEVELS.index(level) if isinstance(level, str) else level


def set_logging(logger: Logger | None, /) -> None:
    """Sends lines to `logger.error` and `logger.info`, or for None to standard output."""
    global _logger
    if logger is not None and not (hasattr(logger, "error") and hasattr(logger, "info")):
        raise TypeError(f"a {type(logger).__name__} lacks the methods error and info")
    _logger = logger


def error(line: str) -> None:
    if _level >= _LEVELS.index("error"):
        (_print if _logger is None else _logger.error)(line)


def info(line: str) -> None:
    if _level >= _LEVELS.index("info"):
        (_print if _logger is None else _logger.info)(line)


def _print(line: str) -> None:
    print(f"moolib: {line}", flush=True)
