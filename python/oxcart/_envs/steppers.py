"""Resets and steps each kind of env, between the env and its rows of a batch."""

from abc import ABC, abstractmethod
from copy import deepcopy
from typing import Any, TypeAlias

import numpy as np
from gymnasium.vector import AutoresetMode

from oxcart import _core
from oxcart._envs.batch import Batch, Loose, as_reward
from oxcart._envs.host import EnvHost, seed_globals
from oxcart._envs.infos import Info, join_infos
from oxcart._envs.plan import Layout

# What a step or reset has beside its rows of the batch. None, if that is nothing. The info of an
# env with several rows is laid out as a vector env's is.
Extras: TypeAlias = tuple[Loose, Info] | None


class Stepper(ABC):
    def __init__(self, host: EnvHost, layout: Layout, batch: Batch) -> None:
        self.host, self.layout, self.batch = host, layout, batch
        self.over: set[int] = set()  # The envs whose next step is a reset.

    def reset(self, index: int, seed: Any, options: dict[str, Any] | None) -> Extras:
        env = self.host.env(index)
        if (first := seed[0] if isinstance(seed, list) else seed) is not None:
            seed_globals(first)
        observation, info = env.reset(seed=seed, options=options)
        self.over.discard(index)
        return self._record_reset(index, observation, info)

    def step(self, index: int, loose: Loose) -> Extras:
        return self.reset(index, None, None) if index in self.over else self._step(index, loose)

    @abstractmethod
    def restart(self, index: int, last: Loose, was_over: bool) -> Extras:
        """Makes a lost env anew, in place of its step. The batch still holds its last step."""

    def plain_steps(self, drops_infos: bool) -> _core.PlainSteps | None:
        """A quicker way to take most steps, if these envs have one."""
        return None

    def call(self, index: int, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        found = self._get(self._untimed_env(index), name)
        return found(*args, **kwargs) if callable(found) else found

    def set_attr(self, index: int, name: str, value: Any) -> None:
        setattr(self._untimed_env(index), name, value)

    @abstractmethod
    def _step(self, index: int, loose: Loose) -> Extras: ...

    @abstractmethod
    def _record_reset(self, index: int, observation: Any, info: Any) -> Extras: ...

    def _get(self, env: Any, name: str) -> Any:
        return getattr(env, name)

    def _untimed_env(self, index: int) -> Any:
        env = self.host.env(index)
        self.host.channel.stop_clock()
        return env

    def _clear(self, rows: slice) -> None:
        batch = self.batch
        batch.rewards[rows] = batch.terminations[rows] = batch.truncations[rows] = False

    def _truncate(self, index: int, running: Any) -> Extras:
        """For an env of several rows. They keep their observations, and reset at the next step."""
        self.host.remake(index).reset()  # To find an env that is broken.
        rows = self.layout.rows_of(index)
        self._clear(rows)
        self.batch.truncations[rows] = running
        self.batch.first[rows] = False
        self.over.add(index)
        restarted = np.ones(rows.stop - rows.start, bool)
        return {}, {"restarted": restarted, "_restarted": restarted}


class SingleStepper(Stepper):
    """An env's index is its row."""

    def restart(self, index: int, last: Loose, was_over: bool) -> Extras:
        info = {"restarted": True}
        observation, first_info = self.host.remake(index).reset()  # To find an env that is broken.
        self.over.discard(index)
        if was_over:
            return self._record_reset(index, observation, first_info | info)
        observation = self.batch.observations.of_env(index, last)
        extras = self._end_episode(index, observation, 0.0, False, True, {})
        loose, others = extras or ({}, {})
        return loose, others | info

    def set_attr(self, index: int, name: str, value: Any) -> None:
        self._untimed_env(index).set_wrapper_attr(name, value)

    def plain_steps(self, drops_infos: bool) -> _core.PlainSteps | None:
        batch, host = self.batch, self.host
        if batch.actions.only_column() is None or batch.observations.only_column() is None:
            return None
        resets = host.setup.autoreset is not AutoresetMode.SAME_STEP
        return _core.PlainSteps(
            host.channel, batch.steps, host.envs, self.over, resets, drops_infos
        )

    def finish(self, index: int, verb: str, outcome: Any) -> Extras:
        """Records what the env's "step" or "reset" gave."""
        if verb == "reset":
            observation, info = outcome
            return self._record_reset(index, observation, info)
        observation, reward, terminated, truncated, info = outcome
        if terminated or truncated:
            return self._end_episode(index, observation, reward, terminated, truncated, info)
        return self._record(index, observation, reward, False, False, info)

    def _step(self, index: int, loose: Loose) -> Extras:
        action = self.batch.actions.of_env(index, loose)
        return self.finish(index, "step", self.host.envs[index].step(action))

    def _get(self, env: Any, name: str) -> Any:
        return env.get_wrapper_attr(name)

    def _end_episode(
        self, index: int, observation: Any, reward: Any, terminated: Any, truncated: Any, info: Info
    ) -> Extras:
        if self.host.setup.autoreset is not AutoresetMode.SAME_STEP:
            self.over.add(index)
            return self._record(index, observation, reward, terminated, truncated, info)
        final = deepcopy({"final_obs": observation, "final_info": info})  # `reset` may reuse them.
        observation, info = self.host.envs[index].reset()
        extras = self._record(index, observation, reward, terminated, truncated, info)
        loose, info = extras or ({}, {})
        return loose, final | info

    def _record_reset(self, index: int, observation: Any, info: Any) -> Extras:
        return self._record(index, observation, 0.0, False, False, info)

    def _record(
        self, index: int, observation: Any, reward: Any, terminated: Any, truncated: Any, info: Info
    ) -> Extras:
        batch = self.batch
        batch.rewards[index] = reward if isinstance(reward, float) else as_reward(reward)
        batch.terminations[index] = terminated
        batch.truncations[index] = truncated
        return _extras(batch.put_observation(index, observation), info)


class VectorStepper(Stepper):
    """A vector env resets its own rows, so it is `over` only after a restart."""

    def restart(self, index: int, last: Loose, was_over: bool) -> Extras:
        return self._truncate(index, True)

    def call(self, index: int, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Returns a result for each row."""
        env = self._untimed_env(index)
        if hasattr(env.unwrapped, "call"):
            return env.unwrapped.call(name, *args, **kwargs)
        result = super().call(index, name, args, kwargs)
        return result if name == "render" and result is not None else [result] * env.num_envs

    def set_attr(self, index: int, name: str, value: Any) -> None:
        """Takes a value for each row."""
        env = self._untimed_env(index).unwrapped
        if hasattr(env, "set_attr"):
            env.set_attr(name, value)
        elif all(_is_same(each, value[0]) for each in value):
            setattr(env, name, value[0])
        else:
            raise ValueError(f"a {type(env).__name__} has one {name} for all its envs")

    def _step(self, index: int, loose: Loose) -> Extras:
        batch, rows = self.batch, self.layout.rows_of(index)
        observations, *results, info = self.host.envs[index].step(batch.actions.of_env(rows, {}))
        columns = batch.rewards, batch.terminations, batch.truncations
        for name, column, result in zip(_RESULTS, columns, results, strict=True):
            if (shape := np.shape(result)) != column[rows].shape:
                raise ValueError(f"the {name} must have shape {column[rows].shape}, not {shape}")
            column[rows] = result
        return _extras(batch.put_observation(rows, observations), info)

    def _get(self, env: Any, name: str) -> Any:
        return getattr(env if hasattr(env, name) else env.unwrapped, name)

    def _record_reset(self, index: int, observation: Any, info: Any) -> Extras:
        rows = self.layout.rows_of(index)
        self._clear(rows)
        return _extras(self.batch.put_observation(rows, observation), info)


class AgentStepper(Stepper):
    """Each possible agent has a row. The env resets on the step after its last agent has gone."""

    def restart(self, index: int, last: Loose, was_over: bool) -> Extras:
        batch, rows = self.batch, self.layout.rows_of(index)
        has_ended = batch.terminations[rows] | batch.truncations[rows]
        batch.valid[rows] = (batch.valid[rows] | batch.first[rows]) & ~has_ended
        return self._truncate(index, batch.valid[rows])

    def _step(self, index: int, loose: Loose) -> Extras:
        batch, env, row_of = self.batch, self.host.envs[index], self._rows_by_agent(index)
        acting = list(env.agents)
        actions = {agent: batch.actions.of_env(row_of[agent], {}) for agent in acting}
        observations, rewards, terminations, truncations, infos = env.step(actions)
        extras = self._record(index, observations, infos, acting)
        for agent in acting:
            row, has_terminated = row_of[agent], terminations.get(agent, False)
            has_vanished = agent not in env.agents and not has_terminated
            batch.rewards[row] = as_reward(rewards.get(agent, 0.0))
            batch.terminations[row] = has_terminated
            batch.truncations[row] = truncations.get(agent, False) or has_vanished
        return extras

    def _record_reset(self, index: int, observation: Any, info: Any) -> Extras:
        return self._record(index, observation, info, [])

    def _record(self, index: int, observations: Any, infos: Any, acting: list[Any]) -> Extras:
        batch, rows, row_of = self.batch, self.layout.rows_of(index), self._rows_by_agent(index)
        present = self.host.envs[index].agents
        self._clear(rows)
        for agent, row in row_of.items():
            batch.valid[row] = agent in acting
            batch.first[row] = agent in present and agent not in acting
            if agent in present or (agent in acting and agent in observations):
                batch.put_observation(row, observations[agent])
            else:
                for column in batch.observations.columns():
                    column[row] = 0
        if not present:
            self.over.add(index)
        own = {row - rows.start: infos[agent] for agent, row in row_of.items() if infos.get(agent)}
        return _extras({}, join_infos(own, len(row_of)))

    def _rows_by_agent(self, index: int) -> dict[Any, int]:
        agents = self.host.envs[index].possible_agents
        return {agent: row for row, agent in enumerate(agents, self.layout.starts[index])}


_RESULTS = "rewards", "terminations", "truncations"
_STEPPERS: dict[str, type[Stepper]] = {
    "single": SingleStepper,
    "vector": VectorStepper,
    "agents": AgentStepper,
}


def make_stepper(host: EnvHost, layout: Layout, batch: Batch) -> Stepper:
    return _STEPPERS[layout.kind](host, layout, batch)


def _is_same(one: object, other: object) -> bool:
    """Pickle keeps the identity of any object but a number."""
    return one is other or (isinstance(one, int | float | np.number) and bool(one == other))


def _extras(loose: Loose, info: Info) -> Extras:
    if not isinstance(info, dict):
        raise TypeError(f"info must be a dict, not {type(info).__name__}")
    return (loose, info) if loose or info else None
