"""moolib's EnvPool, on the shared board of the native one."""

import os
import pickle
import threading
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from oxcart import _checks, _core
from oxcart._envs.closing import GRACE, close_envs, raise_closed
from oxcart._envs.threads import limit_loaded_libraries, may_spin
from oxcart.moolib import _arguments
from oxcart.moolib._env_rows import Layout, Row, Widener, write_row
from oxcart.moolib._env_runner import EnvRunner

_INSPECT_EVERY = 0.05  # Seconds between looks for dead workers.


class EnvStepper:
    """A pool's end of its workers, which end with it. Each batch may have a thread of its own."""

    def __init__(
        self, create_env: Callable[[], Any], workers: int, batch_size: int, num_batches: int
    ) -> None:
        self._batch_size, self._num_batches = batch_size, num_batches
        self._board = _core.EnvChannel(workers * num_batches, workers, may_spin(workers))
        self._shares = [
            range(index * batch_size // workers, (index + 1) * batch_size // workers)
            for index in range(workers)
        ]
        self._runners = [
            EnvRunner(self._board, index, share, create_env)
            for index, share in enumerate(self._shares)
        ]
        self._lock = threading.Lock()  # The board is for one thread at a time.
        self._begun: set[int] = set()
        self._uncollected: set[int] = set()
        self._failures: dict[int, str] = {}  # By batch.
        self._arrays: Row = {}
        self._untold: Layout | None = None
        self._widener = Widener()
        self._closed = threading.Event()
        parts = self._board, self._runners, self._shares, self._lock, self._closed
        weakref.finalize(self, _close, os.getpid(), *parts)
        with limit_loaded_libraries():
            for runner in self._runners:
                runner.start()

    def step(self, batch_index: int, action: Tensor) -> "EnvStepperFuture":
        batch = _arguments.integer("batch_index", batch_index)
        if not 0 <= batch < self._num_batches:
            raise RuntimeError(f"batch_index must be 0 to {self._num_batches - 1}, not {batch}")
        actions = self._listed(action)
        with self._lock:
            self._check_open()
            if batch in self._failures:
                raise RuntimeError(f"batch {batch} cannot go on, since {self._failures[batch]}")
            if batch in self._uncollected:
                raise RuntimeError(f"batch {batch} was stepped again before its result was taken")
            if batch in self._begun and min(actions) < 0:
                raise RuntimeError(f"actions cannot be negative, and one is {min(actions)}")
            orders = [
                pickle.dumps((actions[share.start : share.stop], self._untold))
                for share in self._shares
            ]
            self._board.order(self._slots(batch), orders)
            self._untold = None
            self._begun.add(batch)
            self._uncollected.add(batch)
        return EnvStepperFuture(self, batch)

    def _listed(self, action: object) -> list[int]:
        if not isinstance(action, Tensor):
            raise RuntimeError(f"action must be a tensor, not a {type(action).__name__}")
        if action.dtype != torch.int64 or action.shape != (self._batch_size,):
            raise RuntimeError(
                f"action must be int64 of shape [{self._batch_size}], "
                f"not {action.dtype} of shape {list(action.shape)}"
            )
        return action.tolist()

    def _slots(self, batch: int) -> list[int]:
        return list(range(batch, len(self._runners) * self._num_batches, self._num_batches))

    def _collect(self, batch: int) -> dict[str, Tensor]:
        while batch not in self._failures:
            with self._lock:
                self._check_open()
                try:
                    if columns := self._try_to_collect(batch):
                        return {key: torch.from_numpy(array) for key, array in columns.items()}
                except (RuntimeError, ValueError, OSError) as error:
                    self._failures[batch] = str(error)
        raise RuntimeError(self._failures[batch])

    def _try_to_collect(self, batch: int) -> Row | None:
        slots, answered = self._slots(batch), set(self._board.answered())
        if missing := [index for index, slot in enumerate(slots) if slot not in answered]:
            if not self._board.wait(len(answered) + len(missing), _INSPECT_EVERY):
                for index in missing:
                    if end := self._runners[index].poll():
                        raise RuntimeError(f"the worker {index} of an EnvPool {end}")
            return None
        wider: dict[int, Row] = {}
        for answer in map(pickle.loads, self._board.take(slots).values()):
            if isinstance(answer, str):
                raise RuntimeError(answer)
            unplaced, fields = answer
            wider |= fields | {env: self._place(batch, env, row) for env, row in unplaced.items()}
        columns = {key: array[batch] for key, array in self._arrays.items()}
        self._widener.widen(columns, wider)
        self._uncollected.remove(batch)
        return columns

    def _place(self, batch: int, env: int, row: Row) -> Row:
        if not self._arrays:
            layout = Layout(row, self._batch_size, self._num_batches)
            self._board.make_batch(layout.size)
            self._arrays, self._untold = layout.arrays_in(self._board), layout
        return write_row(self._arrays, batch, env, row)

    def _check_open(self) -> None:
        if self._closed.is_set():
            raise_closed(by_finalizer=True)


def _close(
    parent: int,
    board: _core.EnvChannel,
    runners: list[EnvRunner],
    shares: list[range],
    lock: threading.Lock,
    closed: threading.Event,
) -> None:
    if os.getpid() == parent:
        closed.set()
        with lock:
            close_envs(board, dict(enumerate(runners)), list(map(len, shares)), GRACE)


class EnvStepperFuture:
    def __init__(self, stepper: EnvStepper, batch: int) -> None:
        self._stepper, self._batch = stepper, batch
        self._result: dict[str, Tensor] | None = None

    def result(self) -> dict[str, Tensor]:
        """The observations, "reward" and "done". The batch's next step overwrites them."""
        if self._result is None:
            self._result = self._stepper._collect(self._batch)
        return dict(self._result)


class EnvPool:
    """Steps `num_batches` batches of `batch_size` envs, in processes that it forks.

    A batch's first step only resets. An env that is done is reset within the same step.
    """

    def __init__(
        self, create_env: Callable[[], Any], num_processes: int, batch_size: int, num_batches: int
    ) -> None:
        _checks.function("create_env", create_env)
        batch_size = _arguments.integer("batch_size", batch_size, 1)
        num_batches = _arguments.integer("num_batches", num_batches, 1)
        workers = min(_arguments.integer("num_processes", num_processes, 1), batch_size)
        with _arguments.runtime_errors():
            self._stepper = EnvStepper(create_env, workers, batch_size, num_batches)

    def step(self, batch_index: int, action: Tensor) -> EnvStepperFuture:
        """Starts a step of one batch. `action` is int64, with one entry for each env."""
        return self._stepper.step(batch_index, action)
