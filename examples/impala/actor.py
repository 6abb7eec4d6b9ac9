"""An actor: plays its envs, and sends unrolls to whichever learner is least busy.

An unroll's tensors are [time, envs, ...]. `obs` and `is_first` have a further step to bootstrap
from, and `memory` has only the first. `score` is an episode's return at its last step, else NaN.
"""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from typing import Any, TypeAlias

import numpy as np
import torch
from torch import Tensor

import oxcart

from .envs import make_env
from .networks import Agent, blank_memory
from .options import Options

Policy: TypeAlias = Callable[[Tensor, Tensor, Tensor], tuple[Tensor, Tensor, Tensor]]

# A learner has gone, or is still starting.
_AWAY = oxcart.PeerLost, oxcart.Timeout, oxcart.NoSuchFunction, oxcart.Overloaded


class _Stopped(Exception):
    pass


def act(peer: oxcart.Peer, options: Options, seed: int, stop: threading.Event) -> None:
    learners = peer.remote("learner-*", timeout=options.dead_after)

    def insist(call: Callable[..., Any], *args: object) -> Any:
        start = time.monotonic()
        while not stop.is_set():
            try:
                return call(*args)
            except _AWAY as error:
                if time.monotonic() - start > options.patience:
                    raise oxcart.Timeout(
                        f"no learner has answered for --patience: {error}"
                    ) from None
                stop.wait(0.02)
        raise _Stopped

    torch.manual_seed(seed)
    make = partial(make_env, options.env)
    pool = oxcart.EnvPool(make, options.envs, num_workers=options.env_workers, restart=True)
    with pool, suppress(_Stopped):
        if options.layout == "central":
            for unroll in play(pool, partial(insist, learners.act), options, seed):
                insist(learners.unroll, unroll)
        agent, version = Agent(options), -1
        weights = peer.subscribe("learner-*", "weights")
        agent.load_state_dict(insist(weights.wait, version, 1.0)[1])
        for unroll in play(pool, agent.act, options, seed):
            insist(learners.unroll, unroll)
            with suppress(oxcart.Timeout):
                version, state = weights.wait(version, timeout=0)
                agent.load_state_dict(state)


def play(
    pool: oxcart.EnvPool, policy: Policy, options: Options, seed: int
) -> Iterator[dict[str, Tensor]]:
    obs = torch.from_numpy(pool.reset(seed=seed)[0])
    is_first, memory = torch.ones(options.envs, dtype=torch.bool), blank_memory(options)
    score, is_over = np.zeros(options.envs), np.zeros(options.envs, bool)
    while True:
        unroll = {"obs": [obs], "is_first": [is_first], "memory": [memory]}
        for _ in range(options.unroll):
            action, log_prob, memory = policy(obs, is_first, memory)
            seen, reward, terminated, truncated, _ = pool.step(action)
            obs, is_first = torch.from_numpy(seen), torch.from_numpy(is_over)
            score, is_over = np.where(is_over, 0, score + reward), terminated | truncated
            step = {
                "obs": obs,
                "is_first": is_first,
                "action": action,
                "log_prob": log_prob,
                "reward": torch.from_numpy(reward).float(),
                "terminated": torch.from_numpy(terminated),
                "score": torch.from_numpy(np.where(is_over, score, np.nan)),
            }
            for name, value in step.items():
                unroll.setdefault(name, []).append(value)
        yield {name: torch.stack(values) for name, values in unroll.items()}
