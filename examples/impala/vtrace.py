"""V-trace: value targets for a policy that is not the one that acted."""

import torch
from torch import Tensor


@torch.no_grad()
def vtrace(
    ratios: Tensor,
    rewards: Tensor,
    discounts: Tensor,
    values: Tensor,
    max_rho: float = 1.0,
    max_c: float = 1.0,
) -> tuple[Tensor, Tensor]:
    """Returns the targets and the policy gradient's advantages, as in section 4 of the paper.

    All are [time, envs], and `values` has one more step. A ratio is an action's probability under
    the learner's policy over that under the actor's. A step whose ratio is 0 teaches nothing, and
    cuts the trace.
    """
    rhos, cs = ratios.clamp(max=max_rho), ratios.clamp(max=max_c)
    deltas = rhos * (rewards + discounts * values[1:] - values[:-1])
    corrections = torch.zeros_like(values)
    for t in reversed(range(len(deltas))):
        corrections[t] = deltas[t] + discounts[t] * cs[t] * corrections[t + 1]
    targets = values + corrections
    return targets[:-1], rhos * (rewards + discounts * targets[1:] - values[:-1])
