"""The envs of one worker: it makes, describes and closes them."""

import contextlib
import io
import os
import pickle
import random
import sys
from collections.abc import Callable
from functools import cached_property
from typing import Any

import gymnasium
import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv

from oxcart import _core
from oxcart._envs.batch import Spaces
from oxcart._envs.closing import close_env
from oxcart._envs.plan import Description, Setup
from oxcart._envs.registry import register_env_specs
from oxcart._import_hook import after_torch_import
from oxcart._optional import imported_torch


class EnvHost:
    def __init__(self, channel_fd: int, setup: Setup) -> None:
        self.channel = _core.EnvWorkerChannel(channel_fd, setup.worker)
        self.setup = setup
        self.envs: dict[int, Any] = {}
        os.close(channel_fd)
        if isinstance(sys.stdout, io.TextIOWrapper):
            sys.stdout.reconfigure(line_buffering=True)  # A worker may be killed.
        after_torch_import(_seed_torch)

    def env(self, index: int) -> Any:
        """Makes it if need be, which `step_timeout` does not count."""
        if index not in self.envs:
            self.channel.stop_clock()
            env = self._makers[index]()
            self._check_kind(env)
            self.envs[index] = env
            self.channel.restart_clock()
        return self.envs[index]

    def remake(self, index: int) -> Any:
        with contextlib.suppress(Exception):
            self.envs.pop(index).close()
        self.channel.restart_clock()
        return self.env(index)

    def close(self, index: int) -> bytes:
        return close_env(f"env {index}", self.envs.pop(index, None))

    def describe(self, index: int) -> Description:
        env = self.env(index)
        shown = getattr(env, "metadata", {}), getattr(env, "render_mode", None)
        if self.setup.sizes:
            self._check_vector(env, self.setup.sizes[index])
            spaces = Spaces(env.single_observation_space, env.single_action_space)
            return Description("vector", env.num_envs, spaces, *shown)
        if isinstance(env, gymnasium.Env):
            return Description("single", 1, Spaces(env.observation_space, env.action_space), *shown)
        if self.setup.autoreset is not AutoresetMode.NEXT_STEP:
            raise ValueError('an env with agents needs autoreset="next_step"')
        return Description("agents", len(env.possible_agents), _spaces_of_agents(env), *shown)

    def _check_kind(self, env: object) -> None:
        name = type(env).__name__
        if self.setup.sizes:
            if not isinstance(env, VectorEnv):
                raise TypeError(f"with vectorized, make_env(n) must return a VectorEnv, not {name}")
        elif isinstance(env, VectorEnv):
            raise TypeError(f"make_env has returned a {name}; pass vectorized=True for make_env(n)")
        elif not isinstance(env, gymnasium.Env) and not _is_parallel_env(env):
            raise TypeError(
                f"make_env must return a gymnasium.Env or a PettingZoo ParallelEnv, not {name}"
            )

    def _check_vector(self, env: VectorEnv[Any, Any, Any], size: int) -> None:
        if env.num_envs != size:
            raise ValueError(f"make_env({size}) has returned a vector of {env.num_envs} envs")
        mode = AutoresetMode(env.metadata.get("autoreset_mode", AutoresetMode.NEXT_STEP))
        if mode is not self.setup.autoreset:
            raise ValueError(f"the vector env has {mode}, but needs {self.setup.autoreset} here")

    @cached_property
    def _makers(self) -> dict[int, Callable[[], object]]:
        """They are loaded during a command, so that a failure can be its answer."""
        register_env_specs(self.setup.registry)
        makers: dict[int, Callable[[], object]] = pickle.loads(self.setup.makers)
        self.setup.settings.restore()  # After the imports, as in the parent.
        return makers


def _is_parallel_env(env: object) -> bool:
    pettingzoo = sys.modules.get("pettingzoo")
    return pettingzoo is not None and isinstance(env, pettingzoo.ParallelEnv)


def _spaces_of_agents(env: Any) -> Spaces:
    first, *others = env.possible_agents
    spaces = Spaces(env.observation_space(first), env.action_space(first))
    for agent in others:
        its = env.observation_space(agent), env.action_space(agent)
        for name, space, own in zip(Spaces._fields, spaces, its, strict=True):
            if own != space:
                raise ValueError(
                    f"agent {agent!r} has the {name} space {own}, but {first!r} {space}"
                )
    return spaces


_torch_seed: int | None = None  # It is kept for an env that imports torch after it was set.


def seed_globals(seed: int) -> None:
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
