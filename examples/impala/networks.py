"""The agent: a torso for vectors or for images, an optional LSTM, a policy and a value."""

from collections.abc import Container
from typing import Any

import torch
from gymnasium import spaces
from torch import Tensor, nn

from .envs import make_env
from .options import Options

WIDTH = 128


class Residual(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        self.first, self.second = _conv(channels, channels), _conv(channels, channels)

    def forward(self, x: Tensor) -> Any:
        return x + self.second(self.first(x.relu()).relu())


def _conv(inputs: int, outputs: int) -> nn.Conv2d:
    return nn.Conv2d(inputs, outputs, 3, padding=1)


def _image_torso(shape: tuple[int, ...], names: Container[str]) -> nn.Module:
    """The paper's deep network, or MinAtar's own for an image that is too small to halve thrice."""
    layers: list[nn.Module] = []
    if min(shape[1:]) >= 32:
        for inputs, outputs in ((shape[0], 16), (16, 32), (32, 32)):
            layers += [_conv(inputs, outputs), nn.MaxPool2d(3, 2, 1)]
            layers += [Residual(outputs), Residual(outputs)]
    elif "torso.1.first.weight" in names:  # As the first release's checkpoints have it.
        layers += [_conv(shape[0], 16), Residual(16)]
    else:
        layers += [nn.Conv2d(shape[0], 16, min(3, *shape[1:]))]
    torso = nn.Sequential(*layers, nn.ReLU(), nn.Flatten())
    features = torso(torch.zeros(1, *shape)).shape[1]
    torso.extend([nn.Linear(features, WIDTH), nn.ReLU()])
    for name, parameter in torso.named_parameters():
        if name.endswith("bias"):  # Random ones would drown a sparse image.
            nn.init.zeros_(parameter)
    return torso


def _vector_torso(size: int) -> nn.Module:
    return nn.Sequential(nn.Linear(size, WIDTH), nn.ReLU(), nn.Linear(WIDTH, WIDTH), nn.ReLU())


class Agent(nn.Module):
    def __init__(self, options: Options, names: Container[str] = ()) -> None:
        """`names` are those of the weights that it is going to load."""
        super().__init__()
        with make_env(options.env) as env:
            seen, actions = env.observation_space, env.action_space
        if not isinstance(seen, spaces.Box) or not isinstance(actions, spaces.Discrete):
            raise ValueError(f"the observations of {options.env} have no fixed size")
        is_image = len(seen.shape) == 3
        self.scale = 1 / 255 if is_image and seen.high.max() == 255 else 1.0
        self.format = torch.channels_last if is_image else torch.contiguous_format  # The quicker.
        self.torso = _image_torso(seen.shape, names) if is_image else _vector_torso(seen.shape[0])
        self.lstm = nn.LSTMCell(WIDTH, WIDTH) if options.lstm else None
        self.policy = nn.Linear(WIDTH, int(actions.n))
        self.value = nn.Linear(WIDTH, 1)
        nn.init.zeros_(self.policy.weight)

    def forward(self, obs: Tensor, first: Tensor, memory: Tensor) -> tuple[Tensor, ...]:
        """Takes [time, envs, ...] and a memory of [envs, size]. Gives logits, values and memory."""
        inputs = obs.flatten(0, 1).to(torch.float32, memory_format=self.format) * self.scale
        features = self.torso(inputs).unflatten(0, obs.shape[:2])
        if self.lstm:
            outputs = []
            for step, forgets in zip(features, first, strict=True):
                hidden, cell = self.lstm(step, (memory * ~forgets[:, None]).chunk(2, dim=1))
                memory = torch.cat([hidden, cell], dim=1)
                outputs.append(hidden)
            features = features + torch.stack(outputs)
        return self.policy(features), self.value(features).squeeze(-1), memory

    def act(self, memory: Tensor, obs: Tensor) -> tuple[Tensor, dict[str, Tensor]]:
        """One step of each env. The rollout has already cleared the memory of new episodes."""
        logits, _, memory = self(obs[None], obs.new_zeros(1, len(obs), dtype=torch.bool), memory)
        log_probs = logits[0].log_softmax(-1)
        action = log_probs.exp().multinomial(1)
        return memory, {"action": action[:, 0], "log_prob": log_probs.gather(1, action)[:, 0]}


def blank_memory(options: Options) -> Tensor:
    return torch.zeros(2 * WIDTH if options.lstm else 0)
