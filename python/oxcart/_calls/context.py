"""What a handler can learn about the call that it serves."""

from contextvars import ContextVar
from dataclasses import dataclass
from typing import TYPE_CHECKING

from oxcart import _core
from oxcart._errors import Error

if TYPE_CHECKING:
    from oxcart._calls.peer import Peer

# Set in the tasks of event loops. On a worker, the core knows the call.
task_context: ContextVar[tuple["Peer", list[str], list[int]]] = ContextVar("oxcart.context")


@dataclass(frozen=True)
class Context:
    """The calls that a handler is running for, in the order of their rows."""

    peer: "Peer"
    callers: list[str]
    rows_per_call: list[int]

    @property
    def rows(self) -> int:
        """The real rows of the batch, without fillers."""
        return sum(self.rows_per_call)


def context() -> Context:
    """Describes the call, or the batch of calls, that the running handler serves."""
    if fields := _core.current_context() or task_context.get(None):
        return Context(*fields)
    raise Error("oxcart.context() works only inside a handler")


def serving_peer() -> "Peer | None":
    fields = _core.current_context() or task_context.get(None)
    return fields[0] if fields else None
