"""An actor process: steps its environments, and holds no model."""

import gymnasium
import numpy as np

import oxcart

ENVS = 16
UNROLL = 20


class Actor:
    def __init__(self, learner_address: str, seed: int) -> None:
        peer = oxcart.current_peer()
        peer.connect(learner_address)
        self.learner = peer.remote("learner")
        self.envs = gymnasium.make_vec("CartPole-v1", ENVS, vectorization_mode="sync")
        self.seed = seed

    def run(self) -> None:
        """Sends unrolls until the process ends. Their arrays are [time, envs, ...]."""
        obs: np.ndarray = self.envs.reset(seed=self.seed)[0]
        score, over = np.zeros(ENVS), np.zeros(ENVS, bool)
        while True:
            steps = []
            for _ in range(UNROLL):
                action, log_prob = self.learner.act(obs)
                # The step after an episode's last one only resets the environment.
                step = {"obs": obs, "action": action, "log_prob": log_prob, "is_reset": over}
                obs, reward, failed, truncated, _ = self.envs.step(action)
                score, over = np.where(over, 0, score + reward), failed | truncated
                steps.append(step | {"reward": reward, "failed": failed, "score": score * over})
            unroll = {key: np.stack([step[key] for step in steps]) for key in steps[0]}
            self.learner.unroll(unroll | {"last_obs": obs[None]})
