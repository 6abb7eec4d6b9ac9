"""moolib's all-reduce: the native one, tied to the epoch that its program has seen."""

import asyncio
import math
import time
from collections.abc import Callable, Generator, Hashable
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeAlias

import oxcart
from oxcart.moolib._endpoint import Endpoint
from oxcart.moolib._futures import Operation
from oxcart.moolib._packing import Packed, pack, unpack
from oxcart.moolib._trees import map_tensors

Op: TypeAlias = Callable[[Any, Any], Any]

_LONGEST_HOLD = 1.0  # Seconds, for a thread that waits. It may be the one that would update.


@dataclass(eq=False)
class Epoch:
    """An epoch of a native group. With the defaults, it stands for being in none."""

    endpoint: Endpoint
    group: oxcart.Group | None = None
    number: int = 0  # The native group's.
    members: tuple[str, ...] = ()
    id: int = 0  # Random, since a group that has been empty numbers its epochs afresh.
    needs_replacing: bool = False  # Members may disagree on what is in flight.
    is_over: bool = False  # The program has been told so by `Group.update`.


class AllReduce(Operation):
    """An all-reduce in flight. Without `op`, `data` is a tree of numbers and tensors to sum.

    If the native group moves on, it is held until the program learns of that, and then fails.
    """

    def __init__(self, epoch: Epoch, name: Hashable, data: object, op: Op | None) -> None:
        super().__init__(epoch.endpoint)
        self._epoch, self._name, self._is_sum = epoch, name, op is None
        self._held_since, self._longest_hold = self._started, math.inf
        if len(epoch.members) == 1 and not epoch.is_over:
            self._end(data)
            return
        if epoch.group and epoch.group.epoch == epoch.number and not epoch.needs_replacing:
            share = pack(data) if op else map_tensors(lambda each: each.detach().cpu(), data)
            how: Any = partial(_fold, op) if op else "sum"
            try:
                # The native group may yet move it to its next epoch. The key keeps it from meeting
                # that epoch's all-reduces, and the count of members shows if one is missing.
                key = f"{epoch.number}/{name!r}"
                self._native = epoch.group.all_reduce((1, share), op=how, key=key)
            except oxcart.Error as error:
                self._fail(f"failed: {error}")
                return
        self._endpoint.pending.add(self)

    def wait(self, seconds: float = math.inf, /) -> None:
        self._longest_hold = _LONGEST_HOLD
        super().wait(seconds)

    def __await__(self) -> Generator[Any, None, Any]:
        # A lone member's are done at once, and its loop must not starve the task that updates.
        yield from asyncio.sleep(0).__await__()
        return (yield from super().__await__())

    def _conclude(self, native: oxcart.Future) -> None:
        try:
            count, total = native.result()
            if count == len(self._epoch.members):
                self._end(total if self._is_sum else unpack(total))
        except oxcart.GroupChanged:
            pass  # As when the count is short, `_expire` ends it once the program has been told.
        except oxcart.BatchError as error:
            self._fail(f"failed: {error}. A sum needs like shapes, and one dtype that holds it")
        except Exception as error:  # Of the op, or of unpickling.
            self._fail(f"failed: {type(error).__name__}: {error}")
        self._native, self._held_since = None, time.monotonic()

    def _expire(self, is_late: bool) -> None:
        held_for = 0.0 if self._native else time.monotonic() - self._held_since
        if self._epoch.is_over or held_for >= self._longest_hold:
            self._fail("was cancelled, since the group has changed")
        elif is_late:
            self._epoch.needs_replacing |= not self._settled.done()
            self._fail("timed out")

    def _fail(self, reason: str) -> None:
        self._end(error=f"AllReduce operation {self._name!r} {reason}")


def _fold(op: Op, ours: tuple[int, Packed], theirs: tuple[int, Packed]) -> tuple[int, Packed]:
    return ours[0] + theirs[0], pack(op(unpack(ours[1]), unpack(theirs[1])))
