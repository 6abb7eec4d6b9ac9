"""Which call the running code serves, if any."""

from contextvars import ContextVar
from typing import Any, TypeAlias

from oxcart import _core

# The peer, the callers, the rows of each call, and the slot of each row.
Serving: TypeAlias = tuple[Any, list[str], list[int], list[int]]

# Set in the tasks of event loops. On a worker, the core knows the call.
task_context: ContextVar[Serving] = ContextVar("oxcart.context")


def serving() -> Serving | None:
    return _core.current_context() or task_context.get(None)


def serving_peer() -> _core.Peer | None:
    fields = serving()
    return fields[0] if fields else None
