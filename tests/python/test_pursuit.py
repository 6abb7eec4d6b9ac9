"""The Pursuit example learns. Its policy then plays in plain PettingZoo, with no Rollout."""

import runpy
from pathlib import Path

import numpy as np
import torch

EXAMPLE = Path(__file__).parents[2] / "examples/pursuit.py"


def catches(env, policy):
    """By all the pursuers, in five episodes."""
    total = 0
    for seed in range(1000, 1005):
        obs, _ = env.reset(seed=seed)
        while env.agents:
            actions = policy(torch.tensor(np.stack([obs[agent] for agent in env.agents])))
            obs, rewards, *_ = env.step(dict(zip(env.agents, actions.tolist(), strict=True)))
            total += sum(rewards.values())
    return total


def test_the_shared_policy_beats_a_random_one():
    pursuit = runpy.run_path(str(EXAMPLE))
    env = pursuit["make_env"]()
    with torch.random.fork_rng([]):
        agent = pursuit["train"](seed=0, unrolls=20)
        assert catches(env, agent) > 1.5 * catches(env, pursuit["at_random"]) > 0
