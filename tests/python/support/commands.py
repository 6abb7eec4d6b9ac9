"""The `oxcart` command, and names that are hard on what it prints."""

from dataclasses import dataclass

from oxcart._cli.main import main
from support.waiting import PATIENCE

# A peer's name cannot hold ESC, but it can hold CSI and OSC, which terminals obey as well.
ODD_NAME = '\x9b2J\x9d0;title\x9c\u202e"\\ 漢字'


@dataclass
class Outcome:
    status: int
    out: str
    err: str


def run(capsys, *arguments, timeout=PATIENCE):
    """Runs it in this process, since a new one would spend seconds on importing torch."""
    capsys.readouterr()
    status = main([*map(str, arguments), f"--timeout={timeout}"])
    return Outcome(status, *capsys.readouterr())


def is_plain_text(text):
    return text.replace("\n", "").isprintable()
