"""A Rollout's policy: its versions, its state, its random numbers, and running it elsewhere."""

import random
import threading
from functools import partial

import gymnasium
import numpy as np
import pytest
import torch
from support import agent
from support.envs import Counter
from support.fork_servers import shared_fork_servers  # noqa: F401
from support.rollouts import (
    INFERENCES,
    MODES,
    Critic,
    Recurrent,
    balance,
    check_unrolls,
    ones,
    plain_unrolls,
    take,
)
from support.waiting import eventually
from tensordict import TensorDict
from torch import nn
from torch.utils._pytree import tree_map

import oxcart

cartpole = partial(gymnasium.make, "CartPole-v1", max_episode_steps=5)


@pytest.mark.parametrize(
    ("inference", "ahead", "form"),
    [(*mode, "module") for mode in MODES]
    + [(inference, 1, form) for inference in INFERENCES for form in ("method", "closure")],
)
def test_each_unroll_is_made_wholly_with_its_version(inference, ahead, form):
    model, shift = Critic(), torch.zeros((), requires_grad=True)
    optimizer = torch.optim.SGD([*model.parameters(), shift], lr=0.1)

    def closure(obs):
        return {"action": balance(obs), "value": model.value(obs) + shift}

    policy = {"module": model, "method": model.forward, "closure": closure}[form]
    options = {"inference": inference, "ahead": ahead, "num_workers": 2}
    versions = []
    with oxcart.Rollout(cartpole, 4, policy, length=5, **options) as rollout:
        for k in range(7):
            optimizer.zero_grad()
            (model.value(torch.ones(4)) + shift).backward()
            optimizer.step()
            model.scale, model.bonus = model.scale + 0.5, float(k % 3)
            model.train(k % 2 == 0)
            offset = model.bonus + model.training + (shift.item() if form == "closure" else 0)
            weights = [each.detach().clone() for each in model.layer.parameters()]
            versions.append((*weights, model.scale, offset))

            unroll = next(rollout)
            assert unroll["version"].tolist() == [[max(0, k - ahead)] * 4]
            weight, bias, scale, offset = versions[max(0, k - ahead)]
            expected = (unroll["obs"][:-1] @ weight[0] + bias) * scale + offset
            torch.testing.assert_close(unroll["value"], expected)
            assert not unroll["value"].requires_grad


@pytest.mark.parametrize("inference", INFERENCES)
def test_a_module_with_only_a_number_has_versions_too(inference):
    class Constant(nn.Module):
        def forward(self, obs):
            return torch.full_like(obs, self.choice)

    policy, chosen = Constant(), []
    policy.choice = 9
    with oxcart.Rollout(Counter, 2, policy, length=50, inference=inference, ahead=2) as rollout:
        for policy.choice in range(6):
            chosen.append(next(rollout)["action"].unique().tolist())
    assert chosen == [[0], [0], [0], [1], [2], [3]]


@pytest.mark.parametrize("inference", INFERENCES)
def test_unrolls_are_made_while_the_user_trains(inference, tmp_path):
    class Marking(Counter):
        def step(self, action):
            (tmp_path / str(self.count + 1)).touch()
            return super().step(action)

    with oxcart.Rollout(Marking, 1, ones, length=2, inference=inference, ahead=2) as rollout:
        next(rollout)
        eventually((tmp_path / "6").exists)
    assert not (tmp_path / "7").exists()


def test_with_no_lag_the_policy_itself_runs_on_the_callers_thread():
    lock, threads = threading.Lock(), set()

    def policy(obs):
        with lock:  # So it cannot be pickled.
            threads.add(threading.current_thread())
        return TensorDict(action=ones(obs), twice=2 * obs, batch_size=[len(obs)])

    with oxcart.Rollout(Counter, 2, policy, length=2) as rollout:
        with torch.inference_mode():
            next(rollout)
        assert next(rollout)["twice"].tolist() == [[4, 4], [6, 6]]
    assert threads == {threading.current_thread()}


def recurrent(kind):
    torch.manual_seed(0)
    if kind == "gru":
        return Recurrent(kind), torch.randn(3), 0
    return Recurrent(kind), (torch.randn(2, 3), torch.randn(2, 3)), 1


@torch.no_grad()
def check_recurrence(unrolls, model, initial, dim, has_state):
    """Runs the model on one row at a time."""
    assert sum(unroll["first"][1:].sum() for unroll in unrolls) > 0
    for row in range(unrolls[0]["first"].shape[1]):
        for unroll in unrolls:
            for t, output in enumerate(unroll["output"][:, row]):
                if unroll["first"][t, row]:
                    state = tree_map(lambda leaf: leaf.unsqueeze(dim), initial)
                if has_state and t == 0:
                    kept = tree_map(
                        lambda leaf, row=row: leaf[0, row].unsqueeze(dim), unroll["state"]
                    )
                    torch.testing.assert_close(kept, state)
                state, expected = model(state, unroll["obs"][t, row][None])
                torch.testing.assert_close(output, expected["output"][0])
            assert ("state" in unroll) == has_state


@pytest.mark.parametrize("kind", ["gru", "lstm"])
@pytest.mark.parametrize(("inference", "ahead"), MODES)
def test_a_state_is_carried_and_starts_anew_with_each_episode(inference, ahead, kind):
    model, initial, dim = recurrent(kind)
    state = oxcart.State(initial, dim=dim) if dim else initial
    options = {"inference": inference, "ahead": ahead, "num_workers": 2, "state": state}
    with oxcart.Rollout(cartpole, 5, model, length=4, seed=0, **options) as rollout:
        check_recurrence(take(rollout, 4), model, initial, dim, has_state=True)


def test_a_state_may_be_written_in_place():
    def count(state, obs):
        state["steps"] += 1
        return state, state["steps"]

    initial = {"steps": torch.tensor(0)}
    with oxcart.Rollout(partial(Counter, 2), 2, count, length=4, state=initial) as rollout:
        first, second = take(rollout, 2)
    assert first["action"][:, 0].tolist() == [1, 2, 3, 1] and initial["steps"] == 0
    assert [each["state"]["steps"].tolist() for each in (first, second)] == [[[0, 0]], [[1, 1]]]


@pytest.mark.parametrize("ahead", [0, 1])
def test_a_remote_policy(server, remote, ahead):
    server.define("act", balance, batch=oxcart.Batching(8, mode="cat"))
    with oxcart.Rollout(cartpole, 5, remote.act, length=4, seed=1, ahead=ahead) as rollout:
        check_unrolls(take(rollout, 4), plain_unrolls(cartpole, 5, balance, 4, 4, seed=1), ahead)


@pytest.mark.parametrize(("kind", "ahead"), [("gru", 0), ("lstm", 1)])
def test_a_remote_policy_keeps_its_state_in_sessions(server, remote, kind, ahead):
    model, initial, dim = recurrent(kind)
    closed = []
    state = oxcart.State(initial, dim=dim, on_close=lambda slots, _: closed.extend(slots))
    server.define("act", model.forward, batch=oxcart.Batching(8, mode="cat"), state=state)
    with oxcart.Rollout(cartpole, 5, remote.act, length=4, seed=0, ahead=ahead) as rollout:
        check_recurrence(take(rollout, 4), model, initial, dim, has_state=False)
        assert not closed
    eventually(lambda: len(closed) == 5)


def test_a_remote_policy_with_no_state_of_its_own_gets_the_rollouts(server, remote):
    model, initial, dim = recurrent("gru")
    server.define("act", model.forward, batch=oxcart.Batching(8, mode="cat"))
    with oxcart.Rollout(cartpole, 5, remote.act, length=4, seed=0, state=initial) as rollout:
        check_recurrence(take(rollout, 4), model, initial, dim, has_state=True)


def test_a_remote_policy_that_is_missing_or_raises(server, remote):
    with pytest.raises(oxcart.NoSuchFunction):
        oxcart.Rollout(Counter, 2, remote.act, length=2)
    with pytest.raises(ValueError, match='a remote policy needs inference="central"'):
        oxcart.Rollout(Counter, 2, remote.act, length=2, inference="workers")
    server.define("act", lambda obs: 1 / 0, batch=oxcart.Batching(8, mode="cat"))
    rollout = oxcart.Rollout(Counter, 2, remote.act, length=2)
    with rollout, pytest.raises(oxcart.RemoteError, match="ZeroDivisionError"):
        next(rollout)


COPIED = [("central", 1), ("workers", 0)]


def biases(policy, bias, inference, ahead):
    """Those that the policy saw in each unroll, where version k has a bias of k."""
    found = []
    with oxcart.Rollout(Counter, 2, policy, length=3, inference=inference, ahead=ahead) as rollout:
        for version in range(4):
            nn.init.constant_(bias, version)
            found.append(next(rollout)["bias"].unique().tolist())
    return found


@pytest.mark.parametrize(("inference", "ahead"), COPIED)
def test_an_imported_function_takes_its_global_model_along(inference, ahead):
    found = biases(agent.act, agent.model.bias, inference, ahead)
    assert found == [[max(0, k - ahead)] for k in range(4)]


@pytest.mark.parametrize(("inference", "ahead"), COPIED)
def test_so_does_one_whose_model_is_parametrized(inference, ahead):
    model = nn.utils.parametrizations.weight_norm(nn.Linear(1, 1))

    def act(obs):
        return {"action": ones(obs), "bias": model(torch.zeros(len(obs), 1))[:, 0]}

    assert biases(act, model.bias, inference, ahead) == [[max(0, k - ahead)] for k in range(4)]


@pytest.mark.parametrize(("inference", "ahead"), COPIED)
@pytest.mark.parametrize("policy", [agent.Acting(), lambda obs: agent.act(obs)])
def test_weights_that_cannot_follow_are_an_error(policy, inference, ahead):
    with pytest.raises((ValueError, oxcart.Error), match="cannot be copied with it"):
        biases(policy, agent.model.bias, inference, ahead)


def draws(policy, seed, **options):
    with oxcart.Rollout(Counter, 4, policy, length=3, seed=seed, num_workers=2, **options) as made:
        found = []
        for _ in range(3):
            found.append(next(made)["draws"])
            torch.rand(random.randrange(1, 9)), np.random.rand(random.randrange(1, 9))  # Training.
    return torch.cat(found)


@pytest.mark.parametrize(("inference", "ahead"), MODES[:3])
def test_a_random_policy_repeats_with_a_seed_and_only_then(inference, ahead):
    def sample(obs):
        zeros = torch.zeros(len(obs), dtype=torch.float64)
        choice = torch.distributions.Categorical(logits=torch.zeros(len(obs), 10)).sample()
        normal = torch.distributions.Normal(zeros, 1)
        beta = torch.distributions.Beta(zeros + 2, 2).sample()
        drawn = normal.sample(), normal.rsample(), beta, torch.rand_like(zeros) + choice
        return {"action": choice, "draws": torch.stack(drawn, 1)}

    runs = [draws(sample, seed, inference=inference, ahead=ahead) for seed in (1, 1, 7, None, None)]
    assert runs[0].equal(runs[1])
    others = torch.stack(runs[1:])
    assert len(others.unique()) == others.numel()  # No worker, unroll or run repeats another.


GLOBAL_DRAWS = {
    "numpy": lambda count: np.random.rand(count),
    "python": lambda count: np.array([random.random() for _ in range(count)]),
    "gumbel": lambda count: nn.functional.gumbel_softmax(torch.zeros(count, 2).double())[:, 0],
    "dropout": lambda count: (
        nn.functional.dropout(torch.ones(count, 40)).double() @ 2.0 ** torch.arange(40).double()
    ),
}


@pytest.mark.parametrize(("inference", "ahead"), [("central", 0), ("central", 2), ("workers", 0)])
@pytest.mark.parametrize("kind", GLOBAL_DRAWS)
def test_so_does_one_that_draws_from_a_global_generator(kind, inference, ahead):
    def sample(obs):
        return {"action": ones(obs), "draws": draw(len(obs))}

    draw = GLOBAL_DRAWS[kind]
    first, second = (draws(sample, 1, inference=inference, ahead=ahead) for _ in range(2))
    assert first.equal(second) and len(first.unique()) == first.numel()


def test_a_seeded_policy_that_uses_torchs_samplers_still_runs_ahead():
    calls = []

    def sample(obs):
        calls.append(len(obs))
        return torch.randint(10, obs.shape)

    with oxcart.Rollout(Counter, 1, sample, length=3, seed=0, ahead=2) as rollout:
        next(rollout)
        eventually(lambda: len(calls) == 9)


@pytest.mark.parametrize("ahead", [0, 1])
def test_a_seeded_policy_leaves_the_trainings_random_numbers_alone(ahead):
    def states():
        return torch.get_rng_state().tolist(), np.random.get_state()[1].tolist(), random.getstate()

    def sample(obs):
        return torch.randint(10, obs.shape)

    with oxcart.Rollout(Counter, 2, sample, length=3, seed=0, ahead=ahead) as rollout:
        before = states()
        take(rollout, 2)
        assert states() == before
