"""A pool's workers: gives them orders, awaits their answers, and finds the dead and the stuck."""

import math
import os
import pickle
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, TypeAlias

import cloudpickle
import gymnasium
from gymnasium.vector import AutoresetMode

from oxcart import _core
from oxcart._envs.batch import Spaces
from oxcart._envs.process import Process
from oxcart._envs.worker import Setup
from oxcart._errors import EncodeError, EnvError, EnvTimeout, Error, RemoteError, Timeout
from oxcart._logs import logger

Order: TypeAlias = tuple[Any, ...]  # A method of the worker, and its arguments.
# By env. The error's own index is the culprit's, which may be another env of the same worker.
Failures: TypeAlias = dict[int, EnvError]

_INSPECT_EVERY = 0.05  # Seconds.
_GRACE = 5.0  # Seconds that envs have to close, before their workers are killed.


class Crew:
    def __init__(
        self,
        makers: Sequence[Callable[[], object]],
        workers: int,
        autoreset: AutoresetMode,
        step_timeout: float,
    ) -> None:
        self.board = _core.EnvBoard(len(makers), workers)
        self.shares = [range(*self.board.envs_of(worker)) for worker in range(workers)]
        self.spaces: Spaces | None = None  # For the workers that start from now on.
        self.lost: Failures = {}  # Envs whose episode cannot go on. The pool keeps it, too.
        registry = _registry()
        self._setups = [
            Setup(worker, len(makers), pickled, registry, autoreset, None)
            for worker, share in enumerate(self.shares)
            for pickled in [_pickle("make_env", {env: makers[env] for env in share})]
        ]
        self._step_timeout = step_timeout
        self._processes: dict[int, Process] = {}  # By worker. The next order starts the missing.
        self._inspect_at = 0.0
        self._pid = os.getpid()
        self._is_closed = False

    def check_open(self) -> None:
        if self._is_closed:
            raise Error("the EnvPool is closed")
        if os.getpid() != self._pid:
            raise Error("this EnvPool was inherited through a fork; make a new one in the child")

    def order(self, envs: list[int], orders: Sequence[Order] = ()) -> None:
        """There is an order for each env, or none for plain steps."""
        notes = [_pickle(f"the arguments of {order[0]}", order) for order in orders]
        if len(self._processes) < len(self._setups):
            for worker, setup in enumerate(self._setups):
                if worker not in self._processes:
                    pickled = _pickle("the spaces", setup._replace(spaces=self.spaces))
                    self._processes[worker] = Process(self.board.fileno(), pickled)
        self.board.order(envs, notes)

    def wait(self, count: int, deadline: float = math.inf) -> Failures:
        """Waits until `count` envs have answered or some have failed, which are then idle."""
        while True:
            now = time.monotonic()
            # By the clock, since the healthy envs alone may end every wait.
            if now >= self._inspect_at:
                self.check_open()
                self._inspect_at = now + _INSPECT_EVERY
                if failures := self.inspect():
                    return failures
            if self.board.wait(count, min(self._inspect_at, deadline) - now):
                failed = self.board.failed()
                return {env: _raised(env, note) for env, note in self.board.take(failed).items()}
            if now >= deadline:
                late = sorted(set(self.board.busy()) - set(self.board.answered()))
                raise Timeout(f"the envs {late} have yet to answer", may_have_run=True)

    def take(self, envs: list[int]) -> dict[int, Any]:
        """The results of envs that have answered, but for those that are None."""
        return {env: pickle.loads(note) for env, note in self.board.take(envs).items()}

    def inspect(self) -> Failures:
        failures = {}
        for worker, process in list(self._processes.items()):
            end, share = process.poll(), self.shares[worker]
            env, started, seconds = self.board.stall(worker) or (share[0], False, 0.0)
            if end:
                text = f"env {env} died: its worker {end}"
                error = EnvError(text if started else f"{text} between orders", index=env)
            elif seconds > self._step_timeout:
                process.kill()
                text = f"env {env} was stuck for the step_timeout of {self._step_timeout:g} s"
                error = EnvTimeout(f"{text}, so its worker was killed", index=env)
            else:
                continue
            self.lost.update(dict.fromkeys(share, error))
            failures.update(dict.fromkeys(self.board.dismiss(worker), error))
            del self._processes[worker]
        return failures

    def close(self) -> None:
        if self._is_closed or os.getpid() != self._pid:
            return
        try:
            self._close_envs(time.monotonic() + _GRACE)
        except Timeout as error:
            logger.warning("closing an EnvPool: %s after %g s, and are killed", error, _GRACE)
        finally:
            self._is_closed = True
            while self._processes:
                self._processes.popitem()[1].kill()

    def _close_envs(self, deadline: float) -> None:
        """Each closes once it is idle, so that a stuck one keeps only its own worker's from it."""
        closing: set[int] = set()
        note = pickle.dumps(("close",))
        while True:
            self.board.take(self.board.answered())
            alive = {env for worker in self._processes for env in self.shares[worker]}
            idle = sorted(alive - closing - set(self.board.busy()))
            self.board.order(idle, [note] * len(idle))
            closing.update(idle)
            if not self.board.busy():
                return
            for env, error in self.wait(1, deadline).items():
                if env in closing and env == error.index and env not in self.lost:
                    logger.warning("closing an EnvPool: %s", error)


def _raised(env: int, note: bytes) -> EnvError:
    cause = RemoteError(*pickle.loads(note))
    summary = f"env {env} raised {cause.type_name}: {cause.message}"
    return EnvError(f"{summary}\n\nIn its worker:\n{cause.remote_traceback.rstrip()}", index=env)


def _pickle(what: str, value: object) -> bytes:
    try:
        return bytes(cloudpickle.dumps(value))
    except (pickle.PicklingError, TypeError, RuntimeError) as error:
        raise EncodeError(f"cannot pickle {what}: {error}") from error


def _registry() -> list[bytes]:
    """Gymnasium's, which this program may have added to. An env that is left out may be unused."""
    pickled = []
    for spec in gymnasium.registry.values():
        with suppress(Exception):
            pickled.append(cloudpickle.dumps(spec))
    return pickled
