"""Policies whose result for a row depends on no other row, and the loop that a Rollout replaces."""

import numpy as np
import torch
from gymnasium.vector import SyncVectorEnv
from torch.utils._pytree import tree_map

INFERENCES = "central", "workers"
MODES = [(inference, ahead) for inference in INFERENCES for ahead in (0, 2)]


def balance(obs):
    """For CartPole. Its episodes are short."""
    return (obs[:, 0] > 0).long()


def steer(obs):
    """For Nested."""
    gear, picture = obs["seen"]
    action = {"gear": (gear + picture[:, 0, 0]) % 5, "push": obs["place"] * -0.5}
    return {"action": action, "notes": {"dark": picture < 99, "pair": (gear, obs["place"].half())}}


def ones(obs):
    return torch.ones_like(obs)


class Critic(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layer, self.bonus = torch.nn.Linear(4, 1), 0.0
        self.register_buffer("scale", torch.ones(()))

    def forward(self, obs):
        return {"action": balance(obs), "value": self.value(obs)}

    def value(self, obs):
        return self.layer(obs)[..., 0] * self.scale + self.bonus + self.training


class Recurrent(torch.nn.Module):
    """For CartPole. It takes rows on dim 0 with a GRU, and on dim 1 with an LSTM."""

    def __init__(self, kind):
        super().__init__()
        self.core = torch.nn.GRUCell(4, 3) if kind == "gru" else torch.nn.LSTM(4, 3, num_layers=2)
        self.is_cell = kind == "gru"

    def forward(self, state, obs):
        if self.is_cell:
            output = state = self.core(obs, state)
        else:
            (output,), state = self.core(obs[None], state)
        return state, {"action": balance(obs), "output": output}


def plain_unrolls(make_env, num_envs, policy, length, count, seed, info=()):
    """So many unrolls of version 0, from one loop over SyncVectorEnv."""
    envs = SyncVectorEnv([make_env] * num_envs)
    obs, _ = envs.reset(seed=seed)
    over, returns, lengths = np.zeros(num_envs, bool), np.zeros(num_envs), np.zeros(num_envs, int)
    seen, steps = [{"obs": obs, "first": ~over}], []
    for _ in range(count * length):
        output = policy(tree_map(torch.tensor, obs))
        step = output if isinstance(output, dict) else {"action": output}
        obs, reward, terminated, truncated, infos = envs.step(
            tree_map(torch.Tensor.numpy, step["action"])
        )
        returns, lengths = np.where(over, 0, returns + reward), np.where(over, 0, lengths + 1)
        step |= {"reward": np.float32(reward), "terminated": terminated, "truncated": truncated}
        step |= {"valid": ~over, "episode_return": np.float32(returns), "episode_length": lengths}
        if info:
            step["info"] = {key: _numbers(infos, key, num_envs) for key in info}
        steps.append(step)
        seen.append({"obs": obs, "first": over})
        over = terminated | truncated
    envs.close()
    version = {"version": torch.zeros(1, num_envs, dtype=torch.long)}
    return [
        _stack(seen[at : at + length + 1]) | _stack(steps[at : at + length]) | version
        for at in range(0, count * length, length)
    ]


def check_unrolls(unrolls, expected, ahead=0):
    assert len(unrolls) == len(expected)
    for k, (unroll, plain) in enumerate(zip(unrolls, expected, strict=True)):
        plain = plain | {"version": plain["version"] + max(0, k - ahead)}
        torch.testing.assert_close(unroll, plain, rtol=0, atol=0, equal_nan=True)


def take(rollout, count):
    return [next(rollout) for _ in range(count)]


def by_row(unrolls, key):
    """The steps of several unrolls as lists, without each one's last observation."""
    return torch.cat([unroll[key][: len(unroll["valid"])] for unroll in unrolls]).t().tolist()


def _numbers(infos, key, rows):
    has_key = infos.get(f"_{key}", [False] * rows)
    return np.array([float(infos[key][row]) if has_key[row] else np.nan for row in range(rows)])


def _stack(trees):
    return tree_map(lambda *leaves: torch.stack(list(map(torch.as_tensor, leaves))), *trees)
