"""Rollout: checks its arguments, and puts together what collects its unrolls."""

import os
import threading
import weakref
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from typing import Any, Literal, Self

import numpy as np
import torch

from oxcart import _checks, _core
from oxcart._calls.state import State
from oxcart._envs.plan import Maker, Plan, checked_seed, split
from oxcart._errors import Error
from oxcart._processes.interpreter import memfd_create
from oxcart._processes.pickling import dumps
from oxcart._rollouts.central import Central, CentralAhead, Part
from oxcart._rollouts.in_workers import InWorkers
from oxcart._rollouts.runner import Recurrence, RemoteRunner, Runner, as_tensor, leaf_name
from oxcart._rollouts.stray_weights import CheckedPolicy
from oxcart._rollouts.terms import Terms
from oxcart._rollouts.unrolls import Unrolls
from oxcart._rollouts.weights import copy_policy, device_of
from oxcart._rollouts.workers import Workers

_MOST_AHEAD = 64
_LENT_BUFFERS = 2  # A loop holds one unroll while it asks for the next.


class Rollout:
    """An endless iterator of unrolls: dicts of tensors, with time on dim 0 and rows on dim 1.

    make_env, num_workers, vectorized, step_timeout, restart: as for EnvPool.
    policy: `policy(obs)` gives a dict with "action", or the action alone. It may be a remote
        function with mode="cat".
    length: the steps of each unroll.
    state: a State, or one row's initial tree. The policy is then `policy(state, obs)`, and gives
        `(state, that)`.
    inference: "central" runs the policy in this process, and "workers" a CPU copy in each worker.
    ahead: each `next()` captures the weights as a version. Unroll k is made with version
        `max(0, k - ahead)`, while you train.
    seed: env i starts from `seed + i`.
    device: where the unrolls are.
    info: the numeric keys of the envs' infos to record.
    """

    def __init__(
        self,
        make_env: Maker | Sequence[Maker],
        num_envs: int | None,
        policy: Callable[..., Any],
        *,
        length: int,
        state: Any = None,
        inference: Literal["central", "workers"] = "central",
        ahead: int = 0,
        vectorized: bool = False,
        num_workers: int | None = None,
        seed: int | None = None,
        device: _checks.Device = "cpu",
        info: str | Iterable[str] = (),
        step_timeout: float | None = None,
        restart: bool = False,
    ) -> None:
        plan = Plan(make_env, num_envs, num_workers, vectorized, step_timeout)
        is_remote = isinstance(_checks.function("policy", policy), _core.RemoteFunction)
        in_workers = _checks.choice("inference", inference, "central", "workers") == "workers"
        if is_remote and in_workers:
            raise ValueError('a remote policy needs inference="central"')
        self._ahead = _checks.integer("ahead", ahead, 0, _MOST_AHEAD)
        seed = None if seed is None else checked_seed(seed)
        device = _checks.device(device)
        recurrence = None if state is None else _recurrence(state)
        keys = (_checks.instance("a key of info", key, str) for key in _checks.several(info))
        terms = Terms(
            _slots_in_workers(plan, self._ahead + 1) if in_workers else _central_slots(plan),
            _checks.integer("length", length, 1),
            self._ahead + 1 + _LENT_BUFFERS,
            tuple(dict.fromkeys(keys)),
            _checks.flag("restart", restart),
            step_timeout is not None,
            None,
            [],
        )

        self._version = 0
        self._failure: BaseException | None = None
        self._lock = threading.Lock()
        self._cleanup = cleanup = ExitStack()
        self._collector: Central | InWorkers
        weakref.finalize(self, cleanup.close)
        try:
            if in_workers:
                copy = copy_policy(policy, "cpu")
                pickled = dumps("the policy", (copy.policy, copy.weights, recurrence))
                scratch = [self._scratch_file() for _ in range(plan.workers if restart else 0)]
                unrolls = self._start(
                    plan, terms._replace(policy=pickled, scratch=scratch), seed, device
                )
                self._collector = InWorkers(self._workers, unrolls, copy.source, self._ahead + 1)
            else:
                unrolls = self._start(plan, terms, seed, device)
                self._collector = self._central(unrolls, policy, recurrence, seed)
            cleanup.callback(self._collector.close)
        except BaseException:
            self.close()
            raise
        self.single_observation_space, self.single_action_space = self._workers.layout.spaces
        self.num_rows = self._workers.layout.starts[-1]

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> dict[str, Any]:
        self._workers.check_open()
        with self._lock:
            if self._failure:
                why = f"{type(self._failure).__name__}: {self._failure}"
                raise Error(f"the Rollout cannot go on after {why}") from self._failure
            try:
                self._collector.order(self._version, 1 if self._version else self._ahead + 1)
                self._version += 1
                return self._collector.take()
            except StopIteration as error:  # A loop would take it for the end.
                self._failure = error
                raise RuntimeError("the policy raised StopIteration") from error
            except BaseException as error:
                self._failure = error
                raise

    def close(self) -> None:
        """Closes the envs and ends the workers. The unrolls that it gave stay valid."""
        with self._cleanup:
            if workers := vars(self).get("_workers"):
                workers.close(is_finalizer=False)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _scratch_file(self) -> str:
        fd = memfd_create("oxcart-outputs")
        self._cleanup.callback(os.close, fd)
        return f"/proc/{os.getpid()}/fd/{fd}"

    def _start(self, plan: Plan, terms: Terms, seed: int | None, device: str) -> Unrolls:
        self._workers = Workers(plan, terms)
        self._cleanup.callback(self._workers.close, is_finalizer=True)
        with self._workers.lock:
            self._workers.start(seed)
        return Unrolls(self._workers, device)

    def _central(
        self, unrolls: Unrolls, policy: Any, recurrence: Recurrence | None, seed: int | None
    ) -> Central:
        workers, is_remote = self._workers, isinstance(policy, _core.RemoteFunction)
        device = torch.device("cpu") if is_remote else device_of(policy)
        copy = copy_policy(policy, None) if self._ahead and not is_remote else None
        if copy:
            is_empty = copy.source.is_empty()  # Then it has nothing to keep apart.
            policy = CheckedPolicy(policy if is_empty else copy.policy, copy.weights)
            copy = None if is_empty else copy
        parts = []
        for slots, rows in _parts(workers):
            runner = (
                RemoteRunner(policy, recurrence, rows.stop - rows.start, workers.terms.length)
                if is_remote
                else Runner(policy, recurrence, workers.terms.length, device)
            )
            parts.append(Part(slots, rows, runner))
        seeds = None
        if seed is not None and not is_remote:
            seeds = np.random.default_rng(np.random.SeedSequence(seed).spawn(2)[1])
        if not self._ahead:
            return Central(workers, unrolls, parts, seeds, device)
        return CentralAhead(workers, unrolls, parts, seeds, device, copy=copy)


def _recurrence(state: Any) -> Recurrence:
    initial, dim = (state.initial, state.dim) if isinstance(state, State) else (state, 0)
    if callable(initial):
        raise TypeError("a Rollout's state must be a tree of arrays, not a function")
    structure, leaves = _core.take_apart(initial, True)
    names = [leaf_name("the state", path) for path in structure.paths()]
    tensors = [as_tensor(*each).detach().cpu().clone() for each in zip(names, leaves, strict=True)]
    for name, tensor in zip(names, tensors, strict=True):
        if not -tensor.dim() - 1 <= dim <= tensor.dim():
            raise ValueError(
                f"{name} has shape {tuple(tensor.shape)}, so rows cannot go on dim {dim}"
            )
    return Recurrence(structure.build(tensors), dim)


def _slots_in_workers(plan: Plan, depth: int) -> list[range]:
    return [share for share in split(range(len(plan.makers)), plan.workers) for _ in range(depth)]


def _central_slots(plan: Plan) -> list[range]:
    """Each worker has a share of both halves of the envs, or one env if there are too few."""
    envs = range(len(plan.makers))
    if len(envs) < 2 * plan.workers:
        return split(envs, plan.workers)
    halves = [split(half, plan.workers) for half in split(envs, 2)]
    return [slot for pair in zip(*halves, strict=True) for slot in pair]


def _parts(workers: Workers) -> list[tuple[list[int], slice]]:
    """The slots of the first half of the envs and those of the second, each with their rows."""
    slots = workers.terms.slots
    in_order = sorted(range(len(slots)), key=lambda slot: slots[slot].start)
    halves = [half for half in (in_order[: len(slots) // 2], in_order[len(slots) // 2 :]) if half]
    starts = workers.layout.starts
    return [
        (half, slice(starts[slots[half[0]].start], starts[slots[half[-1]].stop])) for half in halves
    ]
