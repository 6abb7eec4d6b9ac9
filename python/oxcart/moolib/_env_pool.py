"""moolib's EnvPool, on the native pool's workers.

Unlike the native pool's, its envs have no spaces. So the first observation lays out the shared
memory, and a worker has one slot for each batch, which stands for all its envs of that batch.
"""

import math
import pickle
import time
import weakref
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from typing import Any, NoReturn, TypeAlias

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from oxcart import Timeout, _checks, _core
from oxcart._envs.casts import changed_by_cast, common_dtype
from oxcart._envs.closing import Interrupted, close_env, describe_failure
from oxcart._envs.threads import limit_later_libraries, limit_loaded_libraries
from oxcart._envs.worker_loop import WorkerLoop
from oxcart._envs.worker_set import WorkerSet
from oxcart._processes.finalization import flush_output
from oxcart._processes.launchers import InheritingLauncher
from oxcart.moolib import _arguments

Fields: TypeAlias = dict[str, NDArray[Any]]  # The observation's arrays, "reward" and "done".
Layout: TypeAlias = list[tuple[str, tuple[int, ...], str, int]]  # Key, shape, dtype and offset.

_ALIGNMENT = 64
_UNLOCK_EVERY = 0.05  # Seconds, so that a thread which waits for one batch lets others step.


class EnvPool:
    """Steps `num_batches` batches of `batch_size` envs, in copies of this process.

    A batch's first step only resets. An env that is done is reset within the same step.
    Each batch may be stepped by a thread of its own.
    """

    def __init__(
        self, create_env: Callable[[], Any], num_processes: int, batch_size: int, num_batches: int
    ) -> None:
        _checks.function("create_env", create_env)
        self._batch_size = size = _arguments.integer("batch_size", batch_size, 1)
        self._num_batches = batches = _arguments.integer("num_batches", num_batches, 1)
        workers = min(_arguments.integer("num_processes", num_processes, 1), size)
        self._shares = [
            range(i * size // workers, (i + 1) * size // workers) for i in range(workers)
        ]
        run_worker = partial(_run_worker, create_env, self._shares, batches)
        with _arguments.runtime_errors():
            with limit_loaded_libraries():
                launcher = InheritingLauncher(run_worker, limit_later_libraries)
            self._workers = WorkerSet(
                launcher,
                workers * batches,
                workers,
                envs_in_slot=[len(share) for share in self._shares],
                name_slot=lambda slot: f"an env of batch {slot % batches}",
            )
        weakref.finalize(self, self._workers.finalize)
        self._begun: set[int] = set()
        self._uncollected: set[int] = set()
        self._failures: dict[int, str] = {}  # By batch.
        self._layout: Layout = []
        self._arrays: Fields = {}  # Each has the shape [num_batches, batch_size, ...].
        self._widened: dict[str, np.dtype[Any]] = {}

    def step(self, batch_index: int, action: Tensor) -> "EnvStepperFuture":
        """Starts a step of one batch. `action` is int64, with one entry for each env."""
        batch = _arguments.integer("batch_index", batch_index, 0, self._num_batches - 1)
        if not isinstance(action, Tensor):
            raise RuntimeError(f"action must be a tensor, not a {type(action).__name__}")
        if action.dtype != torch.int64 or action.shape != (self._batch_size,):
            raise RuntimeError(
                f"action must be int64 of shape [{self._batch_size}], "
                f"not {action.dtype} of shape {list(action.shape)}"
            )
        actions = action.tolist()
        self._workers.check_open()  # A fork may have inherited the lock taken.
        with self._workers.lock, _arguments.runtime_errors():
            if failure := self._failure(batch, self._slots(batch)):
                raise RuntimeError(f"batch {batch} cannot go on, since {failure}")
            if batch in self._uncollected:
                raise RuntimeError(f"batch {batch} was stepped again before its result was taken")
            if batch in self._begun and min(actions) < 0:
                raise RuntimeError(f"actions cannot be negative, and one is {min(actions)}")
            commands = [("step", actions[s.start : s.stop], self._layout) for s in self._shares]
            self._workers.send(self._slots(batch), commands)
            self._begun.add(batch)
            self._uncollected.add(batch)
        return EnvStepperFuture(self, batch)

    def _slots(self, batch: int) -> list[int]:
        return list(range(batch, len(self._shares) * self._num_batches, self._num_batches))

    def _failure(self, batch: int, slots: list[int]) -> str | None:
        errors = (str(self._workers.lost[slot]) for slot in slots if slot in self._workers.lost)
        return self._failures.get(batch) or next(errors, None)

    def _collect(self, batch: int) -> Fields:
        workers, slots = self._workers, self._slots(batch)
        while True:
            workers.check_open()
            with workers.lock, suppress(Timeout):
                answered = workers.channel.answered()
                missing = [slot for slot in slots if slot not in answered]
                if failure := self._failure(batch, missing):
                    raise RuntimeError(failure)
                if missing:
                    deadline = time.monotonic() + _UNLOCK_EVERY
                    workers.lost.update(workers.wait(len(answered) + len(missing), deadline))
                    continue
                try:
                    return self._assemble(batch, workers.take(slots))
                except (RuntimeError, ValueError, OSError) as error:
                    self._failures[batch] = str(error)

    def _assemble(self, batch: int, answers: dict[int, Any]) -> Fields:
        too_wide: dict[int, Fields] = {}
        for answer in answers.values():
            if isinstance(answer, str):
                raise RuntimeError(answer)
            unplaced, unfit = answer
            too_wide |= unfit
            for env, row in unplaced.items():
                self._arrays = self._arrays or self._lay_out(row)
                too_wide[env] = _write_row(self._arrays, batch, env, row)
        columns = {key: array[batch] for key, array in self._arrays.items()}
        for key in set(self._widened).union(*too_wide.values()):
            values = {env: fields[key] for env, fields in too_wide.items() if key in fields}
            columns[key] = self._widen(key, columns[key], values)
        self._uncollected.remove(batch)
        return columns

    def _lay_out(self, first: Fields) -> Fields:
        layout, size = [], 0
        for key, value in sorted(first.items()):
            shape = self._num_batches, self._batch_size, *value.shape
            layout.append((key, shape, value.dtype.newbyteorder("=").str, size))
            size += math.ceil(math.prod(shape) * value.itemsize / _ALIGNMENT) * _ALIGNMENT
        self._workers.channel.make_batch(size)
        self._layout = layout
        return _map_arrays(layout, self._workers.channel)

    def _widen(self, key: str, column: NDArray[Any], values: dict[int, NDArray[Any]]) -> Any:
        """Copies `column` to a dtype that also holds `values`, and all such values before them."""
        so_far = np.empty(0, self._widened.get(key, column.dtype))
        if (dtype := common_dtype([so_far, column, *values.values()])) is None:
            raise ValueError(f"{key!r} has large integers and other numbers, which no dtype holds")
        self._widened[key], column = dtype, column.astype(dtype)
        for env, value in values.items():
            column[env] = value
        return column


EnvStepper = EnvPool  # moolib exports the name, for the part of a pool that has `step`.


class EnvStepperFuture:
    def __init__(self, pool: EnvPool, batch: int) -> None:
        self._pool, self._batch = pool, batch
        self._columns: Fields = {}

    def result(self) -> dict[str, Tensor]:
        """The observations, "reward" and "done". The batch's next step overwrites them."""
        self._columns = self._columns or self._pool._collect(self._batch)
        return {key: torch.from_numpy(column) for key, column in self._columns.items()}


class EnvRunner(WorkerLoop):
    """A worker, which steps the envs `share` of every batch."""

    def __init__(
        self,
        channel: _core.EnvWorkerChannel,
        create_env: Callable[[], Any],
        share: range,
        num_batches: int,
    ) -> None:
        super().__init__(channel)
        self._create_env, self._share, self._num_batches = create_env, share, num_batches
        self._envs: list[dict[int, Any]] = [{} for _ in range(num_batches)]
        self._arrays: Fields = {}

    def step(self, slot: int, actions: list[int], layout: Layout) -> object:
        """Returns the rows that have no place yet and the fields that do not fit, or a failure."""
        batch = slot % self._num_batches
        if layout and not self._arrays:
            self._arrays = _map_arrays(layout, self._channel)
        unplaced, too_wide = {}, {}
        try:
            for env, action in zip(self._share, actions, strict=True):
                row = self._step_env(self._envs[batch], env, action)
                if not self._arrays:
                    unplaced[env] = {key: value.copy() for key, value in row.items()}
                elif fields := _write_row(self._arrays, batch, env, row):
                    too_wide[env] = fields
        except Interrupted:
            raise
        except BaseException as error:
            return f"env {env} of batch {batch} {describe_failure(error)}"
        return (unplaced, too_wide) if unplaced or too_wide else None

    def _step_env(self, envs: dict[int, Any], index: int, action: int) -> Fields:
        if index not in envs:
            envs[index] = self._create_env()
            return _make_row(_reset(envs[index]), 0.0, False)
        result = envs[index].step(action)
        is_truncated = len(result) == 5 and bool(result[3])  # As Gymnasium says it.
        reward, done = float(result[1]), bool(result[2]) or is_truncated
        return _make_row(_reset(envs[index]) if done else result[0], reward, done)

    def _next_command(self) -> tuple[int, bytes]:
        flush_output()  # The worker may be killed while it waits.
        return super()._next_command()

    def _close_env(self, index: int) -> bytes:
        batch = index % self._num_batches
        env = min(self._envs[batch], default=0)
        return close_env(f"env {env} of batch {batch}", self._envs[batch].pop(env, None))


def _run_worker(
    create_env: Callable[[], Any], shares: list[range], batches: int, channel_fd: int, setup: bytes
) -> NoReturn:
    worker = pickle.loads(setup)
    EnvRunner(
        _core.EnvWorkerChannel(channel_fd, worker), create_env, shares[worker], batches
    ).serve()


def _reset(env: Any) -> Any:
    first = env.reset()
    has_info = isinstance(first, tuple) and len(first) == 2 and isinstance(first[1], dict)
    return first[0] if has_info else first


def _make_row(observation: Any, reward: float, done: bool) -> Fields:
    fields = observation if isinstance(observation, Mapping) else {"state": observation}
    row = {"done": np.asarray(done), "reward": np.asarray(reward, np.float32)}
    for key, value in fields.items():
        if not isinstance(key, str) or key in row:
            raise ValueError(f"an observation cannot have the key {key!r}")
        row[key] = np.asarray(value)
        if row[key].dtype.kind not in "biuf":
            raise TypeError(f"{key!r} is a {type(value).__name__}, not an array of numbers")
    return row


def _map_arrays(layout: Layout, memory: Any) -> Fields:
    data = np.frombuffer(memory, np.uint8)
    return {key: np.ndarray(shape, dtype, data, offset) for key, shape, dtype, offset in layout}


def _write_row(arrays: Fields, batch: int, env: int, row: Fields) -> Fields:
    """Returns the fields whose values the arrays cannot hold, and writes zeros for those."""
    if row.keys() != arrays.keys():
        raise ValueError(f"a result has the keys {sorted(row)}, but the first had {list(arrays)}")
    too_wide = {}
    for key, array in arrays.items():
        value = row[key]
        if value.shape != array.shape[2:]:
            raise ValueError(f"{key!r} has the shape {value.shape}, but had {array.shape[2:]}")
        if value.dtype == array.dtype or _fits(value, array.dtype):
            array[batch, env] = value
        else:
            array[batch, env], too_wide[key] = 0, value.copy()
    return too_wide


def _fits(value: NDArray[Any], dtype: np.dtype[Any]) -> bool:
    """Floats are rounded, since a program's model takes the precision that its envs began with."""
    if value.dtype.kind == dtype.kind == "f":
        return bool(np.abs(value[np.isfinite(value)]).max(initial=0) <= np.finfo(dtype).max)
    return not changed_by_cast(value, dtype).size
