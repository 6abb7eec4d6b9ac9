"""V-trace, the off-policy correction of IMPALA (Espeholt et al., 2018)."""

import torch
from torch import Tensor


@torch.no_grad()
def vtrace(
    *, ratios: Tensor, rewards: Tensor, discounts: Tensor, values: Tensor, bootstrap: Tensor
) -> tuple[Tensor, Tensor]:
    """Returns the value targets and the policy gradient's advantages.

    `bootstrap` is [envs], the value of the state after the last step. All else is [time, envs].
    A ratio is the action's probability under the learner's policy over that under the actor's.
    """
    weights = ratios.clamp(max=1.0)
    next_values = torch.cat([values[1:], bootstrap[None]])
    deltas = weights * (rewards + discounts * next_values - values)
    decays = weights * discounts

    # With both of the paper's thresholds at 1, the advantage is also the target's correction.
    advantages = deltas.clone()
    for t in reversed(range(len(deltas) - 1)):
        advantages[t] += decays[t] * advantages[t + 1]
    return values + advantages, advantages
