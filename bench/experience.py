"""What the benchmarks that collect experience share: the policy, the plain loop and the timer."""

import itertools
import time
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from bench.envs import FRAMES

LENGTH, WIDTH, WORKERS = 32, 64, 2


def network(inputs: int, outputs: int) -> nn.Module:
    hidden = nn.Linear(inputs, WIDTH), nn.ReLU(), nn.Linear(WIDTH, WIDTH), nn.ReLU()
    return nn.Sequential(*hidden, nn.Linear(WIDTH, outputs))


class Policy(nn.Module):
    """Gives what PPO records. Of `Uneven`'s frames it sees a few pixels."""

    def __init__(self, workload: str) -> None:
        super().__init__()
        self.network = network(256 if workload == "uneven" else 4, 3)

    def forward(self, obs: Tensor) -> dict[str, Tensor]:
        if obs.shape[1:] == FRAMES:
            obs = obs[:, :, ::11, ::11].reshape(len(obs), -1) / 255
        logits, value = self.network(obs).split(2, dim=1)
        log_probs = logits.log_softmax(1)
        action = log_probs.exp().multinomial(1)
        log_prob = log_probs.gather(1, action)
        return {"action": action[:, 0], "log_prob": log_prob[:, 0], "value": value[:, 0]}


@torch.no_grad()
def loop(envs: Any, policy: Policy) -> Iterator[int]:
    """Fills unrolls from a vector env. After each step, it yields the number of envs."""
    obs = torch.from_numpy(envs.reset(seed=0)[0])
    for t in itertools.cycle(range(LENGTH)):
        record = {"obs": obs, **policy(obs)}
        *arrays, _ = envs.step(record["action"].numpy())
        obs, record["reward"], record["terminated"], record["truncated"] = map(
            torch.from_numpy, arrays
        )
        if t == 0:
            unroll = {key: leaf.new_empty(LENGTH, *leaf.shape) for key, leaf in record.items()}
        for key, leaf in record.items():
            unroll[key][t] = leaf
        yield len(obs)


def seconds_per_step(batches: Iterator[int], budget: float, warm_up: float = 0) -> float:
    """Each of `batches` is the number of env steps that it brought. The first is never timed."""
    next(batches)
    end = time.perf_counter() + warm_up
    while time.perf_counter() < end:
        next(batches)
    steps, start = 0, time.perf_counter()
    while not steps or time.perf_counter() < start + budget:
        steps += next(batches)
    return (time.perf_counter() - start) / steps
