"""Gives a policy in this process random numbers of its own, so that a seeded rollout repeats."""

import pickle
import random
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch
from torch.overrides import TorchFunctionMode

_FUNCTIONS = (
    "rand randn randint randperm rand_like randn_like randint_like normal bernoulli binomial "
    "multinomial poisson _standard_gamma _sample_dirichlet"
)
_METHODS = (
    "bernoulli multinomial bernoulli_ cauchy_ exponential_ geometric_ log_normal_ normal_ random_ "
    "uniform_"
)
_SAMPLERS = {getattr(torch, name) for name in _FUNCTIONS.split()}
_SAMPLERS |= {getattr(torch.Tensor, name) for name in _METHODS.split()}


@contextmanager
def reseeded(seeds: np.random.Generator, device: torch.device) -> Iterator[None]:
    """Seeds the global generators of torch, NumPy and Python, and then puts their states back."""
    gpus = [device.index] if device.type == "cuda" else []
    with torch.random.fork_rng(gpus), ExitStack() as restore:
        restore.callback(np.random.set_state, np.random.get_state(legacy=False))
        restore.callback(random.setstate, random.getstate())
        np.random.seed(int(seeds.integers(2**32)))
        random.seed(int(seeds.integers(2**63)))
        for generator in _global_generators(device):
            generator.manual_seed(int(seeds.integers(2**63)))
        yield


def global_states(device: torch.device) -> bytes:
    """It changes with every draw from one of those generators."""
    of_torch = [generator.get_state().numpy() for generator in _global_generators(device)]
    return pickle.dumps((of_torch, np.random.get_state(legacy=False), random.getstate()))


def _global_generators(device: torch.device) -> list[torch.Generator]:
    on_gpu = [torch.cuda.default_generators[device.index]] if device.type == "cuda" else []
    return [torch.default_generator, *on_gpu]


class OwnGenerators(TorchFunctionMode):
    """Passes a generator to each sampler, on a thread that must not use the training's."""

    def __init__(self, seeds: np.random.Generator) -> None:
        super().__init__()
        self._seeds = seeds
        self._generators: dict[torch.device, torch.Generator] = {}

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func not in _SAMPLERS:
            return func(*args, **kwargs) if kwargs else func(*args)
        kwargs = dict(kwargs or {})
        if kwargs.get("generator") is None:
            tensors = (each for each in (*args, *kwargs.values()) if torch.is_tensor(each))
            device = kwargs.get("device") or next((each.device for each in tensors), "cpu")
            kwargs["generator"] = self._generator(torch.device(device))
        return func(*args, **kwargs)

    def _generator(self, device: torch.device) -> torch.Generator:
        if device not in self._generators:
            seed = int(self._seeds.integers(2**63))
            self._generators[device] = torch.Generator(device).manual_seed(seed)
        return self._generators[device]
