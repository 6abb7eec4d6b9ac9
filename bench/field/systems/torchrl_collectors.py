"""TorchRL's collectors. It publishes no settings for CartPole, so it learns with the example's."""

from functools import partial
from typing import Any

import gymnasium
import torch
from tensordict.nn import TensorDictModule
from torch import nn
from torchrl.collectors import Collector, MultiCollector
from torchrl.envs import GymWrapper, RewardSum
from torchrl.modules import ProbabilisticActor, ValueOperator
from torchrl.objectives import ClipPPOLoss
from torchrl.objectives.value import GAE

from bench.envs import COUNTS
from bench.experience import LENGTH, WORKERS, network
from bench.field import training
from bench.field.roster import Runner
from examples import ppo


def _envs(count: int) -> Any:
    """One wrapper around a vector env costs far less than a SerialEnv of wrappers."""
    options = {"autoreset_mode": gymnasium.vector.AutoresetMode.SAME_STEP}
    envs = gymnasium.make_vec("CartPole-v1", count, "sync", vector_kwargs=options)
    return GymWrapper(envs, categorical_action_encoding=True)


def _actor(logits: nn.Module) -> Any:
    return ProbabilisticActor(
        TensorDictModule(logits, ["observation"], ["logits"]),
        in_keys=["logits"],
        distribution_class=torch.distributions.Categorical,
        return_log_prob=True,
    )


def _collect(workload: str, budget: float) -> float:
    count = COUNTS[workload] // WORKERS
    makers = [partial(_envs, count)] * WORKERS
    collector = MultiCollector(
        makers, _actor(network(4, 2)), frames_per_batch=count * LENGTH, sync=False
    )
    seconds = training.seconds_per_step((batch.numel() for batch in collector), budget)
    collector.shutdown()
    return seconds


class _Scale(nn.Module):
    def __init__(self, factor: Any) -> None:
        super().__init__()
        self.factor = torch.as_tensor(factor)

    def forward(self, values: torch.Tensor) -> torch.Tensor:
        return values * self.factor


def _learn(budget: float) -> float:
    agent, inputs = ppo.Agent(), _Scale(ppo.OBS_SCALE)
    actor = _actor(nn.Sequential(inputs, agent.actor))
    critic = ValueOperator(nn.Sequential(inputs, agent.critic, _Scale(ppo.VALUE_SCALE)))
    estimate = GAE(gamma=0.99, lmbda=0.95, value_network=critic, average_gae=True)
    losses = ClipPPOLoss(
        actor, critic, entropy_bonus=False, loss_critic_type="l2", critic_coeff=ppo.VALUE_SCALE**-2
    )
    optimizer = torch.optim.Adam(losses.parameters(), ppo.LEARNING_RATE, fused=True)
    envs = _envs(ppo.ENVS).append_transform(RewardSum())
    envs.set_seed(training.seed())
    progress = training.Progress(budget)
    for batch in Collector(envs, actor, frames_per_batch=ppo.ENVS * ppo.LENGTH):
        if progress.is_over(batch["next", "episode_reward"][batch["next", "done"]].tolist()):
            break
        with torch.no_grad():
            batch = estimate(batch).reshape(-1)
        for _ in range(ppo.EPOCHS):
            loss = losses(batch)
            optimizer.zero_grad()
            (loss["loss_objective"] + loss["loss_critic"]).backward()
            nn.utils.clip_grad_norm_(losses.parameters(), 0.5)
            optimizer.step()
    return progress.seconds


def start() -> Runner:
    return lambda name, budget: _learn(budget) if name == "learn" else _collect(name, budget)
