"""What a step does beside the mean gradient: buffers, overflows, metrics, and its exact size."""

import copy
import math
import random
import time
from collections import defaultdict, namedtuple
from contextlib import suppress

import numpy as np
import pytest
import torch
from support.compare import assert_same
from support.groups import BACKENDS, await_members, small_model, weights_of
from support.waiting import PATIENCE, eventually, in_background, in_threads
from torch import nn

import oxcart


class Member:
    def __init__(self, group, model=None, optimizer=None, **options):
        self.model = copy.deepcopy(model) if model else small_model(0)
        self.optimizer = (optimizer or sgd)(self.model.parameters())
        self.accumulator = oxcart.Accumulator(group, self.model, self.optimizer, **options)

    def step(self, inputs, **options):
        self.model(inputs).square().mean().backward()
        return self.accumulator.step(len(inputs), **options)


def sgd(parameters):
    return torch.optim.SGD(parameters, lr=0.1)


def step_all(members, inputs, **options):
    return in_threads(len(members), lambda rank: members[rank].step(inputs[rank], **options))


def noise(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


class Normed(nn.Sequential):
    def __init__(self):
        super().__init__(nn.BatchNorm1d(4), small_model(0))
        self.register_buffer(
            "constant", noise(9).double().index_fill(0, torch.tensor(0), -math.inf)
        )
        self.register_buffer("rows", torch.zeros((), dtype=torch.long))
        self.register_buffer("cache", torch.zeros(1), persistent=False)

    def forward(self, inputs):
        self.rows += len(inputs)
        self.cache = torch.ones(len(inputs))
        return super().forward(inputs)


@pytest.mark.parametrize("backend", BACKENDS)
def test_float_buffers_are_the_weighted_mean_and_the_rest_agree(club, backend):
    members = [Member(group, Normed()) for group in club.found(3, backend=backend)]
    inputs, expected = [noise(3, 4), noise(7, 4) + 3], torch.zeros(4)
    for step in (1, 2, 3):
        passing = in_background(members[2].accumulator.step, 0)
        assert step_all(members[:2], inputs) == [True, True] and passing.result(PATIENCE)
        expected = expected.lerp(torch.cat(inputs).mean(0), 0.1)
        torch.testing.assert_close(members[0].model[0].running_mean, expected)
        assert members[0].model[0].num_batches_tracked == step
        for member in members:
            assert_same(member.model.state_dict(), members[0].model.state_dict())
    assert_same(members[0].model.constant, Normed().constant)
    assert [len(member.model.cache) for member in members] == [3, 7, 1]


def test_a_member_that_leaves_a_buffer_alone_counts_with_its_old_value(club):
    members = [Member(group, Normed()) for group in club.found(2)]
    inputs = [noise(3, 4) + 3, noise(9, 4)]
    step_all(members, inputs)
    before = members[1].model.eval()[0].running_mean.clone()
    step_all(members, inputs)
    for member in members:
        torch.testing.assert_close(
            member.model[0].running_mean, before.lerp(inputs[0].mean(0), 0.025)
        )


def test_buffers_that_do_not_change_do_not_travel(club):
    model = small_model(0)
    model.register_buffer("table", noise(1 << 18).sqrt())  # Half of it is NaN.
    groups = club.found(2)
    members = [Member(group, model) for group in groups]
    sent = []
    for _ in range(2):
        step_all(members, [noise(3, 4)] * 2)
        sent.append(club.peers[groups[1]].stats()["bytes_sent"])
    assert sent[1] - sent[0] < 1 << 14


def test_buffers_agree_under_overlap(club):
    members = [Member(group, Normed(), overlap=True) for group in club.found(2)]
    for _ in range(40):
        step_all(members, [noise(8, 4) * 1e-3, noise(8, 4) * 1e-3 + 4])
    in_threads(2, lambda rank: members[rank].accumulator.flush())
    assert_same(members[1].model.state_dict(), members[0].model.state_dict())
    assert members[0].model[0].num_batches_tracked == 40
    assert members[0].model[0].running_mean.tolist() == pytest.approx([2] * 4, abs=0.3)


@pytest.mark.parametrize("bad", [math.inf, math.nan])
@pytest.mark.parametrize("good_steps", [0, 1])
def test_all_skip_a_step_that_is_not_finite(club, caplog, bad, good_steps):
    members = [Member(group, Normed(), torch.optim.Adam, clip=1) for group in club.found(2)]
    good = [noise(3, 4), noise(3, 4, seed=1)]
    for _ in range(good_steps):
        step_all(members, good)
    before = weights_of(members[0].model)
    assert step_all(members, [good[0] * bad, good[1]]) == [False, False]
    assert [weights_of(member.model) for member in members] == [before] * 2
    assert step_all(members, good) == [True, True]
    for member in members:
        assert (member.accumulator.version, member.accumulator.skipped) == (good_steps + 1, 1)
        assert member.model[0].running_var.isfinite().all()
        assert_same(member.model.state_dict(), members[0].model.state_dict())
    assert caplog.text.count("a step is skipped, since a gradient is not finite") == 2


def test_a_large_finite_gradient_is_not_skipped(club):
    member = Member(club.join("alone"))
    member.model[0].weight.grad = torch.full((8, 4), 3e38)
    assert member.accumulator.step(1)


def test_a_scaler_runs_as_it_does_in_one_process(club):
    def new_scaler():
        return torch.amp.GradScaler("cpu", init_scale=2.0**20, growth_interval=2)

    def backward(model, scaler, inputs):
        with torch.autocast("cpu", torch.float16):
            outputs = model(inputs)
        scaler.scale(outputs.float().square().mean()).backward()

    scalers = [new_scaler() for _ in range(2)]
    groups = club.found(2)
    members = [Member(g, scaler=s, clip=0.05) for g, s in zip(groups, scalers, strict=True)]
    model, scaler, inputs = small_model(0), new_scaler(), noise(6, 4)
    optimizer = sgd(model.parameters())

    def step(rank):
        backward(members[rank].model, scalers[rank], inputs)
        return members[rank].accumulator.step(len(inputs))

    for _ in range(12):
        in_threads(2, step)
        optimizer.zero_grad()
        backward(model, scaler, inputs)
        scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(model.parameters(), 0.05)
        scaler.step(optimizer)
        scaler.update()
        assert [each.state_dict() for each in scalers] == [scaler.state_dict()] * 2
    assert 0 < members[0].accumulator.skipped == 12 - members[0].accumulator.version < 12
    torch.testing.assert_close(members[1].model.state_dict(), model.state_dict())

    backward(members[0].model, scalers[0], inputs)
    scalers[0].unscale_(members[0].optimizer)
    with pytest.raises(ValueError, match="unscales the gradients itself"):
        members[0].accumulator.step(6)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("optimizer", [torch.optim.SparseAdam, torch.optim.Adagrad])
@pytest.mark.filterwarnings("ignore:Sparse invariant checks")
def test_a_sparse_embedding_trains_as_in_one_process(club, backend, optimizer):
    model = nn.Embedding(1 << 14, 4, sparse=True)
    groups = club.found(2, backend=backend)
    members = [Member(group, model, optimizer, batch_size=6) for group in groups]
    single = optimizer(model.parameters())

    for seed in range(4):
        rows = torch.randint(9, (6,), generator=torch.Generator().manual_seed(seed))
        sent = club.peers[groups[1]].stats()["bytes_sent"]
        assert step_all(members, rows.split(3)) == [True, True]
        single.zero_grad()
        model(rows).square().mean().backward()
        single.step()
    torch.testing.assert_close(members[0].model.weight, model.weight)
    assert weights_of(members[0].model) == weights_of(members[1].model)
    if optimizer is torch.optim.SparseAdam:
        assert club.peers[groups[1]].stats()["bytes_sent"] - sent < 1 << 12


@pytest.mark.parametrize(
    ("size", "batch_size", "overlap"),
    [(2, 128, False), (3, 128, False), (2, 64, False), (2, 128, True)],
)
def test_equal_shares_fill_a_batch_exactly(club, size, batch_size, overlap):
    members = [Member(group, batch_size=batch_size, overlap=overlap) for group in club.found(size)]

    def train(rank):
        sizes, luck = [], random.Random(rank)
        while members[rank].accumulator.version < 12:
            time.sleep(luck.random() * rank / 200)
            if members[rank].step(noise(32, 4)):
                sizes.append(members[rank].accumulator.samples)
        return sizes

    assert in_threads(size, train) == [[batch_size] * 12] * size


def test_a_member_that_is_slow_to_load_the_state_still_brings_its_share(club):
    steps = [0, 0]

    class SlowToLoad:
        def state_dict(self):
            return {"id": id(self)}

        def load_state_dict(self, state):
            eventually(lambda: max(steps) >= 2)  # The other has begun the round.

    members = [
        Member(group, batch_size=128, overlap=True, extra={"slow": SlowToLoad()})
        for group in club.found(2)
    ]

    def train(rank):
        while not members[rank].step(noise(32, 4)):
            steps[rank] += 1
        return members[rank].accumulator.samples

    assert in_threads(2, train) == [128, 128]


def test_a_share_that_does_not_come_is_made_up_for(club):
    busy, idle = members = [Member(group, batch_size=8) for group in club.found(2)]

    def train(member, shares):
        while not (member.step(noise(2, 4)) if shares else member.accumulator.step(0)):
            shares -= shares > 0
        return member.accumulator.samples

    assert in_threads(2, lambda rank: train(members[rank], 9)) == [8, 8]
    assert not idle.step(noise(2, 4))
    assert not busy.step(noise(2, 4))
    filling = in_background(train, busy, 9)
    time.sleep(0.1)  # Long enough, mostly, for it to count on the other's next share.
    assert train(idle, 0) == filling.result(PATIENCE) == 8


def test_a_member_with_no_samples_does_not_wait_for_anothers_share(club):
    busy, idle = members = [Member(group, batch_size=4) for group in club.found(2)]
    in_threads(2, lambda rank: members[rank].step(noise(2, 4)))
    assert not idle.accumulator.step(0)
    assert not busy.step(noise(2, 4))
    assert not idle.accumulator.step(0)
    filling = in_background(busy.step, noise(2, 4))
    eventually(lambda: idle.accumulator.step(0))
    assert filling.result(PATIENCE) and idle.accumulator.samples == 4


Losses = namedtuple("Losses", "policy value")


def test_metrics_are_the_weighted_mean_of_those_that_have_them(club):
    members = [Member(group) for group in club.found(3)]
    assert members[0].accumulator.metrics is None
    loss = torch.ones((), requires_grad=True)
    given = [
        (1, {"loss": loss * 1, "parts": Losses(0, np.zeros(2, np.float32)), "rare": None}),
        (
            3,
            {
                "parts": Losses(2, np.full(2, 4, np.float32)),
                "loss": loss * 5,
                "rare": torch.tensor(7),
            },
        ),
        (0, {"loss": math.nan}),
    ]
    assert all(
        in_threads(3, lambda r: members[r].accumulator.step(given[r][0], metrics=given[r][1]))
    )
    for member in members:
        parts = Losses(1.5, np.full(2, 3, np.float32))
        expected = {"loss": torch.tensor(4.0), "parts": parts, "rare": torch.tensor(7.0).double()}
        assert_same(member.accumulator.metrics, expected)
    step_all(members, [noise(1, 4)] * 3)
    assert members[0].accumulator.metrics is None


def test_metrics_of_different_types_are_not_narrowed(club):
    members = [Member(group) for group in club.found(2)]
    half, big = torch.zeros((), dtype=torch.half), 2.0**20
    given = [
        {"python": half, "brain": half, "numpy": 0.1},
        defaultdict(float, python=big, brain=torch.tensor(big).bfloat16(), numpy=np.float16(1)),
    ]
    assert all(in_threads(2, lambda rank: members[rank].step(noise(1, 4), metrics=given[rank])))
    mean = torch.tensor(big / 2)
    expected = {"python": mean.double(), "brain": mean, "numpy": np.float64(0.55)}
    for member in members:
        assert_same(member.accumulator.metrics, expected)


def test_metrics_cover_all_the_shares_of_a_step_and_reach_a_joiner(club):
    groups = club.found(1)
    founder = Member(groups[0], batch_size=4)
    assert not founder.step(noise(1, 4), metrics={"loss": 8, "once": 1})
    assert founder.step(noise(3, 4), metrics={"loss": 0})
    assert founder.accumulator.metrics == {"loss": 2, "once": 1}
    groups.append(club.join("joiner"))
    members = [founder, Member(groups[1], batch_size=4)]
    await_members(groups, 2)
    assert in_threads(2, lambda r: members[r].step(noise(4, 4), metrics=10.0**r)) == [True, True]
    assert [member.accumulator.metrics for member in members] == [1, 1]  # The joiner's were stale.


def test_bad_metrics_are_named_and_lose_no_gradient(club):
    members = [Member(group) for group in club.found(2)]
    with pytest.raises(oxcart.BatchError, match=r"metrics must be numbers.*'name'"):
        members[0].step(noise(1, 4), metrics={"name": "text"})
    assert members[0].model[0].weight.grad is not None

    def clash(rank):
        with pytest.raises(oxcart.BatchError, match="different shapes at 'x'"):
            members[rank].step(noise(1, 4), metrics={"x": torch.ones(rank + 2)})

    in_threads(2, clash)
    assert step_all(members, [noise(1, 4)] * 2, metrics={"x": 1}) == [True, True]
    assert (members[0].accumulator.samples, members[0].accumulator.metrics) == (4, {"x": 1})


def test_a_step_under_inference_mode_spoils_no_later_one(club):
    members = [Member(group, Normed(), torch.optim.Adam) for group in club.found(2)]

    def step(rank):
        members[rank].model(noise(3, 4, seed=rank)).sum().backward()
        with torch.inference_mode():
            return members[rank].accumulator.step(3)

    assert in_threads(2, step) == step_all(members, [noise(3, 4)] * 2) == [True, True]


@pytest.mark.parametrize(("stuck", "batch_size"), [(0, None), (2, 3)])
def test_the_group_goes_on_without_a_member_that_stops_stepping(club, caplog, stuck, batch_size):
    groups = club.found(3, timeout=1)
    members = [Member(group, batch_size=batch_size) for group in groups]

    def train(member, version):
        errors = []
        while member.accumulator.version < version:
            try:
                member.step(noise(1, 4))
            except oxcart.Timeout as error:
                errors.append(str(error))
        return errors

    in_threads(3, lambda rank: train(members[rank], 1))
    sleeper, name = members.pop(stuck), club.peer_name(f"m{stuck}")
    assert all(len(errors) <= 2 for errors in in_threads(2, lambda rank: train(members[rank], 3)))
    assert name not in groups[1].members and groups[stuck].members == []
    eventually(lambda: f"goes on without '{name}'" in caplog.text)

    waking = in_background(train, sleeper, 5)
    await_members(groups, 3)
    in_threads(2, lambda rank: train(members[rank], 5))
    waking.result(PATIENCE)
    assert groups[1].members[-1] == name
    assert weights_of(sleeper.model) == weights_of(members[0].model)


def test_a_joiner_does_not_go_on_without_the_only_member_that_has_the_state(club):
    groups = club.found(1)
    founder = Member(groups[0])
    assert founder.step(noise(1, 4))
    groups.append(club.join("joiner", timeout=0.5))
    joiner = Member(groups[1], small_model(1))
    await_members(groups, 2)
    for _ in range(3):  # The founder evaluates.
        with pytest.raises(oxcart.Timeout, match=r"did not take part in time[^;]*$"):
            joiner.step(noise(1, 4))

    def train(member):
        while member.accumulator.version < 2:
            with suppress(oxcart.Timeout):
                member.step(noise(1, 4))

    in_threads(2, lambda rank: train((founder, joiner)[rank]))
    assert groups[1].members[0] == club.peer_name("m0")
    assert weights_of(joiner.model) == weights_of(founder.model)
