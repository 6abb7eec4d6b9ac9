"""EnvPool: Gymnasium's vector interface, over a set of worker processes."""

import itertools
import math
import time
import weakref
from bisect import bisect_right
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from functools import wraps
from typing import Any, Concatenate, Literal, ParamSpec, Self, TypeAlias, TypeVar

import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space
from numpy.typing import NDArray

from oxcart import _checks
from oxcart._envs.batch import Batch, Loose, Rows, copy_of
from oxcart._envs.closing import GRACE
from oxcart._envs.infos import Info, join_infos, split_infos
from oxcart._envs.plan import (
    Layout,
    Maker,
    Plan,
    Setup,
    check_length,
    checked_seed,
    launcher,
    seconds_or_inf,
)
from oxcart._envs.steppers import Extras
from oxcart._envs.worker import run_worker
from oxcart._envs.worker_set import Command, Failures, WorkerSet
from oxcart._errors import Error
from oxcart._logs import logger
from oxcart._optional import imported_torch

Flags: TypeAlias = NDArray[np.bool_]
Step: TypeAlias = tuple[Any, NDArray[np.float64], Flags, Flags, Info]

_MODES = {mode.name.lower(): mode for mode in AutoresetMode}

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

    make_env: a function or an id for `gymnasium.make`, or a list with one for each env. It may
        make a PettingZoo ParallelEnv, each of whose possible agents is then a row.
    vectorized: `make_env(n)` makes a Gymnasium vector env of n, and each worker holds one.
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
        vectorized: bool = False,
    ) -> None:
        plan = Plan(make_env, num_envs, num_workers, vectorized, step_timeout)
        if not isinstance(autoreset, AutoresetMode):
            autoreset = _MODES[_checks.choice("autoreset", autoreset, *_MODES)]
        self.autoreset_mode = autoreset
        self._restart = _checks.flag("restart", restart)
        if restart and vectorized and autoreset is not AutoresetMode.NEXT_STEP:
            raise ValueError('to restart vector envs, autoreset must be "next_step"')

        # From here on, an env is what one call of `make_env` makes. It fills one row or several.
        self._all = list(range(len(plan.makers)))
        self._unreset = set(self._all)
        self._loose: list[Loose] = [{} for _ in self._all]  # Of each env's last observation.
        self._restarting: set[int] = set()
        self._abandoned: list[int] = []  # Envs whose answers an error or Ctrl-C has left unread.
        self._workers = WorkerSet(
            launcher(run_worker, with_torch=imported_torch() is not None),
            len(self._all),
            plan.workers,
            plan.step_timeout,
            name_slot=plan.name,
        )
        weakref.finalize(self, self._workers.finalize)
        try:
            self._learn_spaces(plan.setups(self._workers.shares, autoreset))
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
        seeds, envs = self._seeds(seed), self._all
        if options is not None and "reset_mask" in options:
            options = dict(options)
            envs = self._envs_of(_masked(options.pop("reset_mask"), self.num_envs))
            if unreset := self._unreset.difference(envs):
                raise Error(f"reset_mask leaves out the envs {sorted(unreset)}, which need a reset")
        self._settle()
        self._unreset.update(envs)
        self._drop(envs)
        extras = self._ask(envs, [("reset", seeds[env], options) for env in envs])
        self._unreset.difference_update(envs)
        self._over[self._rows(envs)] = False
        for env in envs:
            self._workers.lost.pop(env, None)
        infos = self._absorb(extras, self._all)
        return self._batch.gather_observations(slice(None), self._loose), infos

    @_exclusive
    def step(self, actions: Any) -> Step:
        self._start_steps(actions, self._all)
        self._await_steps(len(self._all), math.inf)
        return self._take_steps(self._all)

    @_exclusive
    def step_async(self, actions: Any, indices: Iterable[int] | None = None) -> None:
        """Starts a step of every env, or of those at `indices`, each with its row of `actions`."""
        envs = self._all if indices is None else self._envs_of(_indices(indices, self.num_envs))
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
        return np.arange(self.num_envs)[self._rows(envs)], *self._take_steps(envs)

    def call(self, name: str, /, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
        """Each env's result for the method `name`, or its attribute if that is no method."""
        command = "call", _checks.instance("name", name, str), args, kwargs
        results: Iterable[Any] = map(self._ask_all([command] * len(self._all)).get, self._all)
        return tuple(itertools.chain(*results) if self._layout.kind == "vector" else results)

    def get_attr(self, name: str) -> tuple[Any, ...]:
        return self.call(name)

    def set_attr(self, name: str, values: Any) -> None:
        """A list or tuple has a value for each env. Anything else is the value for all."""
        _checks.instance("name", name, str)
        if not isinstance(values, list | tuple):
            values = [values] * self._user_count()
        self._ask_all([("set_attr", name, value) for value in self._by_env("values", values)])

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
        self._workers.close(seconds_or_inf("timeout", timeout))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    @_exclusive
    def _learn_spaces(self, setups: list[Setup]) -> None:
        self._workers.setups = setups
        descriptions = self._ask_all([("describe",)] * len(self._all))
        self._layout = layout = Layout.of(descriptions)
        self.num_envs = layout.starts[-1]
        self.metadata = {**descriptions[0].metadata, "autoreset_mode": self.autoreset_mode}
        self.render_mode = descriptions[0].render_mode
        self.single_observation_space, self.single_action_space = layout.spaces
        self.observation_space, self.action_space = (
            batch_space(space, self.num_envs) for space in layout.spaces
        )
        self._batch = Batch(layout.spaces, self.num_envs, self._workers.channel)
        if layout.kind != "single":
            self._batch.refuse_loose_leaves("an env of several rows")
        self._over = np.zeros(self.num_envs, bool)  # By row: the last step ended an episode.
        self._workers.setups = [setup._replace(layout=layout) for setup in setups]
        firsts = [share[0] for share in self._workers.shares]
        self._ask(firsts, [("use_layout", layout)] * len(firsts))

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
        rows, is_single = self._rows(envs), self._layout.kind == "single"
        loose = self._batch.put_actions(rows, len(self._over[rows]), actions, not is_single)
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
        if self.autoreset_mode is AutoresetMode.DISABLED and self._over[self._rows(envs)].any():
            over = [row for row in self._row_list(envs) if self._over[row]]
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
        was_over = (
            self._over[self._layout.starts[env]] and self.autoreset_mode is AutoresetMode.NEXT_STEP
        )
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
        if self._layout.kind != "single":
            return self._join_rows(extras, envs)
        if not extras:
            return {}
        infos = {}
        for row, env in enumerate(envs):
            if found := extras.get(env):
                self._loose[env], infos[row] = found
        return join_infos(infos, len(envs))

    def _join_rows(self, extras: dict[int, Extras], envs: list[int]) -> Info:
        infos, start, starts = {}, 0, self._layout.starts
        for env in envs:
            if found := extras.get(env):
                infos.update({start + row: info for row, info in split_infos(found[1]).items()})
            start += starts[env + 1] - starts[env]
        joined = join_infos(infos, start)
        if self._layout.kind == "agents":
            joined["valid"] = copy_of(self._batch.valid, self._rows(envs))
            joined["_valid"] = np.ones(start, bool)
        return joined

    # Between envs and rows.

    def _rows(self, envs: list[int]) -> Rows:
        return slice(None) if envs == self._all else self._row_list(envs)

    def _row_list(self, envs: list[int]) -> list[int]:
        starts = self._layout.starts
        return [row for env in envs for row in range(starts[env], starts[env + 1])]

    def _envs_of(self, rows: list[int]) -> list[int]:
        starts = self._layout.starts
        envs = list(dict.fromkeys(bisect_right(starts, row) - 1 for row in rows))
        if self._row_list(envs) != rows:
            raise ValueError(
                "the rows of a vector env, or of one env's agents, go together and in order; "
                f"they start at {starts[:-1]}"
            )
        return envs

    def _user_count(self) -> int:
        """What the user has called envs: the rows of vector envs, but not those of agents."""
        return self.num_envs if self._layout.kind == "vector" else len(self._all)

    def _by_env(self, name: str, items: Sequence[Any]) -> Sequence[Any]:
        check_length(name, items, self._user_count())
        if self._layout.kind != "vector":
            return items
        return [list(items[self._layout.rows_of(env)]) for env in self._all]

    def _seeds(self, seed: Any) -> Sequence[Any]:
        if seed is None:
            return [None] * len(self._all)
        if np.ndim(seed) == 0:
            offsets = self._layout.starts if self._layout.kind == "vector" else self._all
            return [checked_seed(seed) + offset for offset in offsets]
        return self._by_env("seed", [None if each is None else checked_seed(each) for each in seed])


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


def _deadline(timeout: float | None) -> float:
    return time.monotonic() + seconds_or_inf("timeout", timeout)
