"""All-reduce over a binary tree of an epoch's members: parts go up, and the result comes down."""

import threading
import time
from collections import Counter
from collections.abc import Callable, Hashable
from functools import partial, reduce
from typing import Any, NamedTuple, TypeAlias

from oxcart.moolib import _threads
from oxcart.moolib._calls import Call
from oxcart.moolib._endpoint import Endpoint
from oxcart.moolib._futures import Operation

Op: TypeAlias = Callable[[Any, Any], Any]
Key: TypeAlias = tuple[int, Hashable, int]  # An epoch, a name, and which use of the name it is.
Part: TypeAlias = tuple[Any, str | None]  # A value, or why there is none.


class Epoch(NamedTuple):
    id: int
    members: tuple[str, ...]


INACTIVE = Epoch(0, ())


class Reduction(Operation):
    """One member's share in one all-reduce."""

    def __init__(
        self, endpoint: Endpoint, epoch: Epoch, key: Key, data: object, op: Op, on_pool: bool
    ) -> None:
        super().__init__()
        self.key, self.op, self.on_pool = key, op, on_pool
        self.rank = rank = epoch.members.index(endpoint.name)
        self.parent = epoch.members[(rank - 1) // 2] if rank else None
        self.children = epoch.members[2 * rank + 1 : 2 * rank + 3]
        self.unmerged = [data]  # Emptied when merging starts.
        self.has_timed_out = False
        self._caller, self._started = endpoint.caller, time.monotonic()
        self._finished = threading.Event()
        self.when_done(self._finished.set)

    def block(self, seconds: float) -> None:
        if not self._finished.wait(seconds):
            self.check_timeout()  # The thread that waits may be the one that would update.

    def check_timeout(self) -> None:
        if not self.done() and time.monotonic() - self._started >= self._caller.timeout:
            self.has_timed_out = True
            self.fail("timed out")

    def fail(self, reason: str) -> None:
        if not self.is_cancelled:
            self.end(error=f"AllReduce operation {self.key[1]!r} {reason}")


class Reductions:
    """Those of one member of one group. Other members call `take_part` and `take_result`."""

    def __init__(self, endpoint: Endpoint, group: str) -> None:
        self._endpoint, self._service = endpoint, ("Reductions", group)
        self._lock = threading.RLock()
        self._epoch = INACTIVE
        self._expected = 0  # The epoch that was last announced.
        self._uses = Counter[Hashable]()
        self._open: dict[Key, Reduction] = {}
        self._parts: dict[Key, dict[int, Part]] = {}  # By rank. They may come early.
        self._sent: list[Call] = []

    def expect(self, epoch_id: int) -> None:
        """Until it has entered that epoch, new all-reduces are held."""
        self._expected = epoch_id
        self._endpoint.services[self._service] = self

    def enter(self, epoch: Epoch) -> None:
        with self._lock:
            self._fail_all("was cancelled, since the group has changed")
            self._epoch, self._sent = epoch, []
            self._uses.clear()
            kept = epoch.id, self._expected
            self._parts = {key: parts for key, parts in self._parts.items() if key[0] in kept}

    def is_in_flight(self, name: Hashable) -> bool:
        with self._lock:
            last = self._open.get((self._epoch.id, name, self._uses[name]))
            return last is not None and not last.done()

    def start(
        self, epoch: Epoch, name: Hashable, data: object, op: Op, on_pool: bool = False
    ) -> Reduction:
        """Each member's nth use of a name meets the others' nth. `op(a, b)` may change `a`."""
        with self._lock:
            key = epoch.id, name, self._uses[name] + 1
            reduction = Reduction(self._endpoint, epoch, key, data, op, on_pool)
            if epoch != self._epoch:
                reduction.fail("was cancelled, since the group has changed")
                return reduction
            self._uses[name] += 1
            self._open[key] = reduction
            if self._expected != epoch.id:
                reduction.unmerged.clear()
        self._merge_if_complete(key)
        return reduction

    def fail_stalled(self) -> bool:
        """True if the epoch needs replacing, since members may disagree on what is in flight."""
        with self._lock:
            self._forget_delivered()
            if errors := [call.error for call in self._sent if call.error]:
                self._fail_all(f"failed: {errors[0]}")
                self._sent = []
            for reduction in self._open.values():
                reduction.check_timeout()
            timed_out = [key for key, reduction in self._open.items() if reduction.has_timed_out]
            for key in timed_out:
                del self._open[key]
            return bool(errors or timed_out)

    def take_part(self, key: Key, rank: int, part: Part) -> None:
        with self._lock:
            if key[0] in (self._epoch.id, self._expected):
                self._parts.setdefault(key, {})[rank] = part
        self._merge_if_complete(key)

    def take_result(self, key: Key, result: Part) -> None:
        with self._lock:
            reduction = self._open.get(key)
            if reduction is None or reduction.done():
                return
            for child in reduction.children:
                self._send(child, "take_result", key, result)
            del self._open[key]
        value, failure = result
        if failure is None:
            reduction.end(value)
        else:
            reduction.fail(failure)

    def _merge_if_complete(self, key: Key) -> None:
        with self._lock:
            reduction = self._open.get(key)
            if reduction is None or reduction.done() or not reduction.unmerged:
                return
            if len(self._parts.get(key, ())) < len(reduction.children):
                return
            theirs = self._parts.pop(key, {})
            parts = [(reduction.unmerged.pop(), None), *(theirs[rank] for rank in sorted(theirs))]
        if reduction.on_pool and theirs:
            _threads.submit(partial(self._merge, reduction, parts))
        else:
            self._merge(reduction, parts)

    def _merge(self, reduction: Reduction, parts: list[Part]) -> None:
        failure = next((failure for _, failure in parts if failure), None)
        if failure is None:
            try:
                self._pass_on(reduction, (reduce(reduction.op, [part[0] for part in parts]), None))
                return
            except Exception as error:  # Of the op, or of pickling.
                failure = f"failed on {self._endpoint.name!r}: {type(error).__name__}: {error}"
        self._pass_on(reduction, (None, failure))

    def _pass_on(self, reduction: Reduction, part: Part) -> None:
        if reduction.parent is None:
            self.take_result(reduction.key, part)
        else:
            self._send(reduction.parent, "take_part", reduction.key, reduction.rank, part)

    def _send(self, member: str, method: str, key: Key, *args: object) -> None:
        call = self._endpoint.ask(member, self._service, method, key, *args)
        with self._lock:
            self._forget_delivered()
            if key[0] == self._epoch.id:
                self._sent.append(call)

    def _forget_delivered(self) -> None:
        self._sent = [call for call in self._sent if not call.done() or call.error]

    def _fail_all(self, reason: str) -> None:
        while self._open:
            self._open.popitem()[1].fail(reason)
