"""Oxcart's Rollout, and the plain loop that it replaces."""

import time
from functools import partial
from typing import Literal

import torch._dynamo  # noqa: F401  The first optimizer would import this on the clock.

from bench import experience, rollouts
from bench.envs import COUNTS, make_envs
from bench.field import training
from bench.field.roster import Runner
from examples import ppo


def _run(inference: Literal["central", "workers"], workload: str, budget: float) -> float:
    if workload == "learn":
        start = time.perf_counter()
        ppo.train(recurrent=False, seed=training.seed(), goal=training.GOAL)
        return time.perf_counter() - start
    with rollouts.rollout(workload, inference) as unrolls:
        return training.seconds_per_step(rollouts.sizes(unrolls), budget)


def workers() -> Runner:
    return partial(_run, "workers")


def central() -> Runner:
    return partial(_run, "central")


def loop() -> Runner:
    def run(workload: str, budget: float) -> float:
        envs = make_envs(workload, COUNTS[workload])
        return training.seconds_per_step(experience.loop(envs, experience.Policy(workload)), budget)

    return run
