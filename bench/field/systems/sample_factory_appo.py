"""Sample Factory's sampler, and its APPO."""

import tempfile
from typing import Any

import gymnasium
from sample_factory.algo.sampling.simplified_sampling_api import SyncSamplingAPI
from sample_factory.algo.utils.env_info import extract_env_info
from sample_factory.algo.utils.make_env import make_env_func_batched
from sample_factory.algo.utils.rl_utils import samples_per_trajectory
from sample_factory.cfg.arguments import parse_full_cfg, parse_sf_args
from sample_factory.envs.env_utils import register_env
from sample_factory.train import make_runner

from bench.envs import COUNTS, make_env, make_envs
from bench.experience import LENGTH, WIDTH, WORKERS
from bench.field import training
from bench.field.roster import Runner

_SPLITS = 2  # A worker steps one half of its envs while the other waits for actions.


class _AsAgents(gymnasium.Env[Any, Any]):
    """Its batched sampling takes a vector env as one env with many agents."""

    def __init__(self, workload: str, *_: object, **options: object) -> None:
        self.num_agents = COUNTS[workload] // WORKERS // _SPLITS
        self._envs = make_envs(workload, self.num_agents)
        self.observation_space = self._envs.single_observation_space
        self.action_space = self._envs.single_action_space

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        return self._envs.reset(seed=seed)

    def step(self, action: Any) -> Any:
        *arrays, _ = self._envs.step(action)
        return *arrays, {}


def _one_env(*_: object, **options: object) -> Any:
    return make_env("cartpole")


def _config(env: str, flags: str) -> Any:
    argv = [f"--env={env}", f"--train_dir={tempfile.mkdtemp()}", f"--seed={training.seed()}"]
    argv += f"--device=cpu --num_workers={WORKERS} --use_rnn=False --recurrence=1 {flags}".split()
    return parse_full_cfg(parse_sf_args(argv)[0], argv)


def _collect(workload: str, budget: float) -> float:
    register_env(workload, _AsAgents)
    config = _config(
        workload,
        f"--batched_sampling=True --num_envs_per_worker={_SPLITS} --rollout={LENGTH} "
        f"--encoder_mlp_layers {WIDTH} {WIDTH} --nonlinearity=relu --normalize_input=False",
    )
    sampler = SyncSamplingAPI(config, extract_env_info(make_env_func_batched(config, None), config))
    sampler.start()
    batches = map(samples_per_trajectory, iter(sampler.get_trajectories_sync, None))
    seconds = training.seconds_per_step(batches, budget)
    sampler.stop()
    return seconds


def _learn(budget: float) -> float:
    """The flags are those of its example for CartPole."""
    register_env("CartPole-v1", _one_env)
    flags = "--num_envs_per_worker=20 --policy_workers_per_policy=2 --with_vtrace=False"
    config, runner = make_runner(
        _config("CartPole-v1", f"{flags} --batch_size=512 --reward_scale=0.1")
    )
    progress = training.Progress(budget)

    def on_episode(_: object, message: Any, policy: int) -> None:
        if progress.is_over([message["episodic"]["len"]]):  # Each step's reward is 1.
            config.train_for_env_steps = 0

    runner.register_episodic_stats_handler(on_episode)
    assert runner.init() == 0
    assert runner.run() == 0
    return progress.seconds


def start() -> Runner:
    return lambda name, budget: _learn(budget) if name == "learn" else _collect(name, budget)
