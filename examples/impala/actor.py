"""An actor: plays its envs, and sends the unrolls to whichever learner is least busy."""

import threading
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

import oxcart

from .envs import make_env
from .networks import Agent, blank_memory
from .options import Options

# A learner has gone, or is still starting.
_AWAY = oxcart.PeerLost, oxcart.Timeout, oxcart.NoSuchFunction, oxcart.Overloaded


class _Stopped(Exception):
    pass


def act(peer: oxcart.Peer, options: Options, seed: int, stop: threading.Event) -> None:
    learners = peer.remote("learner-*", timeout=options.dead_after)

    def insist(call: Callable[..., Any], *args: object) -> Any:
        deadline = time.monotonic() + options.patience
        while not stop.is_set():
            try:
                return call(*args)
            except _AWAY as error:
                if time.monotonic() > deadline:
                    message = f"no learner has answered for --patience: {error}"
                    raise oxcart.Timeout(message) from None
                stop.wait(0.02)
        raise _Stopped

    with suppress(_Stopped):
        if options.layout == "central":
            # The memory goes with each call, and not in a session, so any learner can answer.
            with play(partial(insist, learners.act), options, seed) as rollout:
                for unroll in rollout:
                    insist(learners.unroll, unroll)
        else:
            weights = peer.subscribe("learner-*", "weights")
            agent = Agent(options, insist(weights.wait, -1, 1.0)[1])
            with play(agent.act, options, seed) as rollout:
                while True:
                    weights.load_into(agent)
                    insist(learners.unroll, next(rollout))


def play(policy: Callable[..., Any], options: Options, seed: int) -> oxcart.Rollout:
    return oxcart.Rollout(
        partial(make_env, options.env),
        options.envs,
        policy,
        length=options.unroll,
        state=blank_memory(options),
        num_workers=options.env_workers,
        seed=seed,
        restart=True,
    )
