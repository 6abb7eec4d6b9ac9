"""Measures Rollout and EnvPool beside the loops that they replace."""

import argparse
import itertools
import time
from collections.abc import Iterator
from contextlib import ExitStack
from functools import partial
from typing import Any, Literal

import numpy as np
import torch

import oxcart
from bench.envs import COUNTS, make_env, make_envs
from bench.experience import LENGTH, WORKERS, Policy, loop, seconds_per_step
from bench.processes import Call, Crowd
from bench.timing import Measure, compare


def _envs(workload: str) -> dict[str, Any]:
    vectorized = workload == "arrays"
    return {
        "make_env": partial(make_envs if vectorized else make_env, workload),
        "num_envs": COUNTS[workload],
        "vectorized": vectorized,
        "num_workers": WORKERS,
    }


def rollout(workload: str, inference: Literal["central", "workers"]) -> oxcart.Rollout:
    options: dict[str, Any] = {"length": LENGTH, "inference": inference, "ahead": 1}
    return oxcart.Rollout(policy=Policy(workload), **_envs(workload), **options)


def sizes(unrolls: oxcart.Rollout) -> Iterator[int]:
    return (unroll["reward"].numel() for unroll in unrolls)


def _bare(workload: str, count: int) -> Iterator[None]:
    envs = make_envs(workload, count)
    envs.reset(seed=0)
    for actions in itertools.cycle(np.random.default_rng(0).integers(2, size=(99, count))):
        if workload == "arrays":
            envs.step(actions)
        else:
            for env, action in zip(envs.envs, actions, strict=True):
                if env.step(action)[2]:
                    env.reset()
        yield


def _one_share(workload: str, index: int) -> dict[str, Call]:
    count = COUNTS[workload] // WORKERS
    steps = loop(make_envs(workload, count), Policy(workload))
    return {"bare envs": _bare(workload, count).__next__, "two loops": steps.__next__}


def compare_collectors(workload: str, rounds: int, budget: float) -> None:
    count = COUNTS[workload]

    def side_by_side(name: str, budget: float) -> float:
        return crowd.seconds_per_call(name, budget) * WORKERS / count

    def ahead(unrolls: oxcart.Rollout, budget: float) -> float:
        # The unroll that was ready is not timed, and the next must not run in another's turn.
        seconds = seconds_per_step(sizes(unrolls), budget)
        time.sleep(1.5 * seconds * count * LENGTH)
        return seconds

    with ExitStack() as stack:
        crowd = stack.enter_context(Crowd(WORKERS, partial(_one_share, workload)))
        pool = stack.enter_context(oxcart.EnvPool(**_envs(workload)))
        systems: dict[str, Measure] = {
            "bare envs": partial(side_by_side, "bare envs"),
            "two loops": partial(side_by_side, "two loops"),
            "workers": partial(ahead, stack.enter_context(rollout(workload, "workers"))),
            "central": partial(ahead, stack.enter_context(rollout(workload, "central"))),
            "pool": partial(seconds_per_step, loop(pool, Policy(workload))),
            "loop": partial(seconds_per_step, loop(make_envs(workload, count), Policy(workload))),
        }
        for measure in systems.values():
            measure(0.01)  # Until all workers have started.
        compare(f"{workload}: {count} envs", lambda s: f"{1 / s:,.0f} /s", systems, rounds, budget)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.rollouts", description=__doc__)
    parser.add_argument("--quick", action="store_true", help="only see that it runs, on one kind")
    quick = parser.parse_args().quick
    torch.set_num_threads(1)
    for workload in ["cartpole"] if quick else COUNTS:
        compare_collectors(workload, *((1, 0.01) if quick else (20, 0.1)))


if __name__ == "__main__":
    main()
