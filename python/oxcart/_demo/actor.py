"""An actor process: plays its environments on the learner's policy, and holds no model."""

import oxcart

ENVS = 64
UNROLL = 16


class Actor:
    def run(self, learner_address: str, seed: int) -> None:
        """Sends unrolls until the process ends."""
        peer = oxcart.current_peer()
        peer.connect(learner_address)
        learner = peer.remote("learner")
        with oxcart.Rollout(
            "CartPole-v1",
            ENVS,
            learner.act,
            length=UNROLL,
            vectorized=True,
            num_workers=1,
            seed=seed,
        ) as rollout:
            for unroll in rollout:
                learner.unroll(unroll)
