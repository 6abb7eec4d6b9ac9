"""A policy in a file of its own, whose model is a global there."""

import torch

model = torch.nn.Linear(1, 1)


def bias(obs):
    return model(torch.zeros(len(obs), 1))[:, 0]


def act(obs):
    return {"action": torch.ones_like(obs), "bias": bias(obs)}


class Acting:
    def __call__(self, obs):
        return act(obs)
