"""Gymnasium's three kinds of vector env."""

import gymnasium

from bench import workloads
from bench.field.roster import Runner


def _runner(mode: str) -> Runner:
    pool = gymnasium.make_vec("CartPole-v1", workloads.ENVS, vectorization_mode=mode)
    pool.reset(seed=0)
    return lambda _, budget: workloads.envs(pool, budget)


def sync() -> Runner:
    return _runner("sync")


def in_processes() -> Runner:
    return _runner("async")


def in_numpy() -> Runner:
    return _runner("vector_entry_point")
