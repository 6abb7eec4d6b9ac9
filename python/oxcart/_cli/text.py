"""Names and figures, as people read them."""

from collections.abc import Sequence


def printable(text: str) -> str:
    """Escapes whatever a terminal would act on or hide. Different texts stay different."""
    return "".join(c if c.isprintable() and c != "\\" else ascii(c)[1:-1] for c in text)


def printable_lines(text: str) -> str:
    """Likewise for a message, which keeps its line breaks and backslashes."""
    return "".join(c if c.isprintable() or c == "\n" else ascii(c)[1:-1] for c in text)


def count(number: float) -> str:
    return _scaled(number, ("", "k", "M", "G", "T"))


def size(number: float) -> str:
    return _scaled(number, ("B", "kB", "MB", "GB", "TB"))


def duration(seconds: float) -> str:
    if seconds >= 3600:
        return _scaled(seconds / 3600, ("h",))
    if seconds >= 100:
        return _scaled(seconds / 60, ("min",))
    return _scaled(seconds * 1e6, ("us", "ms", "s"))


def _scaled(number: float, units: Sequence[str]) -> str:
    """Two or three digits, and the unit that suits them. Each unit is a thousand of the last."""
    index = 0
    while number >= 999.5 and index + 1 < len(units):
        number, index = number / 1000, index + 1
    digits = f"{number:.1f}".removesuffix(".0") if number < 10 else f"{number:.0f}"
    return digits + units[index]
