"""Checks of arguments, with moolib's errors: TypeError for a type, and otherwise RuntimeError."""

from oxcart import _checks


class runtime_errors:
    """A context in which Oxcart's ValueError and OSError become moolib's RuntimeError."""

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if isinstance(error, (ValueError, OSError)):
            raise RuntimeError(str(error)) from None


def text(name: str, value: str) -> str:
    return _checks.instance(name, value, str)


def integer(name: str, value: int, lowest: int = -(2**63), highest: int = 2**63 - 1) -> int:
    with runtime_errors():
        return _checks.integer(name, value, lowest, highest)


def seconds(name: str, value: float) -> float:
    with runtime_errors():
        return _checks.seconds(name, value)
