"""One line of what `oxcart doctor` says."""

from dataclasses import dataclass
from typing import Literal

from oxcart._cli.text import printable_lines


@dataclass(frozen=True)
class Finding:
    verdict: Literal["ok", "warn", "FAIL"]
    subject: str
    text: str
    advice: str = ""

    def __str__(self) -> str:
        line = f"{self.verdict:6}{self.subject:15}{printable_lines(self.text)}"
        return f"{line}\n{'':21}{self.advice}" if self.advice else line
