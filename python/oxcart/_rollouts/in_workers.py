"""Collects unrolls with a copy of the policy in each worker."""

from collections import deque
from typing import Any

from oxcart._errors import Error
from oxcart._rollouts.unrolls import Unrolls
from oxcart._rollouts.weights import Packed, Weights
from oxcart._rollouts.workers import Workers


class InWorkers:
    """A worker has a slot for each unroll that may be under way, so it never waits for the user."""

    def __init__(self, workers: Workers, unrolls: Unrolls, source: Weights, depth: int) -> None:
        self._workers, self._unrolls, self._source, self._depth = workers, unrolls, source, depth
        self._ordered = 0
        self._pending: deque[tuple[list[int], int, int]] = deque()  # Slots, buffer and version.

    def order(self, version: int, count: int) -> None:
        """Has so many unrolls made with the policy's weights as they are now."""
        weights, terms = self._source.capture(Packed.of), self._workers.terms
        with self._workers.lock:
            for _ in range(count):
                slots = list(range(self._ordered % self._depth, len(terms.slots), self._depth))
                buffer = self._unrolls.take_buffer()
                self._workers.send(slots, ("unroll", terms.first_step(buffer), weights))
                self._pending.append((slots, buffer, version))
                self._ordered += 1

    def take(self) -> dict[str, Any]:
        slots, buffer, version = self._pending.popleft()
        with self._workers.lock:
            answers = self._workers.wait(slots)
            self._workers.check_open()
        outputs = []
        for restarts, output in map(answers.__getitem__, slots):
            self._workers.log(restarts)
            if isinstance(output, Error):
                raise output
            outputs.append(output.unpack())
        return self._unrolls.finish(buffer, outputs, version)

    def close(self) -> None:
        pass
