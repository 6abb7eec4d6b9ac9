"""PPO on CartPole, until the last 100 episodes have a mean return of 475."""

import argparse
import time
from collections import deque
from statistics import fmean
from typing import Any

import gymnasium
import numpy as np
import torch
from gymnasium.wrappers.vector import TransformObservation
from torch import Tensor, nn

import oxcart

ENVS, LENGTH, WIDTH, EPOCHS, CLIP, LEARNING_RATE = 64, 32, 32, 4, 0.2, 0.01
# A small network learns sooner if its inputs and outputs are near 1.
OBS_SCALE = np.array([2, 1, 30, 1], np.float32)  # Position, velocity, angle, angular velocity
VALUE_SCALE = 20


class Agent(nn.Module):
    def __init__(self, inputs: int = 4) -> None:
        super().__init__()
        self.actor = nn.Sequential(nn.Linear(inputs, WIDTH), nn.Tanh(), nn.Linear(WIDTH, 2))
        self.critic = nn.Sequential(nn.Linear(inputs, WIDTH), nn.Tanh(), nn.Linear(WIDTH, 1))

    def act(self, features: Tensor) -> dict[str, Tensor]:
        log_probs = self.actor(features).log_softmax(-1)
        action = log_probs.exp().multinomial(1)
        return {"action": action[:, 0], "log_prob": log_probs.gather(1, action)[:, 0]}

    def features(self, unroll: dict[str, Tensor]) -> Tensor:
        return unroll["obs"]


class RecurrentAgent(Agent):
    def __init__(self) -> None:
        super().__init__(WIDTH)
        self.gru = nn.GRUCell(4, WIDTH)

    def step(self, state: Tensor, obs: Tensor) -> tuple[Tensor, dict[str, Tensor]]:
        state = self.gru(obs, state)
        return state, self.act(state)

    def features(self, unroll: dict[str, Tensor]) -> Tensor:
        """Computes the rollout's states again, now with gradients."""
        states = [unroll["state"][0]]
        for obs, first in zip(unroll["obs"], unroll["first"], strict=True):
            states.append(self.gru(obs, states[-1].masked_fill(first[:, None], 0)))
        return torch.stack(states[1:])


def learn(agent: Agent, optimizer: torch.optim.Optimizer, unroll: dict[str, Tensor]) -> None:
    valid = unroll["valid"]
    for epoch in range(EPOCHS):
        features = agent.features(unroll)
        values = agent.critic(features)[..., 0] * VALUE_SCALE
        if epoch == 0:
            advantages, targets = oxcart.advantages(unroll, values, gamma=0.99, lam=0.95)
            advantages = (advantages - advantages[valid].mean()) / (advantages[valid].std() + 1e-8)
        log_probs = agent.actor(features[:-1]).log_softmax(-1)
        log_prob = log_probs.gather(2, unroll["action"][..., None])[..., 0]
        ratio = (log_prob - unroll["log_prob"]).exp()
        gain = torch.min(ratio * advantages, ratio.clamp(1 - CLIP, 1 + CLIP) * advantages)
        loss = ((values[:-1] - targets) / VALUE_SCALE).square() - gain
        optimizer.zero_grad()
        torch.autograd.backward(loss[valid].mean())
        nn.utils.clip_grad_norm_(agent.parameters(), 0.5)
        optimizer.step()


def train(recurrent: bool, seed: int, goal: float = 475, max_frames: int = 1_000_000) -> Agent:
    torch.manual_seed(seed)
    agent = RecurrentAgent() if recurrent else Agent()
    optimizer = torch.optim.Adam(agent.parameters(), LEARNING_RATE, fused=True)
    scale = OBS_SCALE * np.array([1, 0, 1, 0], np.float32) if recurrent else OBS_SCALE

    def make_envs(count: int) -> Any:
        return TransformObservation(gymnasium.make_vec("CartPole-v1", count), lambda x: x * scale)

    returns = deque([0.0] * 100, maxlen=100)
    frames, start = 0, time.perf_counter()
    with oxcart.Rollout(
        make_envs,
        ENVS,
        agent.step if isinstance(agent, RecurrentAgent) else agent.act,
        length=LENGTH,
        state=torch.zeros(WIDTH) if recurrent else None,
        vectorized=True,
        num_workers=1,  # These envs cost less than the policy.
        seed=seed,
    ) as rollout:
        for unroll in rollout:
            frames += ENVS * LENGTH
            returns += unroll["episode_return"][unroll["terminated"] | unroll["truncated"]].tolist()
            seconds = time.perf_counter() - start
            print(f"{frames} frames, {seconds:.2f} s, mean return {fmean(returns):.1f}")
            if fmean(returns) >= goal:
                break
            if frames >= max_frames:
                raise SystemExit(f"The mean return did not reach {goal}.")
            learn(agent, optimizer, unroll)
    return agent


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--recurrent", action="store_true", help="hide the velocities; use a GRU")
    parser.add_argument("--seed", type=int, default=0)
    torch.set_num_threads(1)
    train(**vars(parser.parse_args()))
