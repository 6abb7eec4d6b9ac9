import io
import signal
import threading

import pytest
import torch
from support.compare import assert_same
from support.groups import BACKENDS, await_members, small_model, weights_of
from support.waiting import PATIENCE, PROMPT, eventually, in_background, in_threads, is_blocked
from torch import nn

import oxcart

QUICK = oxcart.Limits(dead_after=2)


class Scalar:
    """One weight, which starts at 1, under SGD at a rate of 0.1."""

    def __init__(self, group, **options):
        self.model = nn.ParameterDict({"w": nn.Parameter(torch.ones(()))})
        optimizer = torch.optim.SGD(self.model.parameters(), lr=0.1)
        self.accumulator = oxcart.Accumulator(group, self.model, optimizer, **options)

    @property
    def w(self):
        return pytest.approx(self.model["w"].item())

    def step(self, gradient, samples):
        self.model["w"].grad = torch.tensor(float(gradient))
        applied = self.accumulator.step(samples)
        assert self.model["w"].grad is None
        return applied

    def pass_until_applied(self):
        eventually(lambda: self.accumulator.step(0))


class Learner:
    def __init__(self, group, seed, model=None, **options):
        self.model = model or small_model(seed)
        self.optimizer = torch.optim.Adam(self.model.parameters(), lr=0.01)
        self.scheduler = torch.optim.lr_scheduler.MultiStepLR(self.optimizer, [2, 6], gamma=0.5)
        self.data = torch.Generator().manual_seed(seed)
        self.history = {}  # Weights by version.
        extra = {"scheduler": self.scheduler}
        self.accumulator = group and oxcart.Accumulator(
            group, self.model, self.optimizer, extra=extra, **options
        )

    def backward(self, inputs):
        (self.model(inputs) - inputs.sum(1, keepdim=True)).square().mean().backward()

    def step(self, inputs=None):
        inputs = torch.randn(3, 4, generator=self.data) if inputs is None else inputs
        before = self.accumulator.version
        self.backward(inputs)
        if applied := self.accumulator.step(len(inputs)):
            self.scheduler.step()
            assert self.accumulator.version > before
            self.history[self.accumulator.version] = weights_of(self.model)
        assert self.accumulator.version >= before
        return applied

    def train_to(self, version):
        while self.accumulator.version < version:
            self.step()


def test_a_member_alone_is_plain_sgd(club):
    first, second = club.found(2)
    scalar = Scalar(first)
    step = in_background(scalar.step, 2, 1)
    assert is_blocked(step)
    second.leave()
    assert step.result(PATIENCE)
    assert (scalar.w, scalar.accumulator.version) == (0.8, 1)


@pytest.mark.parametrize("backend", BACKENDS)
def test_gradients_are_weighted_by_their_samples(club, backend):
    scalars = [Scalar(group) for group in club.found(3, backend=backend)]
    assert in_threads(3, lambda r: scalars[r].step(*[(1, 1), (5, 3), (99, 0)][r])) == [True] * 3
    assert [(s.w, s.accumulator.samples) for s in scalars] == [(0.6, 4)] * 3
    assert in_threads(3, lambda r: scalars[r].step(99, 0)) == [False] * 3
    assert [(s.w, s.accumulator.version) for s in scalars] == [(0.6, 1)] * 3


@pytest.mark.parametrize("backend", BACKENDS)
def test_it_equals_one_process_on_the_joined_batch(club, backend):
    groups = club.found(3, backend=backend)
    learners, single = [Learner(group, 0, clip=0.5) for group in groups], Learner(None, 0)
    for _ in range(10):
        inputs = torch.randn(10, 4, generator=single.data)
        parts = inputs.split([1, 3, 6])
        assert in_threads(3, lambda r, parts=parts: learners[r].step(parts[r])) == [True] * 3
        single.optimizer.zero_grad()
        single.backward(inputs)
        nn.utils.clip_grad_norm_(single.model.parameters(), 0.5)
        single.optimizer.step()
        single.scheduler.step()
    torch.testing.assert_close(learners[0].model.state_dict(), single.model.state_dict())
    assert learners[0].history == learners[1].history == learners[2].history


def test_with_a_batch_size_it_returns_false_while_samples_are_short(club):
    first, second = (Scalar(group, batch_size=8) for group in club.found(2))
    assert [first.step(1, 1), second.step(5, 3), first.step(2, 2)] == [False] * 3
    assert first.w == second.w == 1
    filling = in_background(lambda: second.step(10, 2) or second.pass_until_applied())
    first.pass_until_applied()
    filling.result(PATIENCE)
    assert [(s.w, s.accumulator.samples) for s in (first, second)] == [(0.5, 8)] * 2
    assert not first.step(1, 7)


def test_a_parameter_that_nobody_has_a_gradient_for_keeps_none(club):
    seen = []

    def step(rank, group):
        names = "all", "one", "none", "frozen", "narrow"
        model = nn.ParameterDict({name: nn.Parameter(torch.ones(2)) for name in names})
        model["frozen"].requires_grad_(False)
        model["narrow"].data = model["narrow"].data.half()
        optimizer = torch.optim.SGD(model.parameters(), lr=1, weight_decay=1)

        def look():
            seen.append({n: None if p.grad is None else p.grad.tolist() for n, p in model.items()})

        model["all"].grad = torch.ones(2).to_sparse() if rank else torch.ones(2)
        model["one"].grad = torch.ones(2) if rank else None
        model["narrow"].grad = torch.full((2,), 1000.0).half()
        assert oxcart.Accumulator(group, model, optimizer, clip=look).step(1000)
        return model["none"].tolist()

    groups = club.found(2)
    assert in_threads(2, lambda rank: step(rank, groups[rank])) == [[1, 1]] * 2
    means = {"all": [1, 1], "one": [0.5, 0.5], "none": None, "frozen": None, "narrow": [1000, 1000]}
    assert seen == [means] * 2


def test_a_joiner_gets_all_the_state_and_its_early_gradient_is_dropped(club):
    def with_buffers(seed):
        return nn.Sequential(nn.BatchNorm1d(4), small_model(seed))

    (group,) = club.found(1)
    founder = Learner(group, 0, with_buffers(0))
    founder.train_to(3)
    late_group = club.join("joiner")
    joiner = Learner(late_group, 1, with_buffers(1))
    await_members([group, late_group], 2)
    assert in_threads(2, lambda rank: (founder, joiner)[rank].step()) == [True, True]
    assert (joiner.accumulator.version, joiner.accumulator.samples) == (4, 3)
    assert joiner.optimizer.param_groups[0]["lr"] == 0.005
    ours, theirs = joiner.accumulator.state_dict(), founder.accumulator.state_dict()
    for state in (ours, theirs):
        state["extra"]["scheduler"]["milestones"] = dict(state["extra"]["scheduler"]["milestones"])
    assert_same(ours, theirs)


@pytest.mark.parametrize("versions", [(0, 0, 0), (0, 7, 7), (3, 2, 5)])
def test_the_source_has_the_highest_version_and_then_is_the_oldest(club, versions):
    learners = [Learner(group, rank) for rank, group in enumerate(club.found(3))]
    for learner, version in zip(learners, versions, strict=True):
        learner.accumulator.load_state_dict(learner.accumulator.state_dict() | {"version": version})
    expected = weights_of(learners[versions.index(max(versions))].model)
    assert in_threads(3, lambda rank: learners[rank].accumulator.step(0)) == [False] * 3
    for learner in learners:
        assert (learner.accumulator.version, weights_of(learner.model)) == (max(versions), expected)


def test_a_state_that_the_source_loads_in_mid_run_reaches_the_others(club):
    scalars = [Scalar(group) for group in club.found(2)]
    in_threads(2, lambda rank: scalars[rank].step(1, 1))
    state = scalars[0].accumulator.state_dict()
    state["optimizer"]["param_groups"][0]["lr"] = 0.5
    scalars[0].accumulator.load_state_dict(state)
    in_threads(2, lambda rank: scalars[rank].step(1, 1))
    assert [scalar.w for scalar in scalars] == [0.4, 0.4]


def test_a_parameter_may_be_frozen_while_a_member_has_a_gradient_for_it(club):
    learners = [Learner(group, 0, batch_size=6) for group in club.found(2)]
    assert not learners[0].step()
    frozen = [learner.model[0].weight.requires_grad_(False) for learner in learners]
    before = frozen[0].clone()
    in_threads(2, lambda rank: learners[rank].train_to(1))
    assert learners[0].history == learners[1].history
    assert torch.equal(frozen[0], before)


def test_a_state_that_is_too_large_is_the_joiners_error(club):
    limits = oxcart.Limits(max_message_bytes=1 << 16)
    groups = club.found(2, limits=limits)
    learners = [
        Learner(group, 0, nn.Sequential(nn.Linear(4, 4000), nn.Linear(4000, 1))) for group in groups
    ]
    source = in_background(learners[0].step)
    with pytest.raises(oxcart.EncodeError, match="max_message_bytes"):
        learners[1].step()
    groups[1].leave()
    assert source.result(PATIENCE)


def test_overlap_applies_each_round_one_call_later(club):
    scalars = [Scalar(group, overlap=True) for group in club.found(2)]
    assert in_threads(2, lambda rank: scalars[rank].step(1 + 2 * rank, 1)) == [False, False]
    assert [scalar.w for scalar in scalars] == [1, 1]
    assert scalars[0].step(1, 1)  # It waits for the last round, and not for the next.
    assert [scalar.w for scalar in scalars] == [0.8, 1]
    ahead = in_background(scalars[0].accumulator.flush)
    assert is_blocked(ahead)
    assert scalars[1].step(1, 1) and scalars[1].accumulator.flush() and ahead.result(PATIENCE)
    assert [(s.w, s.accumulator.version) for s in scalars] == [(0.7, 2)] * 2
    assert not scalars[0].accumulator.flush()


def test_a_checkpoint_resumes_a_run_exactly(club):
    (group,) = club.found(1)
    learner, file = Learner(group, 0), io.BytesIO()
    learner.train_to(3)
    torch.save(learner.accumulator.state_dict(), file)
    data = learner.data.get_state()
    learner.train_to(8)

    resumed = Learner(group, 1)
    resumed.accumulator.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    resumed.data.set_state(data)
    resumed.train_to(8)
    assert resumed.history == {version: learner.history[version] for version in range(4, 9)}
    with pytest.raises(oxcart.Error, match="give each a key"):
        learner.step()


def test_a_checkpoint_that_does_not_fit_changes_nothing(club):
    (group,) = club.found(1)
    learner = Learner(group, 0, key="ours")
    before = weights_of(learner.model)
    other = Learner(group, 1)
    other.model[2] = nn.Linear(8, 2)
    state = other.accumulator.state_dict()
    for wrong, message in [
        (state, r"'2.weight' is \(1, 8\) here, but \(2, 8\)"),
        (state | {"format": 2}, "reads format 1, not 2"),
        (state["model"], "no Accumulator's state"),
    ]:
        with pytest.raises(ValueError, match=message):
            learner.accumulator.load_state_dict(wrong)
    assert weights_of(learner.model) == before


def test_two_accumulators_share_a_group_by_their_keys(club):
    pairs = [[Scalar(group, key=key) for key in ("actor", "critic")] for group in club.found(2)]
    in_threads(4, lambda index: pairs[index // 2][index % 2].step(index, 1))
    assert [[scalar.w for scalar in pair] for pair in pairs] == [[0.9, 0.8]] * 2


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        (
            nn.Sequential(nn.Linear(4, 9), nn.Tanh(), nn.Linear(9, 1)),
            {},
            r"0\.bias.*\(8,\).*\(9,\)",
        ),
        (nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1, False)), {}, r"2\.bias"),
        (None, {"batch_size": 3}, "batch_size"),
        (None, {"clip": 1}, "clip"),
    ],
)
def test_a_mismatch_is_named_on_every_member(club, model, options, message):
    groups = club.found(2)
    learners = [Learner(groups[0], 0), Learner(groups[1], 0, model, **options)]

    def step(rank):
        with pytest.raises(oxcart.BatchError, match=message):
            learners[rank].step()

    in_threads(2, step)
    groups[1].leave()
    await_members(groups[:1], 1)
    assert learners[0].step()
    assert learners[0].accumulator.samples == 6


def test_a_member_whose_step_fails_is_mended_by_the_others(club):
    failures = [ZeroDivisionError()]

    def fail_once():
        if failures:
            raise failures.pop()

    groups = club.found(2)
    learners = [Learner(groups[0], 0, clip=fail_once), Learner(groups[1], 0, clip=lambda: None)]
    healthy = in_background(learners[1].train_to, 3)
    with pytest.raises(ZeroDivisionError):
        learners[0].step()
    learners[0].train_to(3)
    healthy.result(PATIENCE)
    assert learners[0].history == {version: learners[1].history[version] for version in (2, 3)}


def test_a_timeout_names_the_late_member_and_loses_nothing(club):
    early, late = (Scalar(group) for group in club.found(2, timeout=2))
    with pytest.raises(oxcart.Timeout, match=r"'m1-\w+' did not take part"):
        early.step(1, 1)
    assert in_threads(2, lambda rank: (early, late)[rank].step(4, 1)) == [True, True]
    assert (early.w, late.w, late.accumulator.samples) == (0.7, 0.7, 3)


def _train_for_ever(parent, ticket, options):
    torch.set_num_threads(1)
    learner = Learner(ticket.join()[1], 9, **options)
    while True:
        if learner.step():
            parent.send(learner.history.popitem())


@pytest.mark.parametrize(
    ("backend", "fault", "options"),
    [
        ("oxcart", signal.SIGKILL, {}),
        ("oxcart", signal.SIGSTOP, {"batch_size": 12, "overlap": True}),
        ("gloo", signal.SIGKILL, {"batch_size": 12}),
        ("gloo", signal.SIGSTOP, {"overlap": True}),
    ],
)
def test_losing_the_source_never_splits_a_version(club, start_child, backend, fault, options):
    member = {"backend": backend, "limits": QUICK, "min_size": 2, "timeout": 1000}
    ticket = club.ticket("source", **member | {"min_size": 1})
    source, reported = start_child(_train_for_ever, ticket, options), {}
    reported.update([source.receive()])
    groups = [club.join(f"m{rank}", **member) for rank in range(2)]
    learners, stop = [Learner(g, 0, **options) for g in groups], threading.Event()

    def train(learner):
        try:
            while True:
                learner.step()
        except oxcart.Error:
            if not stop.is_set():
                raise

    def listen_for(condition):
        while not condition():
            reported.update([source.receive()])

    running = [in_background(train, learner) for learner in learners]
    try:
        listen_for(lambda: min(len(learner.history) for learner in learners) > 10)
        source.signal(fault)
        goal = learners[0].accumulator.version + 10
        recovery = in_background(eventually, lambda: learners[1].accumulator.version > goal)
        recovery.result(QUICK.dead_after + PROMPT)
        if fault == signal.SIGSTOP:
            source.signal(signal.SIGCONT)
            listen_for(lambda: max(reported) > goal + 10)
    finally:
        stop.set()
        for group in groups:
            group.leave()
    for each in running:
        each.result(PATIENCE)
    histories = [reported, *(learner.history for learner in learners)]
    for version in set().union(*histories):
        assert len({history[version] for history in histories if version in history}) == 1
    steps = [state["step"].item() for state in learners[0].optimizer.state.values()]
    assert steps == [learners[0].accumulator.version] * 4


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"batch_size": 0}, ValueError, "batch_size must be at least 1"),
        ({"clip": 0}, ValueError, "clip must be a positive norm"),
        ({"extra": {"n": 1}}, TypeError, r"extra\['n'\] needs a state_dict"),
        ({"optimizer": torch.optim.SGD([torch.ones(1)])}, ValueError, "not the model's"),
        ({"model": None}, TypeError, "model must be a Module"),
    ],
)
def test_bad_arguments(club, options, error, message):
    model = small_model(0)
    arguments = {"model": model, "optimizer": torch.optim.SGD(model.parameters())} | options
    with pytest.raises(error, match=message):
        oxcart.Accumulator(club.join("alone"), **arguments)
