"""The workers of an EnvPool."""

import contextlib
import io
import os
import pickle
import random
import sys
from collections.abc import Callable
from copy import deepcopy
from functools import cached_property
from typing import Any, NamedTuple, NoReturn, TypeAlias

import gymnasium
import numpy as np
from gymnasium.vector import AutoresetMode

from oxcart import _core
from oxcart._envs.batch import Batch, Loose, Spaces, as_reward
from oxcart._envs.closing import close_env
from oxcart._envs.infos import Info
from oxcart._envs.registry import register_env_specs
from oxcart._envs.worker_loop import WorkerLoop
from oxcart._import_hook import after_torch_import
from oxcart._optional import imported_torch
from oxcart._processes.settings import Settings

Env: TypeAlias = gymnasium.Env[Any, Any]
# What a step or reset has beside its row of the batch. None, if that is nothing.
Extras: TypeAlias = tuple[Loose, Info] | None


class Setup(NamedTuple):
    worker: int
    num_envs: int
    makers: bytes  # A pickled dict, by env.
    registry: list[bytes]  # Gymnasium's specs, each pickled.
    settings: Settings
    autoreset: AutoresetMode
    spaces: Spaces | None  # Not known when the pool's first workers start.


class _Worker(WorkerLoop):
    """Each slot holds one env. A command with no note is a step."""

    def __init__(self, channel: _core.EnvWorkerChannel, setup: Setup) -> None:
        super().__init__(channel)
        self._setup = setup
        self._resets_at_once = setup.autoreset is AutoresetMode.SAME_STEP
        self._envs: dict[int, Env] = {}
        self._over: set[int] = set()  # Envs whose episode has ended.
        self._plain_steps: _core.PlainSteps | None = None
        if setup.spaces:
            self.use_spaces(0, setup.spaces)

    def describe(self, index: int) -> tuple[Spaces, dict[str, Any], str | None]:
        env = self._env(index)
        return Spaces(env.observation_space, env.action_space), env.metadata, env.render_mode

    def use_spaces(self, _: int, spaces: Spaces) -> None:
        self._batch = batch = Batch(spaces, self._setup.num_envs, self._channel)
        actions, observations = batch.actions.only_column(), batch.observations.only_column()
        if actions is not None and observations is not None:
            results = batch.rewards, batch.terminations, batch.truncations
            self._plain_steps = _core.PlainSteps(self._channel, actions, observations, *results)

    def reset(self, index: int, seed: int | None, options: dict[str, Any] | None) -> Extras:
        env = self._env(index)
        if seed is not None:
            _seed_globals(seed)
        observation, info = env.reset(seed=seed, options=options)
        self._over.discard(index)
        return self._record(index, observation, 0.0, False, False, info)

    def step(self, index: int, loose: Loose) -> Extras:
        if index in self._over:
            return self.reset(index, None, None)
        action = self._batch.actions.of_env(index, loose)
        return self._finish_step(index, self._envs[index].step(action))

    def restart(self, index: int, last: Loose, was_over: bool) -> Extras:
        """Makes a lost env anew, in place of its step."""
        with contextlib.suppress(Exception):
            self._envs.pop(index).close()
        self._channel.restart_clock()
        env, info = self._env(index), {"restarted": True}
        observation, first_info = env.reset()  # Every mode resets, to find an env that is broken.
        self._over.discard(index)
        if was_over:
            return self._record(index, observation, 0.0, False, False, first_info | info)
        observation = self._batch.observations.of_env(index, last)
        extras = self._end_episode(index, observation, 0.0, False, True, {})
        loose, others = extras or ({}, {})
        return loose, others | info

    def call(self, index: int, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        found = self._untimed_env(index).get_wrapper_attr(name)
        return found(*args, **kwargs) if callable(found) else found

    def set_attr(self, index: int, name: str, value: Any) -> None:
        self._untimed_env(index).set_wrapper_attr(name, value)

    def _next_command(self) -> tuple[int, bytes]:
        """Carries out plain steps until another command comes, and returns that."""
        while True:
            if self._plain_steps:
                index, note, stepped = self._plain_steps.run(self._envs, self._over)
            else:
                (index, note), stepped = self._channel.next(), ()
            if note:
                return index, note
            self._answer(self._finish_step(index, stepped[0]) if stepped else self.step(index, {}))

    def _close_env(self, index: int) -> bytes:
        return close_env(f"env {index}", self._envs.pop(index, None))

    def _finish_step(self, index: int, outcome: Any) -> Extras:
        observation, reward, terminated, truncated, info = outcome
        if terminated or truncated:
            return self._end_episode(index, observation, reward, terminated, truncated, info)
        return self._record(index, observation, reward, False, False, info)

    def _end_episode(
        self, index: int, observation: Any, reward: Any, terminated: Any, truncated: Any, info: Info
    ) -> Extras:
        if not self._resets_at_once:
            self._over.add(index)
            return self._record(index, observation, reward, terminated, truncated, info)
        final = deepcopy({"final_obs": observation, "final_info": info})  # `reset` may reuse them.
        observation, info = self._envs[index].reset()
        loose, info = self._record(index, observation, reward, terminated, truncated, info) or (
            {},
            {},
        )
        return loose, final | info

    def _record(
        self, index: int, observation: Any, reward: Any, terminated: Any, truncated: Any, info: Info
    ) -> Extras:
        batch = self._batch
        batch.rewards[index] = reward if isinstance(reward, float) else as_reward(reward)
        batch.terminations[index] = terminated
        batch.truncations[index] = truncated
        loose = batch.put_observation(index, observation)
        if not isinstance(info, dict):
            raise TypeError(f"info must be a dict, not {type(info).__name__}")
        return (loose, info) if loose or info else None

    def _env(self, index: int) -> Env:
        if index not in self._envs:
            self._channel.stop_clock()
            env = self._makers[index]()
            if not isinstance(env, gymnasium.Env):
                raise TypeError(f"make_env must return a gymnasium.Env, not {type(env).__name__}")
            self._envs[index] = env
            self._channel.restart_clock()
        return self._envs[index]

    def _untimed_env(self, index: int) -> Env:
        env = self._env(index)
        self._channel.stop_clock()
        return env

    @cached_property
    def _makers(self) -> dict[int, Callable[[], object]]:
        """They are loaded during a command, so that a failure can be its answer."""
        register_env_specs(self._setup.registry)
        makers: dict[int, Callable[[], object]] = pickle.loads(self._setup.makers)
        self._setup.settings.restore()  # After the imports, as in the parent.
        return makers


_torch_seed: int | None = None  # It is kept for an env that imports torch after it was set.


def _seed_globals(seed: int) -> None:
    """Seeds the global generators, with streams that differ from the env's own for that seed."""
    global _torch_seed
    (sequence,) = np.random.SeedSequence(seed).spawn(1)
    for_numpy, for_python, _torch_seed = sequence.generate_state(3).tolist()
    np.random.seed(for_numpy)
    random.seed(for_python)
    if imported_torch():
        _seed_torch()


def _seed_torch() -> None:
    if _torch_seed is not None:
        sys.modules["torch"].default_generator.manual_seed(_torch_seed)


def run_worker(channel_fd: int, pickled_setup: bytes) -> NoReturn:
    setup: Setup = pickle.loads(pickled_setup)
    channel = _core.EnvWorkerChannel(channel_fd, setup.worker)
    os.close(channel_fd)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(line_buffering=True)  # A worker may be killed.
    after_torch_import(_seed_torch)
    _Worker(channel, setup).serve()
