"""An epoch's gradient slots: collecting, counting samples across the group, and reducing."""

from collections import deque
from typing import Any

import torch
from torch import Tensor

from oxcart.moolib._all_reduce import AllReduce, Epoch
from oxcart.moolib._futures import Operation

STATISTICS = "num_gradients", "num_skipped", "batch_size"


class ReductionFailed(Exception):
    pass


def value_of(operation: Operation) -> Any:
    """Of one that is done."""
    if error := operation.exception():
        raise ReductionFailed(error)
    return operation.result()


class Slots:
    """Contributions go to the slots in rotation. A slot is a dict of `STATISTICS` and "sums".

    One count covers all slots, so that every member freezes, and so delivers, them in one order.
    """

    def __init__(self, epoch: Epoch, name: str, parameters: list[Tensor], count: int) -> None:
        self._epoch, self._name, self._parameters = epoch, name, parameters
        self._slots = [self._empty_slot() for _ in range(count)]
        self._current = self._next_to_freeze = 0
        self._counting: AllReduce | None = None
        self._counts_again = False  # Whether a count that falls short is followed by another.
        self._reducing: deque[tuple[int, AllReduce]] = deque()

    def has_room(self) -> bool:
        return all(index != self._current for index, _ in self._reducing)

    def contribute(self, batch_size: int) -> None:
        slot = self._slots[self._current]
        for total, parameter in zip(slot["sums"], self._parameters, strict=True):
            if batch_size and parameter.grad is not None:
                total.add_(parameter.grad.detach().cpu())
        slot["num_gradients" if batch_size else "num_skipped"] += 1
        slot["batch_size"] += batch_size
        self._current = (self._current + 1) % len(self._slots)
        if self._counting:
            self._counts_again = True
        else:
            self._count()

    def take_reduced(self) -> dict[str, Any] | None:
        """The group's total of the oldest frozen slot, if that has come."""
        if self._reducing and self._reducing[0][1].done():
            return dict(value_of(self._reducing.popleft()[1]))
        return None

    def follow_count(self, virtual_batch_size: int) -> None:
        if not self._counting or not self._counting.done():
            return
        totals, self._counting = value_of(self._counting), None
        first = self._next_to_freeze
        for index in (*range(first, len(totals)), *range(first)):
            if totals[index] >= virtual_batch_size:
                self._freeze(index)
        if self._counts_again:
            self._count()

    def _count(self) -> None:
        sizes = [slot["batch_size"] for slot in self._slots]
        self._counting = AllReduce(self._epoch, (self._name, "count"), sizes, _add_counts)

    def _freeze(self, index: int) -> None:
        frozen, self._slots[index] = self._slots[index], self._empty_slot()
        reduction = AllReduce(self._epoch, (self._name, "gradients"), frozen, None)
        self._reducing.append((index, reduction))
        self._next_to_freeze = (index + 1) % len(self._slots)
        self._counts_again = any(s["num_gradients"] or s["num_skipped"] for s in self._slots)

    @torch.inference_mode(False)  # Later contributions may come outside it.
    def _empty_slot(self) -> dict[str, Any]:
        """Its sums are on the CPU, and in float32 at least."""
        sums = []
        for parameter in self._parameters:
            dtype = torch.promote_types(parameter.dtype, torch.float)
            sums.append(torch.zeros(parameter.shape, dtype=dtype, device="cpu"))
        return {**dict.fromkeys(STATISTICS, 0), "sums": sums}


def _add_counts(ours: list[int], theirs: list[int]) -> list[int]:
    if len(ours) != len(theirs):
        raise ValueError(f"members have {len(ours)} and {len(theirs)} parallel gradients")
    return [a + b for a, b in zip(ours, theirs, strict=True)]
