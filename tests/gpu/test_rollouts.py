"""A Rollout whose policy, or whose unrolls, are on a device."""

import copy

import pytest
import torch

import oxcart

pytest.importorskip("gymnasium")


@pytest.mark.parametrize(("inference", "ahead"), [("central", 0), ("central", 1), ("workers", 1)])
@pytest.mark.parametrize("delivers_there", [False, True])
def test_a_recurrent_policy_that_learns(device, keep_busy, inference, ahead, delivers_there):
    layer = torch.nn.Linear(4, 3).to(device)
    runs_on = device if inference == "central" else torch.device("cpu")

    def policy(total, obs):
        assert obs.device == total.device == layer.weight.device == runs_on
        total = total + layer(obs)
        return total, {"action": (obs[:, 0] > 0).long(), "total": total}

    target = device if delivers_there else torch.device("cpu")
    options = {"inference": inference, "ahead": ahead, "device": target, "num_workers": 2}
    versions, total = [], torch.zeros(4, 3)
    with oxcart.Rollout("CartPole-v1", 4, policy, length=6, state=total[0], **options) as rollout:
        for k in range(4):
            keep_busy()
            layer.bias.data += 1
            versions.append(copy.deepcopy(layer).cpu())
            unroll = next(rollout)
            assert {tensor.device for tensor in unroll.values()} == {target}

            values = torch.ones(7, 4, device=device)
            advantages, _ = oxcart.advantages(unroll, values)
            unroll = {key: tensor.cpu() for key, tensor in unroll.items()}
            assert advantages.device == device
            torch.testing.assert_close(advantages.cpu(), oxcart.advantages(unroll, values.cpu())[0])
            for t, obs in enumerate(unroll["obs"][:-1]):
                total = total * ~unroll["first"][t, :, None] + versions[max(0, k - ahead)](obs)
                torch.testing.assert_close(unroll["total"][t], total, rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("ahead", [0, 1])
def test_a_seeded_policy_repeats(device, not_fake, ahead):
    logits = torch.zeros(2, device=device)

    def actions():
        def policy(obs):
            return torch.distributions.Categorical(logits=logits.expand(len(obs), 2)).sample()

        with oxcart.Rollout("CartPole-v1", 4, policy, length=32, seed=0, ahead=ahead) as rollout:
            return next(rollout)["action"]

    assert actions().equal(actions())
