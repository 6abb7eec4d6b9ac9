"""A pool's workers: sends commands, awaits answers, and finds workers that are dead or stuck."""

import math
import os
import pickle
import threading
import time
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from oxcart import _core
from oxcart._envs.closing import GRACE, close_envs, raise_closed
from oxcart._envs.threads import may_spin
from oxcart._errors import EnvError, EnvTimeout, Error, Timeout
from oxcart._processes.launchers import InheritingLauncher, Launcher
from oxcart._processes.pickling import dumps
from oxcart._processes.process import Process

Command: TypeAlias = tuple[Any, ...]  # A method of the worker, and its arguments.
# By env. The error's own index names the env that failed, which may be another of the worker's.
Failures: TypeAlias = dict[int, EnvError]

_INSPECT_EVERY = 0.05  # Seconds.


class WorkerSet:
    """Its user holds `lock`, so that any thread may close it.

    Each slot of the channel is called an env here. Where a slot stands for several, `envs_in_slot`
    says for how many, by worker, and `name_slot` names them in errors.
    """

    def __init__(
        self,
        launcher: Launcher | InheritingLauncher,
        slots: int,
        workers: int,
        step_timeout: float = math.inf,
        envs_in_slot: list[int] | None = None,
        name_slot: Callable[[int], str] = "env {}".format,
        owner: str = "EnvPool",
    ) -> None:
        self.channel = _core.EnvChannel(slots, workers, may_spin(workers))
        self.lock = threading.RLock()
        self.shares = [range(*self.channel.envs_of(worker)) for worker in range(workers)]
        # By worker, for those that start from now on. By default, each is told only its index.
        self.setups: Sequence[object] = range(workers)
        self.lost: Failures = {}  # Envs whose episode cannot go on. The pool updates it too.
        self._launcher, self._step_timeout = launcher, step_timeout
        self._envs_in_slot, self._name_slot = envs_in_slot or [1] * workers, name_slot
        self._processes: dict[int, Process] = {}  # By worker. `send` starts any that is missing.
        self._inspect_at = 0.0
        self._pid, self._owner = os.getpid(), owner
        self._is_closed = self._is_finalized = False

    def is_own(self) -> bool:
        """False in a forked child."""
        return os.getpid() == self._pid

    def check_open(self) -> None:
        if self._is_closed:
            raise_closed(self._owner, self._is_finalized)
        if not self.is_own():
            raise Error(
                f"this {self._owner} was inherited through a fork; make a new one in the child"
            )

    def send(self, envs: list[int], commands: Sequence[Command] = ()) -> None:
        """There is a command for each env, or none for plain steps."""
        self.send_notes(envs, [dumps(f"the arguments of {each[0]}", each) for each in commands])

    def send_notes(self, envs: list[int], notes: list[bytes]) -> None:
        """Takes commands that have been pickled."""
        if len(self._processes) < len(self.setups):
            self.check_open()
            for worker, setup in enumerate(self.setups):
                if worker not in self._processes:
                    pickled = dumps("the spaces", setup)
                    self._processes[worker] = self._launcher.start(self.channel.fileno(), pickled)
        self.channel.send(envs, notes)

    def wait(self, count: int, deadline: float = math.inf) -> Failures:
        """Waits until `count` envs have answered or some have failed, which are then idle."""
        while True:
            now = time.monotonic()
            # This goes by the clock, since the healthy envs alone may end every wait.
            if now >= self._inspect_at:
                self.check_open()
                self._inspect_at = now + _INSPECT_EVERY
                if failures := self.inspect():
                    return failures
            if self.channel.wait(count, min(self._inspect_at, deadline) - now):
                notes = self.channel.take(self.channel.failed())
                return {env: self._raised(env, note) for env, note in notes.items()}
            if now >= deadline:
                late = sorted(set(self.channel.busy()) - set(self.channel.answered()))
                raise Timeout(f"the envs {late} have yet to answer", may_have_run=True)

    def take(self, envs: list[int]) -> dict[int, Any]:
        """The results of envs that have answered, but for those that are None."""
        return {env: pickle.loads(note) for env, note in self.channel.take(envs).items()}

    def inspect(self) -> Failures:
        failures = {}
        for worker, process in list(self._processes.items()):
            end, share = process.poll(), self.shares[worker]
            env, started, seconds = self.channel.stall(worker) or (share[0], False, 0.0)
            name = self._name_slot(env)
            if end:
                text = f"{name} died: its worker {end}"
                error = EnvError(text if started else f"{text} between commands", index=env)
            elif seconds > self._step_timeout:
                process.kill()
                text = f"{name} was stuck for the step_timeout of {self._step_timeout:g} s"
                error = EnvTimeout(f"{text}, so its worker was killed", index=env)
            else:
                continue
            self.lost.update(dict.fromkeys(share, error))
            failures.update(dict.fromkeys(self.channel.reset_worker(worker), error))
            del self._processes[worker]
        return failures

    def refuse_use(self, by_finalizer: bool) -> None:
        """The first thing that closing does. A thread that is waiting then drops the lock."""
        if not self._is_closed:
            self._is_finalized = by_finalizer
        self._is_closed, self._inspect_at = True, 0.0

    def finalize(self) -> None:
        self.refuse_use(by_finalizer=True)
        self.close(GRACE)

    def close(self, grace: float) -> None:
        if not self.is_own():
            return
        self.refuse_use(by_finalizer=False)
        with self.lock:
            processes, self._processes = self._processes, {}
            close_envs(self._owner, self.channel, processes, self._envs_in_slot, grace)

    def _raised(self, env: int, note: bytes) -> EnvError:
        return EnvError(f"{self._name_slot(env)} {pickle.loads(note)}", index=env)
