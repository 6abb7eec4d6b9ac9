"""The model, and how it learns from a batch of unrolls."""

import numpy as np
import torch
from torch import nn

from oxcart._demo.vtrace import vtrace

DISCOUNT = 0.99
REWARD_SCALE = 0.05
ENTROPY_WEIGHT = 0.002
LEARNING_RATE = 2e-3


def mlp(outputs: int) -> nn.Module:
    return nn.Sequential(
        nn.Linear(4, 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, outputs)
    )


class Agent(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.policy, self.value = mlp(2), mlp(1)
        self.optimizer = torch.optim.Adam(self.parameters(), LEARNING_RATE)

    def act(self, obs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """It may run during an update: V-trace needs only the probability that was really used."""
        log_probs = self.policy(torch.from_numpy(obs)).log_softmax(-1)
        action = log_probs.exp().multinomial(1)
        return action[:, 0].numpy(), log_probs.gather(1, action)[:, 0].numpy()

    def learn(self, unrolls: dict[str, np.ndarray]) -> None:
        batch = {key: torch.from_numpy(array) for key, array in unrolls.items()}
        log_probs = self.policy(batch["obs"]).log_softmax(-1)
        log_prob = log_probs.gather(-1, batch["action"][..., None])[..., 0]
        entropy = -(log_probs.exp() * log_probs).sum(-1)
        values = self.value(torch.cat([batch["obs"], batch["last_obs"]]))[..., 0]
        targets, advantages = vtrace(
            ratios=(log_prob - batch["log_prob"]).exp() * ~batch["is_reset"],
            rewards=batch["reward"].float() * REWARD_SCALE,
            discounts=DISCOUNT * ~batch["failed"],
            values=values[:-1],
            bootstrap=values[-1],
        )
        gain = log_prob * advantages + ENTROPY_WEIGHT * entropy
        loss = 0.5 * (values[:-1] - targets).square() - gain
        self.optimizer.zero_grad()
        loss.mean().backward()
        nn.utils.clip_grad_norm_(self.parameters(), 1.0)
        self.optimizer.step()
