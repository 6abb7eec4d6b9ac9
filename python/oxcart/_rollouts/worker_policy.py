"""The copy of the policy that a worker runs."""

import math
import mmap
import os
import pickle
from typing import Any, NamedTuple

import torch

from oxcart import _core
from oxcart._envs.batch import Batch
from oxcart._envs.closing import describe_failure
from oxcart._envs.plan import Setup
from oxcart._errors import BatchError, Error
from oxcart._rollouts.runner import Runner
from oxcart._rollouts.stray_weights import CheckedPolicy
from oxcart._rollouts.terms import Terms
from oxcart._rollouts.weights import Packed, Version


class PackedTree(NamedTuple):
    outline: Any  # The tree, with a number for each leaf.
    leaves: list[Packed]

    def unpack(self) -> Any:
        structure, _ = _core.take_apart(self.outline, False)
        return structure.build([leaf.unpack() for leaf in self.leaves])


class WorkerPolicy:
    def __init__(self, terms: Terms, setup: Setup) -> None:
        assert terms.policy is not None
        policy, self._weights, recurrence = pickle.loads(terms.policy)
        policy = CheckedPolicy(policy, self._weights)
        setup.settings.restore()
        scratch = [_Scratch(terms.scratch[setup.worker])] if terms.scratch else []
        self._runner = Runner(policy, recurrence, terms.length, torch.device("cpu"), *scratch)

    def act(self, batch: Batch, start: int, t: int, rows: slice, weights: Any) -> Error | None:
        """Returns what went wrong. It is not the envs' fault, so no restart would mend it."""
        try:
            if weights is not None:
                tensors = [packed.unpack() for packed in weights.tensors]
                self._weights.load(Version(tensors, weights.settings))
            with torch.no_grad():
                self._runner.act(batch, start, t, rows)
        except BatchError as error:
            return error
        except Exception as error:
            return Error(f"the policy {describe_failure(error)}", may_have_run=True)
        return None

    def outputs(self) -> PackedTree:
        structure, leaves = _core.take_apart(self._runner.outputs(), False)
        return PackedTree(structure.build(list(range(len(leaves)))), list(map(Packed.of, leaves)))


class _Scratch:
    """Makes tensors in a file, where a worker that replaces this one finds them again."""

    def __init__(self, path: str) -> None:
        self._fd, self._end = os.open(path, os.O_RDWR), 0

    def __call__(self, shape: tuple[int, ...], like: torch.Tensor) -> torch.Tensor:
        count = math.prod(shape)
        size = (count * like.itemsize // mmap.PAGESIZE + 1) * mmap.PAGESIZE
        os.posix_fallocate(self._fd, self._end, size)
        memory = mmap.mmap(self._fd, size, offset=self._end)
        self._end += size
        return torch.frombuffer(memory, dtype=like.dtype)[:count].view(shape)
