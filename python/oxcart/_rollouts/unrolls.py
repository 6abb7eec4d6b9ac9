"""Turns the steps in a rollout's shared memory into the unrolls that its user keeps."""

import weakref
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from oxcart import _core
from oxcart._errors import BatchError
from oxcart._rollouts.workers import Workers


class Unrolls:
    """An unroll's observations stay in their buffer, which is free again once they are dropped.

    If the user keeps so many that no buffer would be left, they are copied instead.
    """

    def __init__(self, workers: Workers, device: str) -> None:
        self._batch, self._terms, self._device = workers.batch, workers.terms, device
        self._free: dict[int, object] = dict.fromkeys(range(self._terms.buffers))  # An ordered set.
        self._leases: dict[int, weakref.ref[NDArray[np.uint8]]] = {}
        self._returns = np.zeros(workers.layout.starts[-1])
        self._lengths = np.zeros(workers.layout.starts[-1], np.int64)

    def take_buffer(self) -> int:
        return self._free.popitem()[0]  # The last to be freed is the likeliest to be in the cache.

    def finish(self, buffer: int, outputs: list[Any], version: int) -> dict[str, Any]:
        """Takes the policy's outputs for each run of rows. Unrolls must come in order."""
        may_lend = self._device == "cpu" and len(self._free) > 0
        lease = np.frombuffer(self._batch.memory, np.uint8)
        # The callback runs no Python code, in which a Ctrl-C would be lost.
        self._leases[buffer] = weakref.ref(lease, partial(self._free.__setitem__, buffer))
        start = self._terms.first_step(buffer)
        steps = self._batch.over(lease, slice(start, start + self._terms.length + 1))

        def copied(array: NDArray[Any]) -> torch.Tensor:
            return torch.from_numpy(array).to(self._device, copy=True)

        def moved(array: NDArray[Any]) -> torch.Tensor:
            return torch.from_numpy(array).to(self._device)

        observations = map(torch.from_numpy if may_lend else copied, steps.observations.columns())
        has_ended = steps.terminations[1:] | steps.truncations[1:]
        returns, lengths = _core.count_episodes(
            steps.rewards[1:], steps.valid[1:], has_ended, self._returns, self._lengths
        )
        unroll = {
            "obs": steps.observations.build(list(observations)),
            "first": copied(steps.first),
            "action": steps.actions.build([copied(each[1:]) for each in steps.actions.columns()]),
            "reward": moved(steps.rewards[1:].astype(np.float32)),
            "terminated": copied(steps.terminations[1:]),
            # A restart also truncates those rows of a vector env that were only to reset.
            "truncated": moved(steps.truncations[1:] & steps.valid[1:]),
            "valid": copied(steps.valid[1:]),
            "episode_return": moved(returns),
            "episode_length": moved(lengths),
            "version": torch.full((1, len(self._returns)), version, device=self._device),
        }
        if steps.infos:
            unroll["info"] = {key: copied(column[1:]) for key, column in steps.infos.items()}
        return unroll | self._join(outputs)

    def _join(self, outputs: list[Any]) -> dict[str, Any]:
        parts = [_core.take_apart(output, False) for output in outputs]
        structure = parts[0][0]
        by_leaf = zip(*(structure.align(*part) for part in parts), strict=True)
        joined = []
        for path, leaves in zip(structure.paths(), by_leaf, strict=True):
            if len({(leaf.dtype, leaf.shape[2:]) for leaf in leaves}) > 1:
                raise BatchError(
                    f"the policy's output at {path!r} differs in shape or dtype between rows"
                )
            joined.append(torch.cat(leaves, 1).to(self._device))
        built: dict[str, Any] = structure.build(joined)
        return built
