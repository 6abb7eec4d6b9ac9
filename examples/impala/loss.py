"""IMPALA's loss on a batch of unrolls."""

from torch import Tensor

import oxcart

from .envs import is_atari
from .networks import Agent
from .options import Options


def loss_of(agent: Agent, batch: dict[str, Tensor], options: Options) -> Tensor:
    """The mean over the batch's steps, of which those that only reset an env count as 0."""
    logits, values, _ = agent(batch["obs"], batch["first"], batch["state"][0])
    log_probs = logits[:-1].log_softmax(-1)
    taken = log_probs.gather(2, batch["action"][..., None])[..., 0]
    rewards = batch["reward"].clamp(-1, 1) if is_atari(options.env) else batch["reward"]
    advantages, targets = oxcart.advantages(
        batch | {"reward": rewards * options.reward_scale},
        values,
        gamma=options.discount,
        lam=options.lam,
        log_ratios=taken - batch["log_prob"],
    )
    entropy = -(log_probs.exp() * log_probs).sum(-1)
    value_loss = 0.5 * (targets - values[:-1]).square()
    loss: Tensor = -taken * advantages + 0.5 * value_loss - options.entropy * entropy
    return (loss * batch["valid"]).mean()
