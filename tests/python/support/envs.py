"""Small environments whose every result is known."""

import atexit
import gzip
import os
import signal
import threading
import time
from pathlib import Path
from pprint import pformat

import gymnasium
import numpy as np
from gymnasium import spaces


class Counter(gymnasium.Env):
    """Observes 0, 1, ... up to `last`, where its episode ends. The reward is the action."""

    observation_space = spaces.Discrete(1000)
    action_space = spaces.Discrete(10)

    def __init__(self, last=999, terminates=True):
        self.last, self.terminates = last, terminates

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.count = (options or {}).get("start", 0)
        return self.count, {}

    def step(self, action):
        self.count += 1
        over = self.count == self.last
        ends = over and self.terminates, over and not self.terminates
        return self.count, float(action), *ends, {}

    def pid(self):
        return os.getpid()


class Faulty(Counter):
    """Fails in its step to `at`."""

    def __init__(self, how, at=3):
        super().__init__()
        self.how, self.at = how, at

    def step(self, action):
        if self.count + 1 == self.at:
            fail(self.how)
        return super().step(action)


def fail(how):
    match how:
        case "raise":
            raise KeyError("no such lever")
        case "exit":
            os._exit(7)
        case "kill":
            os.kill(os.getpid(), signal.SIGKILL)
        case "hang":
            time.sleep(1000)


class Gated(Counter):
    """Each step waits for a file."""

    def __init__(self, gate):
        super().__init__()
        self.gate = Path(gate)

    def step(self, action):
        while not self.gate.exists():
            time.sleep(0.002)
        return super().step(action)


class Sampler(gymnasium.Env):
    """Observes samples of `space`, ends at random, and reports its action among uneven infos."""

    def __init__(self, space):
        self.observation_space, self.action_space = space, space

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.observation_space.seed(int(self.np_random.integers(1 << 30)))
        return self.observation_space.sample(), {"options": repr(options), "level": 1}

    def step(self, action):
        luck = self.np_random.random(5)
        info = {"action": pformat(action)}
        if luck[0] < 0.5:
            info |= {"lives": 3, "where": luck[:2], "deep": {"flag": True, "heat": np.float32(2)}}
        ends = bool(luck[1] < 0.15), bool(luck[2] < 0.15)
        return self.observation_space.sample(), luck[3], *ends, info if luck[4] < 0.9 else {}


class Untidy(Counter):
    """Leaves its output for the end of its process to write, as a local env may."""

    def __init__(self, folder):
        super().__init__()
        self.itself = self
        self.plain = open(folder / "plain", "a")  # noqa: SIM115
        self.plain.write("whole")
        self.packed = gzip.open(folder / "packed", "wt")  # noqa: SIM115
        self.packed.write("whole")
        self.folder = folder
        atexit.register(self._save, "at exit")  # So it is never freed.

    def close(self):
        threading.Timer(0.1, self._save, ["by a thread"]).start()

    def _save(self, name):
        (self.folder / name).write_text("whole")

    @staticmethod
    def check_output(folder):
        assert gzip.decompress((folder / "packed").read_bytes()) == b"whole"
        for name in "plain", "at exit", "by a thread":
            assert (folder / name).read_text() == "whole"
