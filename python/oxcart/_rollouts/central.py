"""Collects unrolls with the policy in this process, or behind a remote function."""

import queue
from collections import deque
from contextlib import nullcontext
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import torch

from oxcart import _exit
from oxcart._rollouts.randomness import OwnGenerators, global_states, reseeded
from oxcart._rollouts.runner import Runner
from oxcart._rollouts.terms import CARRIED
from oxcart._rollouts.unrolls import Unrolls
from oxcart._rollouts.weights import PolicyCopy, Version
from oxcart._rollouts.workers import Workers

_Order: TypeAlias = tuple[int, Version | None]  # A version, and its weights.


class Part(NamedTuple):
    """Envs that step together. The policy runs for one part while the other steps."""

    slots: list[int]
    rows: slice
    runner: Runner


class Central:
    """Makes each unroll when it is taken, on that thread, with the policy as it is then.

    With `seeds`, the policy's draws on `device` repeat.
    """

    def __init__(
        self,
        workers: Workers,
        unrolls: Unrolls,
        parts: list[Part],
        seeds: np.random.Generator | None,
        device: torch.device,
    ) -> None:
        self._workers, self._unrolls, self._parts = workers, unrolls, parts
        self._seeds, self._device = seeds, device
        self._version = 0

    def order(self, version: int, count: int) -> None:
        self._version = version

    def take(self) -> dict[str, Any]:
        with reseeded(self._seeds, self._device) if self._seeds else nullcontext():
            return self._collect(self._version)

    def close(self) -> None:
        for part in self._parts:
            part.runner.close()

    def _collect(self, version: int) -> dict[str, Any]:
        workers, buffer = self._workers, self._unrolls.take_buffer()
        batch, start, length = workers.batch, workers.terms.first_step(buffer), workers.terms.length
        # Runners keep tensors, which an inference mode of the caller's would leave read-only.
        with workers.lock, torch.inference_mode(False), torch.no_grad():
            workers.check_open()
            batch.copy_step(CARRIED, start, slice(None))
            for t in range(length):
                for part in self._parts:
                    if t:
                        self._wait(part)
                    part.runner.act(batch, start, t, part.rows)
                    workers.send(part.slots, ("step", start + t + 1))
            for part in self._parts:
                self._wait(part)
            batch.copy_step(start + length, CARRIED, slice(None))
        return self._unrolls.finish(
            buffer, [part.runner.outputs() for part in self._parts], version
        )

    def _wait(self, part: Part) -> None:
        for restarts in self._workers.wait(part.slots).values():
            self._workers.log(restarts)


class CentralAhead(Central):
    """Makes unrolls on a thread of its own. A local policy is a `copy`, which gets each version.

    A seeded policy that draws from a global generator, which the training may use too, could not
    repeat beside it. The first unroll shows whether it does, and if so, each is made while the
    user waits for it.
    """

    def __init__(self, *arguments: Any, copy: PolicyCopy | None) -> None:
        super().__init__(*arguments)
        self._copy = copy
        self._may_overlap, self._is_first = self._seeds is None, True
        self._held: deque[_Order] = deque()
        self._orders: queue.SimpleQueue[_Order | None] = queue.SimpleQueue()
        self._made: queue.SimpleQueue[dict[str, Any] | BaseException] = queue.SimpleQueue()
        self._own = OwnGenerators(self._seeds.spawn(1)[0]) if self._seeds else nullcontext()
        _exit.start_thread("oxcart-rollout", self._serve)

    def order(self, version: int, count: int) -> None:
        weights = self._copy.source.capture(torch.clone) if self._copy else None
        self._held.extend([(version, weights)] * count)
        self._start_held()

    def take(self) -> dict[str, Any]:
        if self._seeds is None or self._may_overlap:
            return self._await_unroll()
        with reseeded(self._seeds, self._device):
            before = global_states(self._device) if self._is_first else None
            self._orders.put(self._held.popleft())
            unroll = self._await_unroll()
            self._may_overlap = self._is_first and global_states(self._device) == before
        self._is_first = False
        self._start_held()
        return unroll

    def close(self) -> None:
        self._orders.put(None)
        super().close()

    def _start_held(self) -> None:
        while self._may_overlap and self._held:
            self._orders.put(self._held.popleft())

    def _await_unroll(self) -> dict[str, Any]:
        if isinstance(made := self._made.get(), BaseException):
            raise made
        return made

    def _serve(self) -> None:
        try:
            while order := self._orders.get():
                version, weights = order
                if self._copy and weights:
                    self._copy.weights.load(weights)
                with self._own:
                    self._made.put(self._collect(version))
            self._workers.check_open()  # It raises, for whoever is waiting.
        except BaseException as error:
            # After closing it may stay in the queue, where its frames would keep the memory.
            self._made.put(error.with_traceback(None) if self._workers.is_closed else error)
