"""A joiner and a resumed run go on with the bits of a member that never left."""

import dataclasses
import enum
import io
import itertools
import random
import threading
from collections import Counter, defaultdict, deque, namedtuple
from datetime import datetime, timedelta
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from support.compare import assert_same
from support.groups import await_members
from support.processes import is_in_shared_memory
from support.waiting import in_threads
from torch import nn, optim
from torch.ao.quantization import default_per_channel_weight_fake_quant
from torch.optim import lr_scheduler as schedulers
from torch.optim.swa_utils import SWALR, AveragedModel

import oxcart


class Net(nn.Module):
    """It has a channels_last convolution, and tied, transposed, frozen and unused weights."""

    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(3, 4, 2).to(memory_format=torch.channels_last)
        self.norm = nn.BatchNorm2d(4)
        self.first, self.tied, self.unused = (nn.Linear(4, 4, bias=False) for _ in range(3))
        self.tied.weight = self.first.weight
        self.transposed = nn.Parameter(torch.randn(5, 4).t())
        self.frozen = nn.Parameter(torch.randn(5, 5), requires_grad=False)

    def forward(self, data):
        x = torch.randn(4, 3, 3, 3, generator=data).to(self.frozen.dtype)
        x = self.norm(self.conv(x)).relu().mean((2, 3))
        return (self.tied(self.first(x).tanh()) @ self.transposed @ self.frozen).square().mean()


class Run:
    def __init__(self, group, seed, make_model, make_optimizer, make_extra, **options):
        with torch.random.fork_rng([]):
            torch.manual_seed(seed)
            self.model = make_model()
        self.optimizer = make_optimizer(self.model)
        self.extra = make_extra(self)
        self.scaler = torch.amp.GradScaler(
            "cpu", growth_interval=3, enabled=options.pop("amp", False)
        )
        if self.scaler.is_enabled():
            options["scaler"] = self.scaler
        self.accumulator = oxcart.Accumulator(
            group, self.model, self.optimizer, extra=self.extra, **options
        )

    def train_to(self, version, samples=4):
        while (now := self.accumulator.version) < version:
            if samples:
                self.scaler.scale(self.model(torch.Generator().manual_seed(now))).backward()
            if self.accumulator.step(samples):
                for each in self.extra.values():
                    is_plateau = isinstance(each, schedulers.ReduceLROnPlateau)
                    each.step(*[self.accumulator.version % 3] * is_plateau)

    def state(self):
        """From the objects themselves, and not through the code that is tested."""
        optimizers = self.optimizer if isinstance(self.optimizer, list) else [self.optimizer]
        return {
            "model": self.model.state_dict(),
            "buffers": dict(self.model.named_buffers()),
            "optimizers": [each.state_dict() for each in optimizers],
            "extra": {name: each.state_dict() for name, each in self.extra.items()},
            "scaler": self.scaler.state_dict(),
        }


def through_a_file(state):
    file = io.BytesIO()
    torch.save(state, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


def adam(model, **options):
    return optim.Adam(model.parameters(), **options)


@pytest.fixture
def go_on(club):
    """Returns the founder, the joiner and the resumed run, once it has compared them."""

    def check(
        make_model=Net,
        make_optimizer=adam,
        make_extra=lambda run: {},
        compares_extra=True,
        **options,
    ):
        def start(group, seed):
            return Run(group, seed, make_model, make_optimizer, make_extra, **options)

        groups = club.found(1)
        apart = oxcart.Group(club.peers[groups[0]], f"{club.name} apart", backend="oxcart")
        founder, resumed = start(groups[0], 0), start(apart, 1)
        founder.train_to(4)
        resumed.accumulator.load_state_dict(through_a_file(founder.accumulator.state_dict()))
        groups.append(club.join("joiner"))
        joiner = start(groups[1], 2)
        await_members(groups, 2)
        resumed.train_to(12)
        in_threads(2, lambda rank: joiner.train_to(12, 0) if rank else founder.train_to(12))
        left_out = {} if compares_extra else {"extra": None}
        assert_same(joiner.state() | left_out, founder.state() | left_out, "joiner")
        assert_same(resumed.state() | left_out, founder.state() | left_out, "resumed")
        assert all(each.isfinite().all() for each in founder.model.parameters())
        return founder, joiner, resumed

    return check


def subclasses_in(module, base):
    found = (getattr(module, name) for name in module.__all__)
    return [cls for cls in found if isinstance(cls, type) and base in cls.__mro__[1:]]


def in_two_groups(cls, model, **options):
    parameters = [each for each in model.parameters() if cls is not optim.Muon or each.dim() == 2]
    return cls(
        [{"params": parameters[:2]}, {"params": parameters[2:], "weight_decay": 0.1}], **options
    )


OPTIMIZERS = {
    **{
        cls.__name__: partial(in_two_groups, cls)
        for cls in subclasses_in(optim, optim.Optimizer)
        if cls not in (optim.LBFGS, optim.SparseAdam)
    },
    **{
        f"fused {cls.__name__}": partial(in_two_groups, cls, fused=True)
        for cls in (optim.Adam, optim.AdamW, optim.Adagrad)
    },
    "fused SGD": partial(in_two_groups, optim.SGD, fused=True, momentum=0.9),
    "foreach NAdam": partial(in_two_groups, optim.NAdam, foreach=True),
    "centered RMSprop": partial(in_two_groups, optim.RMSprop, centered=True, momentum=0.5),
    "tensor lr": lambda model: in_two_groups(
        optim.Adam, model, lr=torch.tensor(0.01), amsgrad=True
    ),
}


class Decay:
    """A function with a state of its own."""

    def __init__(self):
        self.calls = 0

    def __call__(self, step):
        self.calls += 1
        return 1 / (1 + self.calls)


def in_sequence(optimizer):
    stages = schedulers.LinearLR(optimizer, 0.1), schedulers.MultiStepLR(optimizer, [1, 1, 3], 0.5)
    return schedulers.SequentialLR(optimizer, list(stages), [6])


def chained(optimizer):
    both = schedulers.MultiStepLR(optimizer, [2, 7]), schedulers.ExponentialLR(optimizer, 0.9)
    return schedulers.ChainedScheduler(both)


SCHEDULERS = {
    "SequentialLR": in_sequence,
    "ChainedScheduler": chained,
    "LambdaLR": lambda o: schedulers.LambdaLR(o, [lambda step: np.cos(step / 20), Decay()]),
    "MultiplicativeLR": lambda o: schedulers.MultiplicativeLR(o, lambda _: np.float32(0.9)),
    "StepLR": lambda o: schedulers.StepLR(o, 3),
    "MultiStepLR": lambda o: schedulers.MultiStepLR(o, [2, 6, 6]),
    "ConstantLR": lambda o: schedulers.ConstantLR(o, total_iters=6),
    "LinearLR": lambda o: schedulers.LinearLR(o, total_iters=8),
    "ExponentialLR": lambda o: schedulers.ExponentialLR(o, 0.9),
    "PolynomialLR": lambda o: schedulers.PolynomialLR(o, 20, 2),
    "CosineAnnealingLR": lambda o: schedulers.CosineAnnealingLR(o, 7),
    "CosineAnnealingWarmRestarts": lambda o: schedulers.CosineAnnealingWarmRestarts(o, 3, 2),
    "ReduceLROnPlateau": lambda o: schedulers.ReduceLROnPlateau(o, patience=2, cooldown=1),
    "CyclicLR": lambda o: schedulers.CyclicLR(o, 1e-3, 1e-2, 3, scale_fn=Decay(), **cycling(o)),
    "OneCycleLR": lambda o: schedulers.OneCycleLR(o, 1e-2, 20, three_phase=True, **cycling(o)),
    "SWALR": lambda o: SWALR(o, 1e-2, 8),
}


def cycling(optimizer):
    return {"cycle_momentum": bool({"momentum", "betas"} & optimizer.defaults.keys())}


def test_the_schedulers_are_all_of_torchs():
    assert {cls.__name__ for cls in subclasses_in(schedulers, schedulers.LRScheduler)} < {
        *SCHEDULERS
    }


PAIRS = [
    *zip(OPTIMIZERS, itertools.cycle(SCHEDULERS)),
    *(("fused Adam", name) for name in ("SequentialLR", "OneCycleLR", "CyclicLR")),
    ("tensor lr", "ExponentialLR"),
]


@pytest.mark.parametrize(("optimizer", "scheduler"), PAIRS)
def test_every_optimizer_and_scheduler(go_on, optimizer, scheduler):
    go_on(Net, OPTIMIZERS[optimizer], lambda run: {"lr": SCHEDULERS[scheduler](run.optimizer)})


def test_an_optimizer_that_needs_a_closure_is_refused(club):
    model = Net()
    with pytest.raises(TypeError, match="LBFGS computes the loss again"):
        oxcart.Accumulator(club.join("alone"), model, optim.LBFGS(model.parameters()))


class MasterWeights(optim.Optimizer):
    def __init__(self, model):
        super().__init__(model.parameters(), {"lr": 0.01, "dtype": torch.float32})

    def step(self):
        (group,) = self.param_groups
        for parameter in (each for each in group["params"] if each.grad is not None):
            state = self.state[parameter]
            state.setdefault("rounding", "nearest")
            master = state.setdefault("master", parameter.to(group["dtype"]))
            parameter.copy_(master.sub_(parameter.grad, alpha=group["lr"]))


@pytest.mark.parametrize(
    "optimizer",
    [MasterWeights, OPTIMIZERS["NAdam"], OPTIMIZERS["ASGD"]],
    ids=["own", "NAdam", "ASGD"],
)
def test_the_state_of_narrow_weights_is_not_cast(go_on, optimizer):
    go_on(lambda: Net().bfloat16(), optimizer)


def test_a_checkpoint_may_be_loaded_in_another_precision(club):
    (group,) = club.found(1)
    wide = Run(group, 0, Net, adam, lambda run: {})
    wide.train_to(1)
    narrow = Run(group, 1, lambda: Net().bfloat16(), adam, lambda run: {})
    narrow.accumulator.load_state_dict(wide.accumulator.state_dict())
    narrow.train_to(2)
    assert narrow.optimizer.state[narrow.model.transposed]["exp_avg"].dtype == torch.bfloat16


class Versioned(nn.Linear):
    """Before version 2 it kept half its weight. It has state of the two unusual kinds as well."""

    _version = 2

    def __init__(self):
        super().__init__(4, 4)
        self.register_buffer("drift", torch.randn(4), persistent=False)
        self.register_buffer("ones", torch.ones(1).expand(4), persistent=False)
        self.projection = {"matrix": np.random.default_rng(torch.initial_seed()).random((4, 4))}

    def forward(self, data):
        self.drift = self.drift * 0.9 + 0.1
        x = torch.randn(4, 4, generator=data) @ torch.tensor(self.projection["matrix"]).float()
        return super().forward(x + self.drift).square().mean()

    def get_extra_state(self):
        return self.projection

    def set_extra_state(self, state):
        self.projection = state

    def _load_from_state_dict(self, state, prefix, metadata, *others):
        if metadata.get("version", 1) < 2:
            state[f"{prefix}weight"] = 2 * state[f"{prefix}weight"]
        super()._load_from_state_dict(state, prefix, metadata, *others)


def test_versions_extra_state_and_buffers_that_are_not_persistent(go_on):
    go_on(Versioned)


def test_a_buffer_that_is_not_persistent_need_not_be_able_to_travel(club):
    def make_model():
        model = Net()
        model.register_buffer("meta", torch.empty(3, device="meta"), persistent=False)
        model.register_buffer("lazy", nn.UninitializedBuffer(), persistent=False)
        model.register_buffer("missing", torch.tensor(torch.nan).expand(3), persistent=False)
        return model

    runs = [
        Run(group, seed, make_model, adam, lambda run: {})
        for seed, group in enumerate(club.found(2))
    ]
    in_threads(2, lambda rank: runs[rank].train_to(2))
    runs[1].accumulator.load_state_dict(through_a_file(runs[0].accumulator.state_dict()))
    assert_same(runs[1].model.state_dict(), runs[0].model.state_dict())


def test_a_scalers_state(go_on):
    _, joiner, _ = go_on(amp=True, clip=0.1)
    assert joiner.scaler.get_scale() == 2.0**20


class Recommender(nn.Module):
    def __init__(self):
        super().__init__()
        self.items, self.head = nn.Embedding(20, 4, sparse=True), nn.Linear(4, 1)

    def forward(self, data):
        return self.head(self.items(torch.randint(20, (4,), generator=data))).square().mean()


def test_a_checkpoint_of_other_parameter_groups_changes_nothing(club):
    (group,) = club.found(1)
    ours = Run(group, 0, Net, adam, lambda run: {}, key="ours")
    theirs = Run(group, 1, Net, OPTIMIZERS["Adam"], lambda run: {})
    before = through_a_file(ours.state())
    with pytest.raises(ValueError, match=r"groups have \[\[8\]\] parameters here, but \[\[2, 6"):
        ours.accumulator.load_state_dict(theirs.accumulator.state_dict())
    assert_same(ours.state(), before)


def test_several_optimizers(go_on):
    go_on(Recommender, lambda m: [optim.SparseAdam(m.items.parameters()), adam(m.head)], clip=0.1)


class Average(AveragedModel):
    def __init__(self, run):
        super().__init__(run.model, use_buffers=False)
        self.step = partial(self.update_parameters, run.model)


def test_an_averaged_model(go_on):
    go_on(make_extra=lambda run: {"average": Average(run)})


def test_a_language_model(go_on):
    import transformers  # It takes seconds, which only this test need spend.

    class Tiny(transformers.LlamaForCausalLM):
        def forward(self, data):
            tokens = torch.randint(32, (4, 6), generator=data)
            return super().forward(tokens, labels=tokens).loss

    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2, "vocab_size": 32}
    config = transformers.LlamaConfig(num_hidden_layers=1, tie_word_embeddings=True, **sizes)
    go_on(
        lambda: Tiny(config),
        partial(adam, fused=True),
        lambda run: {"lr": transformers.get_cosine_schedule_with_warmup(run.optimizer, 2, 20)},
    )


class Phase(enum.Enum):
    EARLY, LATE = range(2)


@dataclasses.dataclass(frozen=True)
class Best:
    score: np.float32


Span = namedtuple("Span", "low high")


class Statistics:
    """Its state is all its attributes, as a scheduler's is."""

    def __init__(self):
        self.mean, self.recent, self.seen = None, deque(maxlen=3), set()
        self.counts, self.lists, self.best = Counter(), defaultdict(list), []
        self.phase, self.folder, self.names = Phase.EARLY, None, None

    def step(self):
        count = self.counts.total()
        self.mean = np.arange(6.0).reshape(2, 3).T if self.mean is None else self.mean * 0.9
        self.recent.append(np.int16(count))
        self.seen.add(count)
        self.counts[count % 2] += 1
        self.lists[count % 5].append(torch.tensor(count))
        if count == 1:
            self.best += Best(np.float32(0.1)), Span(0, torch.device("cpu"))
            self.best += b"", bytearray(b"a"), range(1, 9, 2), datetime(2020, 1, 2), timedelta(1, 2)
            self.phase, self.folder, self.names = Phase.LATE, Path("a/b"), np.array(["a", "bc"])

    def state_dict(self):
        return dict(vars(self))

    def load_state_dict(self, state):
        vars(self).update(state)


def test_an_extras_containers_and_arrays_keep_their_types(go_on):
    _, joiner, resumed = go_on(make_extra=lambda run: {"statistics": Statistics()})
    assert (
        joiner.extra["statistics"].recent.maxlen == resumed.extra["statistics"].recent.maxlen == 3
    )


class Noise:
    """It perturbs the weights, from generators that are part of its state."""

    def __init__(self, run):
        self.weight, seed = run.model.transposed.detach(), id(self) % 2**32
        self.generators = [
            torch.Generator().manual_seed(seed),
            np.random.default_rng(seed),
            np.random.RandomState(seed),
            random.Random(seed),
        ]

    def step(self):
        first, *others = self.generators
        self.weight += torch.rand((), generator=first) * sum(each.random() for each in others) / 99

    def state_dict(self):
        return {"generators": self.generators}

    def load_state_dict(self, state):
        self.generators = state["generators"]


def test_generators_go_on_where_they_were(go_on):
    go_on(make_extra=lambda run: {"noise": Noise(run)}, compares_extra=False)


class Sized(nn.Sequential):
    """Its first batch decides the shapes of its parameters and buffers."""

    def __init__(self):
        super().__init__(nn.LazyLinear(4, bias=False), nn.LazyBatchNorm1d())

    def forward(self, data):
        return super().forward(torch.randn(4, 3, generator=data)).sin().mean()


class Observed(Sized):
    """Its observer resizes its buffers, at the first batch or on loading."""

    def __init__(self):
        nn.Sequential.__init__(self, nn.Linear(3, 4), default_per_channel_weight_fake_quant())


@pytest.mark.parametrize("model", [Sized, Observed])
def test_a_module_may_take_its_shapes_from_a_checkpoint(club, model):
    (group,) = club.found(1)
    runs = [Run(group, 0, model, adam, lambda run: {}, key=key) for key in "ab"]
    runs[0].train_to(2)
    runs[1].accumulator.load_state_dict(through_a_file(runs[0].accumulator.state_dict()))
    for run in runs:
        run.train_to(4)
    assert_same(runs[1].state(), runs[0].state())


class Warmup(schedulers.LRScheduler):
    """It holds a function, an object, and the scheduler that follows it."""

    def __init__(self, optimizer):
        self.then, self.decay = schedulers.StepLR(optimizer, 3), Decay()
        self.factor = lambda: self.decay(0) + self.then.last_epoch
        super().__init__(optimizer)

    def get_lr(self):
        self.then.last_epoch += 1
        return [self.factor() * lr for lr in self.base_lrs]


def test_a_state_may_refer_to_functions_and_objects(club):
    (group,) = club.found(1)
    runs = [
        Run(group, 0, Net, adam, lambda run: {"lr": Warmup(run.optimizer)}, key=key) for key in "ab"
    ]
    runs[0].train_to(3)
    runs[1].accumulator.load_state_dict(through_a_file(runs[0].accumulator.state_dict()))
    for run in runs:
        run.train_to(6)
    assert_same(runs[1].model.state_dict(), runs[0].model.state_dict())
    runs[0].extra["lr"].guard = threading.Lock()
    with pytest.raises(oxcart.EncodeError, match=r"lock at 'extra\.lr\.guard'"):
        runs[0].accumulator.state_dict()


def test_a_loaded_state_shares_no_memory_with_its_source(club):
    (group,) = club.found(1)
    source, other = (Run(group, 0, Net, adam, lambda run: {}, key=key) for key in "ab")
    source.train_to(1)
    other.accumulator.load_state_dict(source.accumulator.state_dict())
    before = through_a_file(source.state())
    other.train_to(2)
    assert_same(source.state(), before)


class Wide(nn.Linear):
    def __init__(self):
        super().__init__(256, 256)

    def forward(self, data):
        return super().forward(torch.randn(4, 256, generator=data)).square().mean()


def test_a_joiners_state_is_in_its_own_memory(go_on):
    _, joiner, _ = go_on(Wide)
    assert not any(map(is_in_shared_memory, joiner.optimizer.state[joiner.model.weight].values()))
