"""The PPO example learns. Each agent then plays in plain Gymnasium, with no Rollout."""

import runpy
from pathlib import Path

import gymnasium
import numpy as np
import pytest
import torch

EXAMPLE = Path(__file__).parents[2] / "examples/ppo.py"


@pytest.fixture
def ppo():
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    with torch.random.fork_rng([]):
        yield runpy.run_path(str(EXAMPLE))
    torch.set_num_threads(threads)


@torch.no_grad()
def mean_return(step, state, scale):
    """Of the first episode in each of 32 envs."""
    envs = gymnasium.make_vec("CartPole-v1", 32)
    obs, _ = envs.reset(seed=1000)
    returns, running = np.zeros(32), np.ones(32, bool)
    while running.any():
        state, output = step(state, torch.tensor(obs * scale, dtype=torch.float32))
        obs, reward, terminated, truncated, _ = envs.step(output["action"].numpy())
        returns += reward * running
        running &= ~(terminated | truncated)
    return returns.mean()


def test_it_solves_cartpole(ppo):
    agent = ppo["train"](recurrent=False, seed=0, max_frames=300_000)
    assert mean_return(lambda _, obs: (None, agent.act(obs)), None, ppo["OBS_SCALE"]) > 400


def test_the_recurrent_agent_learns_to_use_its_memory(ppo):
    agent = ppo["train"](recurrent=True, seed=0, goal=120, max_frames=100_000)
    initial, scale = torch.zeros(32, ppo["WIDTH"]), ppo["OBS_SCALE"] * [1, 0, 1, 0]
    assert mean_return(agent.step, initial, scale) > 100
    assert mean_return(lambda _, obs: agent.step(initial, obs), None, scale) < 60


def test_it_fails_if_it_runs_out_of_frames(ppo):
    with pytest.raises(SystemExit, match="did not reach 475"):
        ppo["train"](recurrent=False, seed=0, max_frames=1)
