"""The workers of a Rollout. Only those that run the policy import torch."""

import pickle
from functools import cached_property
from typing import TYPE_CHECKING, Any, NoReturn

import numpy as np

from oxcart import _core
from oxcart._envs.closing import describe_failure
from oxcart._envs.host import EnvHost
from oxcart._envs.infos import Info
from oxcart._envs.plan import Description, Layout
from oxcart._envs.steppers import Extras, make_stepper
from oxcart._envs.worker_loop import WorkerLoop
from oxcart._rollouts.terms import CARRIED, CLOSING, ENV, PROGRESS, Terms, WorkerSetup

if TYPE_CHECKING:
    from oxcart._rollouts.worker_policy import WorkerPolicy

# The envs that were made anew after they had raised, each with what it raised.
Restarts = list[tuple[int, str]]


class InfoError(TypeError):
    """The key does not suit the env, which no restart would mend."""


class _Worker(WorkerLoop):
    """A slot holds several envs. One that a new worker lacks is restarted in place of its step."""

    def __init__(self, host: EnvHost, terms: Terms) -> None:
        super().__init__(host.channel)
        self._host, self._terms = host, terms
        self._restarts: Restarts = []
        self._has_failed = False
        if host.setup.layout:
            self.use_layout(0, host.setup.layout)

    def describe(self, _: int, index: int) -> Description:
        return self._host.describe(index)

    def use_layout(self, _: int, layout: Layout) -> None:
        self._layout, self._batch = layout, self._terms.batch(layout, self._channel)
        self._stepper: Any = make_stepper(self._host, layout, self._batch)
        self._plain_steps: _core.PlainSteps | None = self._stepper.plain_steps(drops_infos=True)
        self._cursors = [counter[ENV:] for counter in self._batch.counters]
        self._counters = [memoryview(counter) for counter in self._batch.counters]

    def reset(self, slot: int, seed: int | None) -> None:
        layout, batch = self._layout, self._batch
        batch.seek(CARRIED)
        batch.first[self._terms.rows(layout, slot)] = True
        for index in self._terms.slots[slot]:
            self._counters[slot][ENV] = index
            self._channel.restart_clock()
            offset = layout.starts[index] if layout.kind == "vector" else index
            self._stepper.reset(index, None if seed is None else seed + offset, None)

    def step(self, slot: int, at: int) -> Restarts | None:
        """Takes the actions at the batch's step `at`, and puts the results beside them."""
        self._step(slot, at)
        return self._take_restarts() or None

    def unroll(self, slot: int, start: int, weights: object) -> tuple[Restarts, object]:
        """Also returns the policy's outputs, or what it raised, or None if it has given up."""
        if self._has_failed:  # Going on could only raise errors that hide the first.
            return [], None
        self._has_failed = True  # Until it gets to the end.
        batch, counter = self._batch, self._counters[slot]
        rows = self._terms.rows(self._layout, slot)
        if not counter[PROGRESS]:
            batch.copy_step(CARRIED, start, rows)
        self._channel.stop_clock()
        policy = self._policy
        for t in range(counter[PROGRESS], self._terms.length):
            if counter[CLOSING]:
                return [], None
            counter[PROGRESS] = t
            if failure := policy.act(batch, start, t, rows, weights):
                return [], failure
            weights = None
            self._step(slot, start + t + 1)
            self._channel.stop_clock()
        batch.copy_step(start + self._terms.length, CARRIED, rows)
        outputs, self._has_failed = policy.outputs(), False
        return self._take_restarts(), outputs

    @cached_property
    def _policy(self) -> "WorkerPolicy":
        from oxcart._rollouts.worker_policy import WorkerPolicy

        return WorkerPolicy(self._terms, self._host.setup)

    def _take_restarts(self) -> Restarts:
        restarts, self._restarts = self._restarts, []
        return restarts

    def _step(self, slot: int, at: int) -> None:
        envs, counter = self._terms.slots[slot], self._counters[slot]
        if envs.start not in self._host.envs:
            for index in envs:
                counter[ENV] = index
                self._restart(index, at)
            return
        if not self._plain_steps:
            self._begin_step(self._terms.rows(self._layout, slot), at)
        index = envs.start
        while index < envs.stop:
            counter[ENV], failure = index, None
            try:
                self._step_some(slot, at, envs.stop)
            except (Exception, SystemExit) as error:
                if not self._terms.restart or isinstance(error, InfoError):
                    raise
                failure = describe_failure(error)
            if failure:  # Out here, an error in restarting is not chained to this one.
                self._restarts.append((counter[ENV], failure))
                self._restart(counter[ENV], at)
            index = counter[ENV] + 1

    def _begin_step(self, rows: slice, at: int) -> None:
        batch, steps = self._batch, self._batch.steps
        batch.seek(at)
        was_over = steps.terminations[at - 1, rows] | steps.truncations[at - 1, rows]
        batch.first[rows], batch.valid[rows] = was_over, ~was_over
        for column in batch.infos.values():
            column[rows] = np.nan

    def _step_some(self, slot: int, at: int, stop: int) -> None:
        """Steps the counter's env, and maybe later ones. The counter is left at the last."""
        counter, plain = self._counters[slot], self._plain_steps
        if not plain:
            self._channel.restart_clock()
            self._record(counter[ENV], self._stepper.step(counter[ENV], {}))
        elif unrecorded := plain.run(at, self._cursors[slot], stop, self._terms.is_timed):
            self._batch.seek(at)
            self._record(counter[ENV], self._stepper.finish(counter[ENV], *unrecorded))

    def _restart(self, index: int, at: int) -> None:
        batch, rows = self._batch, self._layout.rows_of(index)
        batch.seek(at)
        actions = [column[rows].copy() for column in batch.actions.columns()]
        batch.copy_step(at - 1, at, rows)
        for column, action in zip(batch.actions.columns(), actions, strict=True):
            column[rows] = action
        for column in batch.infos.values():
            column[rows] = np.nan
        was_over = batch.terminations[rows] | batch.truncations[rows]
        if self._layout.kind != "agents":
            batch.first[rows], batch.valid[rows] = was_over, ~was_over
        self._record(index, self._stepper.restart(index, {}, bool(was_over[0])))

    def _record(self, index: int, extras: Extras) -> None:
        if extras:
            for key, column in self._batch.infos.items():
                if key in extras[1]:
                    _put_info(column[self._layout.rows_of(index)], key, extras[1], self._layout)

    def _close_env(self, index: int) -> bytes:
        left = (env for env in self._terms.slots[index] if env in self._host.envs)
        return self._host.close(next(left, -1))


def _put_info(target: Any, key: str, info: Info, layout: Layout) -> None:
    is_single = layout.kind == "single"
    has_key = True if is_single else info.get(f"_{key}", True)
    values = np.asarray(info[key])
    if values.dtype == object and not is_single:  # As Gymnasium joins NumPy's bools.
        values = np.array(np.where(has_key, values, 0).tolist())
    if values.dtype.kind not in "biuf" or values.shape != (() if is_single else target.shape):
        raise InfoError(f"info[{key!r}] must be one number for each env, not {info[key]!r}")
    np.copyto(target, values, where=has_key)


def run_worker(channel_fd: int, pickled_setup: bytes) -> NoReturn:
    setup: WorkerSetup = pickle.loads(pickled_setup)
    _Worker(EnvHost(channel_fd, setup.envs), setup.terms).serve()
