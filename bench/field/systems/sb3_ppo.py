"""Stable-Baselines3's PPO. For envs this cheap, its docs advise DummyVecEnv over processes."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import gymnasium
from gymnasium.wrappers import TransformObservation, TransformReward
from stable_baselines3 import PPO
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import DummyVecEnv
from torch import nn

from bench.envs import COUNTS, make_env
from bench.experience import LENGTH, WIDTH
from bench.field import training
from bench.field.roster import Runner
from examples import ppo


def _batches(workload: str) -> Iterator[int]:
    envs = DummyVecEnv([partial(make_env, workload)] * COUNTS[workload])
    shape = {"net_arch": {"pi": [WIDTH, WIDTH], "vf": []}, "activation_fn": nn.ReLU}
    model = PPO("MlpPolicy", envs, n_steps=LENGTH, policy_kwargs=shape, device="cpu")
    _, callback = model._setup_learn(0)
    while model.collect_rollouts(envs, callback, model.rollout_buffer, LENGTH):
        yield envs.num_envs * LENGTH


def _learn(envs: Any, frames: int, budget: float, **settings: Any) -> float:
    progress = training.Progress(budget)

    def go_on(variables: dict[str, Any], _: object) -> bool:
        ended = (info["episode"] for info in variables["infos"] if "episode" in info)
        return not progress.is_over(episode["r"] for episode in ended)

    PPO("MlpPolicy", envs, seed=training.seed(), device="cpu", **settings).learn(frames, go_on)
    return progress.seconds


def _as_published(workload: str, budget: float) -> float:
    if workload != "learn":
        return training.seconds_per_step(_batches(workload), budget)
    return _learn(
        make_vec_env("CartPole-v1", 8),
        100_000,
        budget,
        n_steps=32,
        batch_size=256,
        n_epochs=20,
        gamma=0.98,
        gae_lambda=0.8,
        learning_rate=lambda left: 0.001 * left,
        clip_range=lambda left: 0.2 * left,
    )


def _as_the_example(workload: str, budget: float) -> float:
    def scaled(env: gymnasium.Env[Any, Any]) -> gymnasium.Env[Any, Any]:
        env = TransformObservation(env, lambda obs: obs * ppo.OBS_SCALE, None)
        return TransformReward(env, lambda reward: float(reward) / ppo.VALUE_SCALE)

    return _learn(
        make_vec_env("CartPole-v1", ppo.ENVS, wrapper_class=scaled),
        10_000_000,
        budget,
        n_steps=ppo.LENGTH,
        batch_size=ppo.ENVS * ppo.LENGTH,
        n_epochs=ppo.EPOCHS,
        learning_rate=ppo.LEARNING_RATE,
        vf_coef=1,
        policy_kwargs={"net_arch": [ppo.WIDTH]},
    )


def published() -> Runner:
    return _as_published


def retuned() -> Runner:
    return _as_the_example
