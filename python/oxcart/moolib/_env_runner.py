"""An EnvPool's worker. It is forked, as moolib's are, so that nothing needs to be pickled.

It has one slot of the board for each batch. An order is the actions of its envs, with the layout
if the pool has one that the worker has not been told. Without any, it answers with its rows.
An order may also be `CLOSE`, or one of `LAST_ORDERS`.
"""

import os
import pickle
import random
import signal
import traceback
from collections.abc import Callable
from typing import Any, NoReturn

import torch

from oxcart import _core
from oxcart._envs.closing import (
    CLOSE,
    INTERRUPT,
    LAST_ORDERS,
    allow_interrupts,
    close_env,
    describe_failure,
    wind_up,
)
from oxcart._envs.threads import limit_later_libraries
from oxcart._processes.finalization import disown_inherited, flush_output
from oxcart._processes.interpreter import describe_exit
from oxcart.moolib._env_rows import Row, make_row, write_row


class EnvRunner:
    """The process that steps the envs `share` of every batch."""

    def __init__(
        self, board: _core.EnvChannel, index: int, share: range, create_env: Callable[[], Any]
    ) -> None:
        self._board, self._index, self._share, self._create_env = board, index, share, create_env
        self._parent = os.getpid()
        self._pid: int | None = None
        self._end = "has not started"

    def start(self) -> None:
        flush_output()
        state = random.getstate()  # Python would reseed it in the child.
        if pid := os.fork():
            self._pid = pid
            return
        try:
            disown_inherited()
            signal.signal(signal.SIGINT, signal.SIG_IGN)
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
            signal.set_wakeup_fd(-1)
            _core.exit_with_parent(self._parent)
            torch.set_num_threads(1)  # OpenMP's threads did not come along.
            limit_later_libraries()
            allow_interrupts()
            random.setstate(state)
            desk = _core.EnvWorkerChannel(self._board.fileno(), self._index)
            _Worker(
                desk, self._board.envs_of(self._index)[0], self._share, self._create_env
            ).serve()
        except BaseException:
            traceback.print_exc()
        finally:
            os._exit(1)

    def running(self) -> bool:
        self._reap(os.WNOHANG)
        return self._pid is not None

    def poll(self) -> str | None:
        return None if self.running() else self._end

    def interrupt(self) -> None:
        if self.running() and self._pid:
            os.kill(self._pid, INTERRUPT)

    def kill(self) -> None:
        if self.running() and self._pid:
            os.kill(self._pid, signal.SIGKILL)
            self._reap(0)

    def _reap(self, flags: int) -> None:
        try:
            if self._pid and (ended := os.waitpid(self._pid, flags))[0]:
                self._pid, self._end = None, describe_exit(os.waitstatus_to_exitcode(ended[1]))
        except ChildProcessError:  # The program collects its children itself.
            self._pid, self._end = None, "has ended"


class _Worker:
    def __init__(
        self,
        desk: _core.EnvWorkerChannel,
        first_slot: int,
        share: range,
        create_env: Callable[[], Any],
    ) -> None:
        self._desk, self._first_slot, self._share = desk, first_slot, share
        self._create_env = create_env
        self._envs: dict[tuple[int, int], Any] = {}
        self._arrays: Row | None = None

    def serve(self) -> NoReturn:
        while True:
            slot, order = self._desk.next()
            batch = slot - self._first_slot
            if order == CLOSE:
                answer = self._close_one(batch)
            else:
                answer = wind_up(order) if order in LAST_ORDERS else self._step_all(batch, order)
            flush_output()  # It may be killed.
            self._desk.answer(answer)

    def _step_all(self, batch: int, order: bytes) -> bytes:
        """The rows with no place yet and the fields too wide for theirs, or what went wrong."""
        actions, layout = pickle.loads(order)
        if layout:
            self._arrays = layout.arrays_in(self._desk)
        unplaced, wider = {}, {}
        for env, action in zip(self._share, actions, strict=True):
            try:
                row = self._step(batch, env, action)
                if not self._arrays:
                    unplaced[env] = {key: array.copy() for key, array in row.items()}
                elif fields := write_row(self._arrays, batch, env, row):
                    wider[env] = fields
            except BaseException as error:
                return pickle.dumps(f"env {env} of batch {batch} {describe_failure(error)}")
        return pickle.dumps((unplaced, wider)) if unplaced or wider else b""

    def _close_one(self, batch: int) -> bytes:
        env = next((env for env in self._share if (batch, env) in self._envs), None)
        if env is None:
            return b""
        return close_env(f"env {env} of batch {batch}", self._envs.pop((batch, env)))

    def _step(self, batch: int, index: int, action: int) -> Row:
        if (batch, index) not in self._envs:
            env = self._envs[batch, index] = self._create_env()
            return make_row(_reset(env), 0.0, False)
        env = self._envs[batch, index]
        result = env.step(action)
        is_truncated = len(result) == 5 and bool(result[3])  # As Gymnasium says it.
        reward, done = float(result[1]), bool(result[2]) or is_truncated
        return make_row(_reset(env) if done else result[0], reward, done)


def _reset(env: Any) -> Any:
    first = env.reset()
    has_info = isinstance(first, tuple) and len(first) == 2 and isinstance(first[1], dict)
    return first[0] if has_info else first
