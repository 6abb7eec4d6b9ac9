"""An epoch's gradient slots: collecting, counting samples across the group, and reducing."""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from oxcart.moolib._reductions import Op, Reduction


class ReductionFailed(Exception):
    pass


@dataclass
class Tally:
    """What a slot has collected, on one member or on all."""

    num_gradients: int = 0
    num_skipped: int = 0
    batch_size: int = 0
    # On the CPU, in float32 at least. Empty until a gradient comes.
    sums: list[Tensor] = field(default_factory=list)

    @torch.inference_mode(False)  # Another thread is to add to the sums.
    def add(self, parameters: list[Tensor], batch_size: int) -> None:
        if not batch_size:
            self.num_skipped += 1
            return
        self.sums = self.sums or [
            torch.zeros_like(each, dtype=torch.promote_types(each.dtype, torch.float), device="cpu")
            for each in parameters
        ]
        for total, parameter in zip(self.sums, parameters, strict=True):
            if parameter.grad is not None:
                total.add_(parameter.grad.detach().cpu())
        self.num_gradients += 1
        self.batch_size += batch_size


class Slots:
    """Contributions go to the slots in rotation.

    One count covers all slots, so that every member freezes, and so delivers, them in one order.
    """

    def __init__(self, count: int, all_reduce: Callable[[str, Any, Op], Reduction]) -> None:
        self._all_reduce = all_reduce
        self._tallies = [Tally() for _ in range(count)]
        self._current = self._next_to_freeze = 0
        self._counting: Reduction | None = None
        self._counts_again = False  # Whether a count that falls short is followed by another.
        self._reducing: deque[tuple[int, Reduction]] = deque()

    def has_room(self) -> bool:
        return all(slot != self._current for slot, _ in self._reducing)

    def contribute(self, parameters: list[Tensor], batch_size: int) -> None:
        self._tallies[self._current].add(parameters, batch_size)
        self._current = (self._current + 1) % len(self._tallies)
        if self._counting:
            self._counts_again = True
        else:
            self._count()

    def take_reduced(self) -> Tally | None:
        if not self._reducing or not self._reducing[0][1].done():
            return None
        return Tally(**_value_of(self._reducing.popleft()[1]))

    def follow_count(self, virtual_batch_size: int) -> None:
        if not self._counting or not self._counting.done():
            return
        totals, self._counting = _value_of(self._counting), None
        first = self._next_to_freeze
        for slot in (*range(first, len(totals)), *range(first)):
            if totals[slot] >= virtual_batch_size:
                self._freeze(slot)
        if self._counts_again:
            self._count()

    def _count(self) -> None:
        sizes = [tally.batch_size for tally in self._tallies]
        self._counting = self._all_reduce("count", sizes, _add_counts)

    def _freeze(self, slot: int) -> None:
        tally, self._tallies[slot] = self._tallies[slot], Tally()
        # As a dict, whose tensors travel outside the pickle.
        self._reducing.append((slot, self._all_reduce("gradients", vars(tally), _add_tallies)))
        self._next_to_freeze = (slot + 1) % len(self._tallies)
        self._counts_again = any(each.num_gradients or each.num_skipped for each in self._tallies)


def _value_of(reduction: Reduction) -> Any:
    if reduction.error is not None:
        raise ReductionFailed(reduction.error)
    return reduction.value


def _add_counts(ours: list[int], theirs: list[int]) -> list[int]:
    if len(ours) != len(theirs):
        raise ValueError(f"members have {len(ours)} and {len(theirs)} parallel gradients")
    return [a + b for a, b in zip(ours, theirs, strict=True)]


def _add_tallies(ours: dict[str, Any], theirs: dict[str, Any]) -> dict[str, Any]:
    if ours["sums"] and theirs["sums"]:
        for total, other in zip(ours["sums"], theirs["sums"], strict=True):
            total.add_(other)
    counts = {name: ours[name] + theirs[name] for name in ours if name != "sums"}
    return {**counts, "sums": ours["sums"] or theirs["sums"]}
