"""`advantages` against the sums that define GAE and V-trace."""

import math

import numpy as np
import pytest
import torch

import oxcart

STEPS, ROWS = 12, 9


def random_unroll(seed):
    """Episodes end in both ways, and some rows then stay absent for a while."""
    rng = np.random.default_rng(seed)
    valid, terminated, truncated = np.zeros((3, STEPS, ROWS), bool)
    running = rng.random(ROWS) < 0.8
    for t in range(STEPS):
        valid[t] = running
        terminated[t], truncated[t] = running & (rng.random((2, ROWS)) < 0.15)
        running = np.where(running, ~(terminated[t] | truncated[t]), rng.random(ROWS) < 0.7)
    reward = rng.normal(size=(STEPS, ROWS))
    unroll = {"reward": reward, "terminated": terminated, "truncated": truncated, "valid": valid}
    values, log_ratios = rng.normal(size=(STEPS + 1, ROWS)), rng.normal(size=(STEPS, ROWS))
    tensors = {key: torch.from_numpy(array) for key, array in unroll.items()}
    return tensors, torch.from_numpy(values), torch.from_numpy(log_ratios)


def plain(unroll, values, gamma, lam, log_ratios=None, max_rho=1.0, max_c=1.0):
    reward, terminated, truncated, valid = (each.tolist() for each in unroll.values())
    value = values.tolist()

    def weight(t, row, cap):
        return 1.0 if log_ratios is None else min(cap, math.exp(log_ratios[t, row]))

    def error(t, row):
        after = 0.0 if terminated[t][row] else value[t + 1][row]
        return reward[t][row] + gamma * after - value[t][row]

    def correction(start, row):
        total, factor = 0.0, 1.0
        for t in range(start, STEPS):
            total += factor * weight(t, row, max_rho) * error(t, row)
            if terminated[t][row] or truncated[t][row]:
                break
            factor *= gamma * lam * weight(t, row, max_c)
        return total

    advantages, targets = torch.zeros_like(values[1:]), values[:-1].clone()
    for t, row in np.argwhere(valid).tolist():
        later = 0.0 if terminated[t][row] or truncated[t][row] else correction(t + 1, row)
        advantages[t, row] = weight(t, row, max_rho) * (error(t, row) + gamma * lam * later)
        targets[t, row] += correction(t, row)
    return advantages, targets


@pytest.mark.parametrize(("gamma", "lam"), [(0.99, 0.95), (1, 1), (0.9, 0), (0, 1)])
@pytest.mark.parametrize("seed", range(3))
def test_gae(seed, gamma, lam):
    unroll, values, _ = random_unroll(seed)
    advantages, targets = got = oxcart.advantages(unroll, values, gamma=gamma, lam=lam)
    torch.testing.assert_close(got, plain(unroll, values, gamma, lam))
    torch.testing.assert_close(targets, values[:-1] + advantages)


@pytest.mark.parametrize(("max_rho", "max_c", "lam"), [(1, 1, 1), (2, 0.7, 0.9), (math.inf, 1, 1)])
@pytest.mark.parametrize("seed", range(3))
def test_vtrace(seed, max_rho, max_c, lam):
    unroll, values, log_ratios = random_unroll(seed)
    options = {"gamma": 0.9, "lam": lam, "log_ratios": log_ratios, "max_rho": max_rho}
    got = oxcart.advantages(unroll, values, max_c=max_c, **options)
    torch.testing.assert_close(got, plain(unroll, values, max_c=max_c, **options))


def test_a_truncated_episode_goes_on_from_its_last_value_and_a_terminated_one_does_not():
    unroll = {
        "reward": [[1.0, 1.0], [0.0, 0.0], [2.0, 2.0]],
        "terminated": [[True, False], [False, False], [False, False]],
        "truncated": [[False, True], [False, False], [False, False]],
        "valid": [[True, True], [False, False], [True, True]],
    }
    values = torch.tensor([4.0, 10, 100, 1000])[:, None].expand(4, 2)
    advantages, targets = oxcart.advantages(unroll, values, gamma=0.5)
    assert targets.t().tolist() == [[1, 10, 502], [6, 10, 502]]
    assert advantages.t().tolist() == [[-3, 0, 402], [2, 0, 402]]


def test_what_a_step_that_is_not_valid_holds_reaches_nothing():
    unroll, values, log_ratios = random_unroll(0)
    expected = oxcart.advantages(unroll, values, log_ratios=log_ratios)
    unroll["reward"][~unroll["valid"]] = log_ratios[~unroll["valid"]] = math.nan
    torch.testing.assert_close(oxcart.advantages(unroll, values, log_ratios=log_ratios), expected)


def test_the_results_have_no_gradients_and_at_least_single_precision():
    unroll, values, log_ratios = random_unroll(0)
    unroll["reward"] = unroll["reward"].float().requires_grad_()  # As a learned reward has.
    values, log_ratios = values.bfloat16().requires_grad_(), log_ratios.requires_grad_()
    for result in oxcart.advantages(unroll, values, log_ratios=log_ratios):
        assert (result.dtype, result.requires_grad) == (torch.float32, False)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"values": torch.ones(STEPS, ROWS)}, r"values must have shape \(13, 9\).*not \(12, 9\)"),
        ({"values": torch.ones(STEPS + 1, ROWS, 1)}, "values must have shape"),
        ({"log_ratios": torch.ones(STEPS, 1)}, r"log_ratios must have shape \(12, 9\)"),
        ({"unroll": random_unroll(0)[0] | {"valid": torch.ones(ROWS)}}, "valid must have shape"),
        ({"gamma": 99}, "gamma must be from 0 to 1"),
        ({"lam": math.nan}, "lam must be from 0 to 1"),
        ({"max_rho": -1}, "max_rho must be 0 or more"),
        ({"max_c": math.nan}, "max_c must be 0 or more"),
    ],
)
def test_bad_arguments(options, message):
    unroll, values, _ = random_unroll(0)
    with pytest.raises(ValueError, match=message):
        oxcart.advantages(**{"unroll": unroll, "values": values} | options)
