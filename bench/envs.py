"""The envs of the benchmarks that collect experience. Workers import this without torch."""

import time
from typing import Any

import gymnasium
import numpy as np
from gymnasium.envs.classic_control.cartpole import CartPoleVectorEnv

# The envs of each workload: CartPoles one by one, CartPoles on NumPy arrays, and `Uneven`.
COUNTS = {"cartpole": 256, "arrays": 4096, "uneven": 32}
FRAMES = (4, 84, 84)


class Uneven(gymnasium.Env[Any, Any]):
    """Like an Atari game in its frames, and in the CPU time of a step and of a reset."""

    observation_space = gymnasium.spaces.Box(0, 255, FRAMES, np.uint8)
    action_space = gymnasium.spaces.Discrete(2)

    def _frames_after(self, seconds: float) -> np.ndarray:
        start = time.thread_time()
        while time.thread_time() - start < seconds:
            pass
        return np.full(FRAMES, self.np_random.integers(256), np.uint8)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        return self._frames_after(0.005), {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        cost, luck = self.np_random.random(2).tolist()
        return self._frames_after(50e-6 + 350e-6 * cost), 1.0, luck < 1 / 200, False, {}


def make_env(workload: str) -> Any:
    return Uneven() if workload == "uneven" else gymnasium.make("CartPole-v1")


def make_envs(workload: str, count: int) -> Any:
    if workload == "arrays":
        return CartPoleVectorEnv(count)
    return gymnasium.vector.SyncVectorEnv([lambda: make_env(workload)] * count)
