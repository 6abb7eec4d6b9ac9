"""What a handler can learn about the call that it serves."""

from dataclasses import dataclass, field

from oxcart._calls.peer import Peer
from oxcart._calls.running import serving
from oxcart._errors import Error


@dataclass(frozen=True)
class Context:
    """The calls that a handler is running for, in the order of their rows."""

    peer: Peer
    callers: list[str]
    rows_per_call: list[int]
    slots: list[int] = field(default_factory=list)  # For each real row, if the function has state.

    @property
    def rows(self) -> int:
        """The real rows of the batch, without fillers."""
        return sum(self.rows_per_call)


def context() -> Context:
    """Describes the call, or the batch of calls, that the running handler serves."""
    if fields := serving():
        return Context(*fields)
    raise Error("oxcart.context() works only inside a handler")
