"""Makes envs whose observations are vectors, or images with their channels first."""

import importlib
from typing import Any, TypeAlias

import gymnasium
import numpy as np
from gymnasium import spaces, wrappers

Env: TypeAlias = gymnasium.Env[Any, Any]


def is_atari(name: str) -> bool:
    return name.startswith("ALE/")


def make_env(name: str) -> Env:
    if is_atari(name):
        return _make_atari(name)
    if name.startswith("MinAtar/") and name not in gymnasium.registry:
        importlib.import_module("minatar.gym").register_envs()
    env = gymnasium.make(name)
    if not isinstance(env.action_space, spaces.Discrete) or env.action_space.start != 0:
        raise ValueError(f"{name} needs discrete actions from 0, but has {env.action_space}")
    seen = env.observation_space
    if not isinstance(seen, spaces.Box) or len(seen.shape) != 3:
        return wrappers.FlattenObservation(env)
    low, high = (np.moveaxis(bound, 2, 0) for bound in (seen.low, seen.high))
    image = spaces.Box(low, high, dtype=seen.dtype.type)
    return wrappers.TransformObservation(env, lambda pixels: np.moveaxis(pixels, 2, 0), image)


def _make_atari(name: str) -> Env:
    """Sticky actions, up to 30 no-ops, 4 frames a step, and the last 4 steps in grey at 84 x 84."""
    importlib.import_module("ale_py")
    env = wrappers.AtariPreprocessing(gymnasium.make(name, frameskip=1))
    return wrappers.FrameStackObservation(env, 4)
