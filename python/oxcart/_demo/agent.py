"""The model, and how it learns from a batch of unrolls."""

import torch
from torch import Tensor, nn

import oxcart

# A small network learns more steadily if its inputs and outputs are near 1.
OBS_SCALE = torch.tensor([1.0, 1.0, 15.0, 1.0])
VALUE_SCALE = 20
LAMBDA = 0.95
POLICY_RATE, VALUE_RATE = 2e-3, 1e-2


def mlp(outputs: int) -> nn.Module:
    return nn.Sequential(nn.Linear(4, 64), nn.Tanh(), nn.Linear(64, outputs))


def snapshot(policy: nn.Module) -> nn.Module:
    # Not `copy.deepcopy`, which has a bare `except` that can swallow a Ctrl-C.
    copy = mlp(2)
    copy.load_state_dict(policy.state_dict())
    return copy


class Agent:
    def __init__(self) -> None:
        self.policy, self.value = mlp(2), mlp(1)
        self.optimizer = torch.optim.Adam(self.policy.parameters(), POLICY_RATE, fused=True)
        self.optimizer.add_param_group({"params": self.value.parameters(), "lr": VALUE_RATE})
        self.served = snapshot(self.policy)  # `act` runs while the optimizer writes the original.

    def act(self, obs: Tensor) -> dict[str, Tensor]:
        log_probs = self.served(obs * OBS_SCALE).log_softmax(-1)
        action = log_probs.exp().multinomial(1)
        return {"action": action[:, 0], "log_prob": log_probs.gather(1, action)[:, 0]}

    def learn(self, batch: dict[str, Tensor]) -> None:
        obs = batch["obs"] * OBS_SCALE
        log_probs = self.policy(obs[:-1]).log_softmax(-1)
        log_prob = log_probs.gather(2, batch["action"][..., None])[..., 0]
        values = self.value(obs)[..., 0] * VALUE_SCALE
        log_ratios = log_prob - batch["log_prob"]
        advantages, targets = oxcart.advantages(batch, values, lam=LAMBDA, log_ratios=log_ratios)
        loss = (values[:-1] - targets).square() - log_prob * advantages
        self.optimizer.zero_grad()
        loss[batch["valid"]].mean().backward()
        self.optimizer.step()
        self.served = snapshot(self.policy)
