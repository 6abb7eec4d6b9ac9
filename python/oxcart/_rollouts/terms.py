"""What a rollout and its workers agree on: their slots, and the steps of their shared memory."""

from typing import NamedTuple

from oxcart import _core
from oxcart._envs.batch import Batch
from oxcart._envs.plan import Layout, Setup

# In a slot's counter.
ENV = 0  # The env that it is stepping, for errors.
PROGRESS = 1  # How many steps of its unroll are complete.
CLOSING = 2

# The batch's step that holds the end of one unroll, for the next. Its user may write to an unroll.
CARRIED = 0


class Terms(NamedTuple):
    slots: list[range]  # The envs of each.
    length: int
    buffers: int  # So many unrolls fit in the shared memory.
    info_keys: tuple[str, ...]
    restart: bool
    is_timed: bool  # There is a `step_timeout`.
    policy: bytes | None  # It is pickled for workers that run it.
    scratch: list[str]  # By worker, the path of a file where the policy's outputs outlast it.

    def first_step(self, buffer: int) -> int:
        """A buffer has `length + 1` steps. All but the first hold an action, and its results."""
        return CARRIED + 1 + buffer * (self.length + 1)

    def batch(self, layout: Layout, end: _core.EnvChannel | _core.EnvWorkerChannel) -> Batch:
        steps = self.first_step(self.buffers)
        return Batch(layout.spaces, layout.starts[-1], end, steps, self.info_keys, len(self.slots))

    def rows(self, layout: Layout, slot: int) -> slice:
        return layout.rows_of(self.slots[slot].start, len(self.slots[slot]))


class WorkerSetup(NamedTuple):
    envs: Setup
    terms: Terms
