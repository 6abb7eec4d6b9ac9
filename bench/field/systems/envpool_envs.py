"""EnvPool, which steps its own C++ envs on threads, and cannot run a Python env."""

import envpool

from bench import workloads
from bench.field.roster import Runner


def start() -> Runner:
    pool = envpool.make_gymnasium("CartPole-v1", num_envs=workloads.ENVS, num_threads=2, seed=0)
    pool.reset()
    return lambda _, budget: workloads.envs(pool, budget)
