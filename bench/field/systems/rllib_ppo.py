"""RLlib's PPO, with an env runner for each core."""

import itertools
from typing import Any

from ray.rllib.algorithms.ppo import PPOConfig
from ray.rllib.core.rl_module.default_model_config import DefaultModelConfig
from ray.rllib.execution.rollout_ops import synchronous_parallel_sample

from bench.envs import COUNTS
from bench.experience import LENGTH, WIDTH, WORKERS
from bench.field import training
from bench.field.roster import Runner
from bench.field.systems import ray_cluster


def _config(envs_per_runner: int, **model: Any) -> Any:
    config = PPOConfig().environment("CartPole-v1").debugging(seed=training.seed())
    config.env_runners(num_env_runners=WORKERS, num_envs_per_env_runner=envs_per_runner)
    return config.rl_module(model_config=DefaultModelConfig(vf_share_layers=True, **model))


def _collect(workload: str, budget: float) -> float:
    count = COUNTS[workload]
    config = _config(count // WORKERS, fcnet_hiddens=[WIDTH, WIDTH], fcnet_activation="relu")
    algorithm = config.training(train_batch_size_per_learner=count * LENGTH).build_algo()

    def sample() -> int:
        """What PPO's own training step calls."""
        runners = algorithm.env_runner_group
        episodes = synchronous_parallel_sample(worker_set=runners, _uses_new_env_runners=True)
        return sum(map(len, episodes))

    seconds = training.seconds_per_step((sample() for _ in itertools.count()), budget)
    algorithm.stop()
    return seconds


def _learn(budget: float) -> float:
    """The settings are those of its tuned example for CartPole."""
    config = _config(16, fcnet_hiddens=[32], fcnet_activation="linear")
    algorithm = config.training(lr=0.0003, num_epochs=6, vf_loss_coeff=0.01).build_algo()
    progress = training.Progress(budget)
    # It reports only the mean, which is also of 100 episodes.
    while not progress.is_over(
        [algorithm.train()["env_runners"].get("episode_return_mean", 0)] * training.EPISODES
    ):
        pass
    algorithm.stop()
    return progress.seconds


def start() -> Runner:
    ray_cluster.make_home()
    ray_cluster.start()
    return lambda name, budget: _learn(budget) if name == "learn" else _collect(name, budget)
