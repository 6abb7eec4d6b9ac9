"""EnvPool: Gymnasium's vector interface, over a set of worker processes."""

import math
import time
import weakref
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from functools import partial, wraps
from typing import Any, Concatenate, Literal, ParamSpec, Self, TypeAlias, TypeVar

import gymnasium
import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space
from numpy.typing import NDArray

from oxcart import _checks
from oxcart._cpus import cpu_count
from oxcart._envs.batch import Batch, Loose, Rows, Spaces, copy_of
from oxcart._envs.closing import GRACE
from oxcart._envs.infos import Info, join_infos
from oxcart._envs.registry import pickle_env_specs
from oxcart._envs.threads import thread_variables
from oxcart._envs.worker import Extras, Setup, run_worker
from oxcart._envs.worker_set import Command, Failures, WorkerSet
from oxcart._errors import Error
from oxcart._logs import logger
from oxcart._optional import imported_torch
from oxcart._processes.launchers import Launcher
from oxcart._processes.pickling import dumps
from oxcart._processes.settings import Settings

Maker: TypeAlias = Callable[[], gymnasium.Env[Any, Any]] | str
Flags: TypeAlias = NDArray[np.bool_]
Step: TypeAlias = tuple[Any, NDArray[np.float64], Flags, Flags, Info]

_MODES = {mode.name.lower(): mode for mode in AutoresetMode}
_MOST_ENVS = 1 << 20

P = ParamSpec("P")
T = TypeVar("T")


def _exclusive(
    method: Callable[Concatenate["EnvPool", P], T],
) -> Callable[Concatenate["EnvPool", P], T]:
    """Another thread may close the pool, as the main one does at exit."""

    @wraps(method)
    def locked(pool: "EnvPool", /, *args: P.args, **kwargs: P.kwargs) -> T:
        pool._workers.check_open()  # A fork may have inherited the lock taken.
        with pool._workers.lock:
            return method(pool, *args, **kwargs)

    return locked


class EnvPool(VectorEnv[Any, Any, NDArray[Any]]):
    """Steps envs in worker processes, and gives what Gymnasium's SyncVectorEnv would.

    make_env: a function or an id for `gymnasium.make`, or a list with one for each env.
    num_workers: by default, one for each env or each CPU of the quota, whichever are fewer.
    step_timeout: seconds that one env's step or reset may take, before its worker is killed.
    restart: an env that fails in a step is made anew, and its episode is truncated.
    """

    def __init__(
        self,
        make_env: Maker | Sequence[Maker],
        num_envs: int | None = None,
        *,
        num_workers: int | None = None,
        autoreset: Literal["next_step", "same_step", "disabled"] | AutoresetMode = "next_step",
        step_timeout: float | None = None,
        restart: bool = False,
    ) -> None:
        makers = _makers(make_env, num_envs)
        if num_workers is None:
            num_workers = cpu_count()
        workers = min(_checks.integer("num_workers", num_workers, 1), len(makers))
        if not isinstance(autoreset, AutoresetMode):
            autoreset = _MODES[_checks.choice("autoreset", autoreset, *_MODES)]
        if step_timeout is not None and not _checks.seconds("step_timeout", step_timeout):
            raise ValueError("step_timeout must be more than 0 seconds, or None")

        self.num_envs = len(makers)
        self.autoreset_mode = autoreset
        self._restart = _checks.flag("restart", restart)
        self._all = list(range(self.num_envs))
        self._unreset = set(self._all)
        self._over = np.zeros(self.num_envs, bool)  # Whether the last step ended an episode.
        self._loose: list[Loose] = [{} for _ in makers]  # Of each env's last observation.
        self._restarting: set[int] = set()
        self._abandoned: list[int] = []  # Envs whose answers an error or Ctrl-C has left unread.
        self._workers = WorkerSet(
            _launcher(), len(makers), workers, _seconds("step_timeout", step_timeout)
        )
        weakref.finalize(self, self._workers.finalize)
        try:
            self._learn_spaces(_setups(makers, self._workers.shares, autoreset))
        except BaseException:
            self.close()
            raise

    @_exclusive
    def reset(
        self,
        *,
        seed: int | Sequence[int | None] | None = None,
        options: dict[str, Any] | None = None,
    ) -> tuple[Any, Info]:
        """Resets all envs, or those of `options["reset_mask"]`, and drops their steps in flight.

        Env i gets `seed + i`. One that has failed is usable again afterwards.
        """
        seeds, envs = _seeds(seed, self.num_envs), self._all
        if options is not None and "reset_mask" in options:
            options = dict(options)
            envs = _masked(options.pop("reset_mask"), self.num_envs)
            if unreset := self._unreset.difference(envs):
                raise Error(f"reset_mask leaves out the envs {sorted(unreset)}, which need a reset")
        self._settle()
        self._unreset.update(envs)
        self._drop(envs)
        extras = self._ask(envs, [("reset", seeds[env], options) for env in envs])
        self._unreset.difference_update(envs)
        self._over[envs] = False
        for env in envs:
            self._workers.lost.pop(env, None)
        infos = self._absorb(extras, self._all)
        return self._batch.gather_observations(slice(None), self._loose), infos

    @_exclusive
    def step(self, actions: Any) -> Step:
        self._start_steps(actions, self._all)
        self._await_steps(self.num_envs, math.inf)
        return self._take_steps(self._all)

    @_exclusive
    def step_async(self, actions: Any, indices: Iterable[int] | None = None) -> None:
        """Starts a step of every env, or of those at `indices`, each with its row of `actions`."""
        envs = self._all if indices is None else _indices(indices, self.num_envs)
        self._start_steps(actions, envs)

    @_exclusive
    def step_wait(self, timeout: float | None = None) -> Step:
        """Returns the results of all steps in flight, by rising index."""
        envs = self._in_flight(1)
        self._await_steps(len(envs), _deadline(timeout))
        return self._take_steps(envs)

    @_exclusive
    def step_ready(
        self, count: int | None = None, timeout: float | None = None
    ) -> tuple[NDArray[np.int64], *Step]:
        """Returns the indices and results of the `count` steps that end first, by rising index.

        By default, that is all that have ended once one has.
        """
        least = 1 if count is None else _checks.integer("count", count, 1)
        self._in_flight(least)
        self._await_steps(least, _deadline(timeout))
        envs = sorted(self._workers.channel.answered()[: None if count is None else least])
        return np.array(envs, np.int64), *self._take_steps(envs)

    def call(self, name: str, /, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
        """Each env's result for the method `name`, or its attribute if that is no method."""
        command = "call", _checks.instance("name", name, str), args, kwargs
        results = self._ask_all([command] * self.num_envs)
        return tuple(map(results.get, self._all))

    def get_attr(self, name: str) -> tuple[Any, ...]:
        return self.call(name)

    def set_attr(self, name: str, values: Any) -> None:
        """A list or tuple has a value for each env. Anything else is the value for all."""
        _checks.instance("name", name, str)
        if not isinstance(values, list | tuple):
            values = [values] * self.num_envs
        _check_length("values", values, self.num_envs)
        self._ask_all([("set_attr", name, value) for value in values])

    def render(self) -> tuple[Any, ...]:
        return self.call("render")

    @property  # type: ignore[misc]
    def np_random(self) -> Any:
        return self.get_attr("np_random")

    @property
    def np_random_seed(self) -> Any:
        return self.get_attr("np_random_seed")

    def close_extras(self, timeout: float | None = GRACE, **_: Any) -> None:
        """`close(timeout=)` gives each env so many seconds to close."""
        self._workers.close(_seconds("timeout", timeout))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    @_exclusive
    def _learn_spaces(self, setups: list[Setup]) -> None:
        self._workers.setups = setups
        descriptions = self._ask_all([("describe",)] * self.num_envs)
        spaces, metadata, self.render_mode = descriptions[0]
        for env, (others, _, _) in descriptions.items():
            for kind, space, other in zip(Spaces._fields, spaces, others, strict=True):
                if env and other != space:
                    raise ValueError(f"env {env} has the {kind} space {other}, but env 0 {space}")
        self.metadata = {**metadata, "autoreset_mode": self.autoreset_mode}
        self.single_observation_space, self.single_action_space = spaces
        self.observation_space, self.action_space = (batch_space(s, self.num_envs) for s in spaces)
        self._batch = Batch(spaces, self.num_envs, self._workers.channel)
        self._workers.setups = [setup._replace(spaces=spaces) for setup in setups]
        firsts = [share[0] for share in self._workers.shares]
        self._ask(firsts, [("use_spaces", spaces)] * len(firsts))

    # Commands other than steps.

    @_exclusive
    def _ask_all(self, commands: list[Command]) -> dict[int, Any]:
        self._settle()
        self._check_idle(self._all)
        return self._ask(self._all, commands)

    def _ask(self, envs: list[int], commands: list[Command]) -> dict[int, Any]:
        self._workers.inspect()  # A worker that died while idle is replaced, and fails no command.
        self._abandoned = envs
        self._workers.send(envs, commands)
        while failures := self._workers.wait(len(self._workers.channel.busy())):
            if ours := failures.keys() & envs:
                raise failures[min(ours)]
            self._recover(failures)
        self._abandoned = []
        return self._workers.take(envs)

    def _settle(self) -> None:
        """Drops abandoned commands, so that every env that is busy has a step in flight."""
        self._workers.check_open()
        if self._abandoned:
            self._drop(self._abandoned)
            self._abandoned = []

    def _drop(self, envs: list[int]) -> None:
        """Waits for all commands, and forgets how those of `envs` went."""
        workers, dropped = self._workers, set(envs)
        while failures := workers.wait(len(workers.channel.busy())):
            self._recover({env: error for env, error in failures.items() if env not in dropped})
        workers.channel.take([env for env in workers.channel.busy() if env in dropped])
        self._restarting -= dropped

    # Steps.

    def _start_steps(self, actions: Any, envs: list[int]) -> None:
        self._settle()
        self._check_can_step(envs)
        loose = self._batch.put_actions(self._rows(envs), len(envs), actions)
        lost = self._workers.lost.keys() & envs if self._workers.lost else ()
        if not loose and not lost:
            self._workers.send(envs)
            return
        self._workers.send(
            envs,
            [
                self._restart_command(env) if env in lost else ("step", loose[row] if loose else {})
                for row, env in enumerate(envs)
            ],
        )

    def _check_idle(self, envs: list[int]) -> None:
        if (busy := self._workers.channel.busy()) and (clashing := set(busy).intersection(envs)):
            raise Error(f"the envs {sorted(clashing)} have steps in flight; call step_wait first")

    def _check_can_step(self, envs: list[int]) -> None:
        lost = self._workers.lost
        if lost and not self._restart and (failed := lost.keys() & envs):
            error = lost[min(failed)]
            text = f"the envs {sorted(failed)} need a reset, since {error}"
            raise type(error)(text, index=error.index)
        if self._unreset and (unreset := self._unreset.intersection(envs)):
            raise Error(f"the envs {sorted(unreset)} need a reset before they can step")
        self._check_idle(envs)
        if self.autoreset_mode is AutoresetMode.DISABLED and self._over[envs].any():
            over = [env for env in envs if self._over[env]]
            raise Error(f"the envs {over} need a reset: they are done, and autoreset is disabled")

    def _in_flight(self, least: int) -> list[int]:
        self._settle()
        envs = self._workers.channel.busy()
        if len(envs) < least:
            raise Error(f"{len(envs)} steps are in flight, not {least}; call step_async first")
        return envs

    def _await_steps(self, count: int, deadline: float) -> None:
        while failures := self._workers.wait(count, deadline):
            self._recover(failures)

    def _recover(self, failures: Failures) -> None:
        """Restarts the envs whose steps have failed, or raises."""
        self._workers.lost.update(failures)
        fatal = {
            env
            for env, error in failures.items()
            if not self._restart or (env == error.index and env in self._restarting)
        }
        self._restarting -= fatal
        if envs := sorted(failures.keys() - fatal):
            self._workers.send(envs, [self._restart_command(env) for env in envs])
        if fatal:
            raise failures[min(fatal)]

    def _restart_command(self, env: int) -> Command:
        error = self._workers.lost.pop(env)
        logger.warning("restarting env %d, since %s", env, error)
        self._restarting.add(env)
        was_over = self._over[env] and self.autoreset_mode is AutoresetMode.NEXT_STEP
        return "restart", self._loose[env], bool(was_over)

    def _take_steps(self, envs: list[int]) -> Step:
        batch, rows = self._batch, self._rows(envs)
        infos = self._absorb(self._workers.take(envs), envs)
        if self._restarting:
            self._restarting.difference_update(envs)
        terminations = copy_of(batch.terminations, rows)
        truncations = copy_of(batch.truncations, rows)
        self._over[rows] = terminations | truncations
        observations = batch.gather_observations(rows, self._loose)
        return observations, copy_of(batch.rewards, rows), terminations, truncations, infos

    def _absorb(self, extras: dict[int, Extras], envs: list[int]) -> Info:
        """Keeps the loose leaves, and returns infos with a row for each of `envs`."""
        if not extras:
            return {}
        infos = {}
        for row, env in enumerate(envs):
            if found := extras.get(env):
                self._loose[env], infos[row] = found
        return join_infos(infos, len(envs))

    def _rows(self, envs: list[int]) -> Rows:
        return slice(None) if envs == self._all else envs


def _launcher() -> Launcher:
    """Its server outlives the pool, so that later pools start their workers in milliseconds."""
    with_torch = imported_torch() is not None
    launcher = Launcher(run_worker, thread_variables(), with_torch=with_torch, own_groups=True)
    launcher.keep_server()
    return launcher


def _makers(make_env: Maker | Sequence[Maker], num_envs: int | None) -> list[Callable[[], object]]:
    count = None if num_envs is None else _checks.integer("num_envs", num_envs, 1, _MOST_ENVS)
    if isinstance(make_env, str) or not isinstance(make_env, Sequence):
        if count is None:
            raise TypeError("num_envs is needed, unless make_env is a list")
        return [_maker(make_env)] * count
    if not make_env:
        raise ValueError("make_env cannot be an empty list")
    _check_length("make_env", make_env, count or len(make_env))
    return [_maker(each) for each in make_env]


def _maker(make_env: Maker) -> Callable[[], object]:
    if isinstance(make_env, str):
        return partial(gymnasium.make, make_env.strip())
    return _checks.function("make_env", make_env)


def _setups(
    makers: list[Callable[[], object]], shares: list[range], autoreset: AutoresetMode
) -> list[Setup]:
    registry, settings = pickle_env_specs(), Settings(with_threads=False)
    pickles = [dumps("make_env", {env: makers[env] for env in share}) for share in shares]
    return [
        Setup(worker, len(makers), pickled, registry, settings, autoreset, None)
        for worker, pickled in enumerate(pickles)
    ]


def _check_length(name: str, items: Sequence[Any], num_envs: int) -> None:
    if len(items) != num_envs:
        raise ValueError(f"{name} must have {num_envs} items, one for each env, not {len(items)}")


def _seeds(seed: Any, num_envs: int) -> Sequence[int | None]:
    if seed is None:
        return [None] * num_envs
    if np.ndim(seed) == 0:
        first = _seed(seed)
        return range(first, first + num_envs)
    _check_length("seed", seed, num_envs)
    return [None if each is None else _seed(each) for each in seed]


def _seed(seed: Any) -> int:
    return _checks.integer("seed", seed, 0, 2**256)


def _masked(mask: Any, num_envs: int) -> list[int]:
    mask = np.array(_listed(mask))
    if mask.dtype != bool or mask.shape != (num_envs,):
        raise ValueError(f"reset_mask must be {num_envs} bools, not {mask.shape} of {mask.dtype}")
    envs: list[int] = np.flatnonzero(mask).tolist()
    return envs


def _indices(indices: Iterable[int], num_envs: int) -> list[int]:
    listed = _listed(indices)
    if any(isinstance(index, bool | np.bool_) for index in listed):
        raise TypeError("indices must be integers, not a mask")
    envs = [_checks.integer("an env's index", index, 0, num_envs - 1) for index in listed]
    if len(set(envs)) < len(envs):
        raise ValueError(f"indices names env {Counter(envs).most_common(1)[0][0]} more than once")
    return envs


def _listed(items: Any) -> list[Any]:
    return list(_checks.several(items.tolist() if hasattr(items, "tolist") else items))


def _seconds(name: str, limit: float | None) -> float:
    return math.inf if limit is None else _checks.seconds(name, limit)


def _deadline(timeout: float | None) -> float:
    return time.monotonic() + _seconds("timeout", timeout)
