"""Environments for rollouts, and those that fill several rows. None of them imports torch."""

import os
import sys

import gymnasium
import numpy as np
import pettingzoo
from gymnasium import spaces
from gymnasium.vector import SyncVectorEnv

from support.envs import Counter, fail


class Nested(gymnasium.Env):
    """Has trees of arrays in and out, uneven infos, and both kinds of end, at random."""

    observation_space = spaces.Dict(
        place=spaces.Box(-np.inf, np.inf, (2,)),
        seen=spaces.Tuple((spaces.Discrete(5), spaces.Box(0, 255, (2, 3), np.uint8))),
    )
    action_space = spaces.Dict(gear=spaces.Discrete(5), push=spaces.Box(-9, 9, (2,)))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.place = self.np_random.random(2, np.float32)
        return self._observe(), {"lives": 3}

    def step(self, action):
        self.place = self.place + action["push"]
        luck = self.np_random.random(4)
        info = {"lives": 2, "heat": luck[0], "name": "cart"} if luck[0] < 0.5 else {}
        ends = bool(luck[1] < 0.15), bool(luck[2] < 0.15)
        return self._observe(), luck[3] + action["gear"], *ends, info | {"lucky": luck[3] < 0.5}

    def _observe(self):
        picture = self.np_random.integers(256, size=(2, 3), dtype=np.uint8)
        return {"place": self.place, "seen": (int(self.np_random.integers(5)), picture)}


class Telling(Counter):
    """Its infos describe its worker."""

    def step(self, action):
        info = {"pid": os.getpid(), "has_torch": "torch" in sys.modules}
        return *super().step(action)[:4], info


def vector_of(make_env, **options):
    return lambda count: SyncVectorEnv([make_env] * count, **options)


class Shifts(pettingzoo.ParallelEnv):
    """Each episode has five steps. Agents observe the time, from 1, and get their action as reward.

    "a" terminates in the second step and is back after the third. "b" comes after the first, and
    vanishes in the third without a word. The fifth truncates "a" and "c".
    """

    PRESENT = "ac", "abc", "bc", "ac", "ac", ""
    metadata = {"name": "shifts"}  # noqa: RUF012

    def __init__(self, how=None, at=None):
        self.possible_agents, self.how, self.at = list("abc"), how, at

    def observation_space(self, agent):
        return spaces.Discrete(7)

    def action_space(self, agent):
        return spaces.Discrete(10)

    def reset(self, seed=None, options=None):
        self.time, self.agents, self.seed = 0, list(self.PRESENT[0]), seed
        return dict.fromkeys(self.agents, 1), {agent: {} for agent in self.agents}

    def step(self, actions):
        assert list(actions) == self.agents
        self.time += 1
        if self.time == self.at:
            fail(self.how)
        self.agents = list(self.PRESENT[self.time])
        told = set(self.agents) | actions.keys() - {"b"}
        return (
            dict.fromkeys(told, self.time + 1),
            {agent: actions.get(agent, 0) for agent in told},
            {agent: (agent, self.time) == ("a", 2) for agent in told},
            dict.fromkeys(told, self.time == 5),
            {agent: {"time": self.time} if agent == "c" else {} for agent in told},
        )


# For one episode of it and the step that resets, by agent. `obs` and `first` are before the step.
SHIFTS = {
    "obs": [[1, 2, 3, 4, 5, 6], [0, 2, 3, 0, 0, 0], [1, 2, 3, 4, 5, 6]],
    "first": [[1, 0, 0, 1, 0, 0], [0, 1, 0, 0, 0, 0], [1, 0, 0, 0, 0, 0]],
    "valid": [[1, 1, 0, 1, 1, 0], [0, 1, 1, 0, 0, 0], [1, 1, 1, 1, 1, 0]],
    "reward": [[1, 2, 0, 4, 5, 0], [0, 2, 0, 0, 0, 0], [1, 2, 3, 4, 5, 0]],  # Acting as observed.
    "terminated": [[0, 1, 0, 0, 0, 0], [0, 0, 0, 0, 0, 0], [0, 0, 0, 0, 0, 0]],
    "truncated": [[0, 0, 0, 0, 1, 0], [0, 0, 1, 0, 0, 0], [0, 0, 0, 0, 1, 0]],
    "episode_return": [[1, 3, 0, 4, 9, 0], [0, 2, 2, 0, 0, 0], [1, 3, 6, 10, 15, 0]],
    "episode_length": [[1, 2, 0, 1, 2, 0], [0, 1, 2, 0, 0, 0], [1, 2, 3, 4, 5, 0]],
}


class Unequal(Shifts):
    def action_space(self, agent):
        return spaces.Discrete(ord(agent))


def pursuit():
    options = {"x_size": 6, "y_size": 6, "n_pursuers": 3, "n_evaders": 2, "obs_range": 3}
    return pettingzoo.make("parallel", "sisl/pursuit", max_cycles=7, **options)
