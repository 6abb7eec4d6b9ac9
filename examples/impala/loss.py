"""IMPALA's loss on a batch of unrolls."""

from torch import Tensor

from .envs import is_atari
from .networks import Agent
from .options import Options
from .vtrace import vtrace


def loss_of(agent: Agent, batch: dict[str, Tensor], options: Options) -> Tensor:
    """The mean over the batch's steps. `actor.py` describes an unroll."""
    logits, values, _ = agent(batch["obs"], batch["is_first"], batch["memory"][0])
    log_probs = logits[:-1].log_softmax(-1)
    taken = log_probs.gather(2, batch["action"][..., None])[..., 0]
    # The step after an episode's last only resets the env. Its observation is that episode's
    # final one, whose value stands in for the rest of an episode that was cut short.
    is_real = ~batch["is_first"][1:]
    rewards = batch["reward"].clamp(-1, 1) if is_atari(options.env) else batch["reward"]
    targets, advantages = vtrace(
        (taken - batch["log_prob"]).exp() * is_real,
        rewards * options.reward_scale,
        options.discount * ~batch["terminated"],
        values,
    )
    entropy = -(log_probs.exp() * log_probs).sum(-1) * is_real
    value_loss = 0.5 * (targets - values[:-1]).square()
    loss: Tensor = (-taken * advantages + 0.5 * value_loss - options.entropy * entropy).mean()
    return loss
