"""One policy, shared by eight pursuers, learns to catch the evaders of PettingZoo's Pursuit.

It needs `pip install pettingzoo pygame-ce`.
"""

import argparse
from itertools import islice
from typing import Any

import pettingzoo
import torch
from torch import Tensor, nn
from torch.distributions import Categorical

import oxcart

ENVS, LENGTH, SIGHT, MOVES, EPISODE = 2, 8, 3, 5, 10


def make_env() -> Any:
    """A pursuer catches an evader by stepping on it, and has the reward to itself."""
    rules = {"surround": False, "n_catch": 1, "obs_range": SIGHT, "max_cycles": EPISODE}
    rewards = {"catch_reward": 1, "tag_reward": 0, "urgency_reward": 0, "shared_reward": False}
    return pettingzoo.make("parallel", "sisl/pursuit", **rules, **rewards)


class Agent(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.actor = nn.Linear(SIGHT * SIGHT, MOVES, bias=False)
        self.critic = nn.Linear(SIGHT * SIGHT, 1)

    def forward(self, obs: Tensor) -> Any:
        return self.choices(obs).sample()

    def choices(self, obs: Tensor) -> Any:
        return Categorical(logits=self.actor(evaders(obs)))


def evaders(obs: Tensor) -> Tensor:
    """The other two channels show walls and pursuers."""
    return obs[..., 2].flatten(-2)


def train(seed: int, unrolls: int = 40) -> Agent:
    torch.manual_seed(seed)
    agent = Agent()
    optimizer = torch.optim.Adam(agent.parameters(), lr=0.1)
    # Each pursuer of each env is a row, so the training is that of a single agent.
    with oxcart.Rollout(make_env, ENVS, agent, length=LENGTH, seed=seed, num_workers=2) as rollout:
        for unroll in islice(rollout, unrolls):
            values = agent.critic(evaders(unroll["obs"]))[..., 0]
            advantages, targets = oxcart.advantages(unroll, values, gamma=0.5, lam=0.5)
            log_probs = agent.choices(unroll["obs"][:-1]).log_prob(unroll["action"])
            loss = (values[:-1] - targets).square() - log_probs * advantages
            optimizer.zero_grad()
            loss[unroll["valid"]].mean().backward()
            optimizer.step()
    return agent


def catches(policy: Any, episodes: int = 20) -> float:
    """The mean return of a pursuer, in that many episodes of each env."""
    length = episodes * (EPISODE + 1)
    with oxcart.Rollout(make_env, ENVS, policy, length=length, seed=1000, num_workers=2) as rollout:
        unroll = next(rollout)
    return float(unroll["episode_return"][unroll["terminated"] | unroll["truncated"]].mean())


def at_random(obs: Tensor) -> Tensor:
    return torch.randint(MOVES, [len(obs)])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    torch.set_num_threads(1)
    trained = catches(train(parser.parse_args().seed))
    print(f"A pursuer catches {trained:.2f} an episode, and {catches(at_random):.2f} at random.")
