"""The containers and values of the standard library, NumPy and torch travel without pickle."""

import argparse
import enum
import math
import re
import sys
from collections import ChainMap, Counter, OrderedDict, UserDict, defaultdict, deque
from collections.abc import Mapping
from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal
from http import HTTPStatus
from pathlib import Path, PurePosixPath, PureWindowsPath
from types import MappingProxyType, SimpleNamespace
from uuid import UUID
from zoneinfo import ZoneInfo

import numpy as np
import pytest
import torch
from support.compare import assert_same
from support.corpus import EVENT, Frozen, Point
from support.waiting import PATIENCE, results
from tensordict import TensorDict, lazy_stack

import oxcart

Color = enum.Enum("Color", {"RED": 1, "CLEAR": None, "OPAQUE": object(), "a.b:c": (1, 2)})
Action = enum.IntEnum("Action", "LEFT RIGHT")
Field = enum.StrEnum("Field", "TOKENS MASK")
Access = enum.Flag("Access", "READ WRITE")

KEYS = [
    *(*Color, Action.RIGHT, Field.MASK, Access.READ | Access.WRITE, Access(0), re.I | re.M),
    *(HTTPStatus.OK, torch.bfloat16, torch.device("cuda:1"), torch.sparse_csr, torch.channels_last),
    *(Path("/a/é\udc80"), PurePosixPath("b"), PureWindowsPath("C:/c"), torch.__version__),
    *(np.dtype("f2"), np.dtype(">i4"), np.dtype("M8[s]"), EVENT, np.float32, np.bool_),
    *(frozenset(), frozenset({1, "a", (2, Action.LEFT), frozenset({None})}), range(1, 9, 2), ...),
    *(datetime(2024, 2, 29, 1, 2, 3, 4), datetime(2024, 1, 1, tzinfo=UTC), date(2024, 2, 29)),
    *(time(1, 2), timedelta(-1, 2, 3), UUID(int=7), Decimal("1.10")),
    *(Point(1, Path("d")), Frozen(Color.RED), torch.Size([2, 3])),
]
VALUES = [*KEYS, set(), {Point(1, 2), 3.5}, bytearray(b"ab"), slice(None, 3, -1)]


class Attributes(dict):
    def __init__(self, **items):
        super().__init__(items)
        self.__dict__ = self


class Labelled(OrderedDict):
    constructed = 0

    def __init__(self, label, **items):
        super().__init__(items)
        self.label = label
        Labelled.constructed += 1


class View(Mapping):
    def __init__(self, items):
        self._items = items

    def __getitem__(self, key):
        return self._items[key]

    def __iter__(self):
        return iter(self._items)

    def __len__(self):
        return len(self._items)


class Doubling(dict):
    def items(self):
        return [(key, 2 * item) for key, item in super().items()]


class Renamed(ZoneInfo):
    key = "Europe/Nowhere"


CONTAINERS = {
    "defaultdict": lambda x: defaultdict(list, x=x),
    "counter": lambda x: Counter(x=x),
    "user-dict": lambda x: UserDict(x=x),
    "proxy": lambda x: MappingProxyType({"x": x}),
    "chain": lambda x: ChainMap({"x": x}, {"x": None}),
    "attributes": lambda x: Attributes(x=x),
    "labelled": lambda x: Labelled("a", x=x),
    "enum-keys": lambda x: {Field.TOKENS: x, Color.RED: x},
    "deque": lambda x: deque([x, x], maxlen=3),
    "namespace": lambda x: SimpleNamespace(x=x),
    "arguments": lambda x: argparse.Namespace(x=x),
}
each_container = pytest.mark.parametrize("make", CONTAINERS.values(), ids=CONTAINERS)


@pytest.fixture
def echo(server, remote):
    server.define("echo", lambda tree: tree)
    return remote.echo


def test_values_arrive_as_they_were(echo):
    assert_same(echo(VALUES), VALUES)
    assert str(echo(Decimal("1.10"))) == "1.10"


def test_a_datetime_keeps_its_zone(echo):
    zone = ZoneInfo("Europe/Paris")
    repeated = [datetime(2024, 10, 27, 2, 30, tzinfo=zone, fold=fold) for fold in (0, 1)]
    sent = [*repeated, datetime(2024, 3, 31, 2, 30, tzinfo=zone), datetime.max.replace(tzinfo=zone)]
    assert repr(echo(sent)) == repr(sent)
    with pytest.raises(oxcart.EncodeError, match="no time zone 'Europe/Nowhere'"):
        echo(datetime(2024, 1, 1, tzinfo=Renamed("Europe/Paris")))


def test_values_are_keys_too(echo):
    for key in KEYS:
        [arrived] = echo({key: 1})
        assert_same(arrived, key)


def test_a_keyword_may_be_a_member_of_a_str_enum(server, remote):
    server.define("f", lambda *args, **kwargs: (args, kwargs))
    assert remote.f(**{Field.MASK: 1}) == ((), {"mask": 1})


@each_container
def test_a_container_arrives_as_its_own_type(echo, server, client, make):
    assert_same(echo(make(torch.ones(2))), make(torch.ones(2)))
    server.publish("topic", make(torch.ones(2)))
    assert_same(client.subscribe("server", "topic").wait(timeout=PATIENCE)[1], make(torch.ones(2)))


@each_container
def test_a_container_is_batched_and_split(serve_model, make):
    rows = torch.arange(6).view(3, 2)
    model, batcher = serve_model(), oxcart.Batcher(3)
    assert_same(results(model.submit_together(*map(make, rows))), list(map(make, rows)))
    for row in rows:
        batcher.stack(make(row))
    collated = oxcart.PadCollate()(list(map(make, rows)))
    chunked = oxcart.chunked(lambda tree: tree, 2)(make(rows))
    assert_same([*model.batches, batcher.get(), collated, chunked], [make(rows)] * 4)


def test_a_path_names_an_enum_key_by_its_value():
    batcher = oxcart.Batcher(2, pad={"tokens": oxcart.Pad()})
    for length in 1, 2:
        batcher.stack(UserDict({Field.TOKENS: torch.ones(length)}))
    assert batcher.get()[Field.TOKENS].data.tolist() == [[1, 0], [1, 1]]


def test_values_are_batched_as_plain_ones(serve_model):
    model = serve_model(max_size=len(VALUES), values="each")
    leaves = [value for value in VALUES if not isinstance(value, tuple | Frozen)]
    assert_same(results(model.submit_together(*leaves)), leaves)
    assert_same(model.batches, [oxcart.Each(leaves)])


def test_equal_sets_match_whatever_their_order():
    assert list({0, 8}) != list({8, 0})
    batcher = oxcart.Batcher(2)
    batcher.stack({0, 8})
    with pytest.raises(oxcart.BatchError, match="set"):
        batcher.stack({0})
    batcher.stack({8, 0})
    assert batcher.get() == {0, 8}


def test_a_mapping_is_rebuilt_without_its_constructor(echo):
    sent = Labelled("label", x=1)
    before = Labelled.constructed
    assert (echo(sent).label, Labelled.constructed) == ("label", before)
    attributes = echo(Attributes(x=1))
    attributes.y = 2
    assert (attributes.x, attributes["y"]) == (1, 2)


@pytest.mark.parametrize(
    "mapping",
    [View({"x": 2}), Doubling(x=1), defaultdict(lambda: 0, x=2), Labelled(["a", "b"], x=2)],
    ids=lambda mapping: type(mapping).__name__,
)
def test_a_mapping_that_cannot_be_rebuilt_safely_arrives_as_a_dict(echo, mapping):
    assert_same(echo(mapping), {"x": 2})


def test_within_a_process_any_mapping_keeps_its_type():
    collate = oxcart.PadCollate()
    samples = [defaultdict(lambda: "missing", x=x) for x in (1, 2)]
    batch = collate(samples)
    assert (batch["x"].tolist(), batch["y"], samples[0]) == ([1, 2], "missing", {"x": 1})
    sample = UserDict(x=1)
    sample.tags = ["a"]
    assert (collate([sample]).tags, sample) == (["a"], {"x": 1})
    assert_same(collate([View({"x": x}) for x in (1, 2)]), View({"x": torch.tensor([1, 2])}))


def test_any_kind_of_tensordict_arrives_as_one(echo):
    stack = lazy_stack([TensorDict({"x": torch.tensor(x)}) for x in (1, 2)])
    assert_same(echo(stack), TensorDict({"x": torch.tensor([1, 2])}, [2]))


def define_imported(peer):
    peer.define("echo", lambda: None)
    peer.define("type_of", lambda tree: type(tree).__name__)
    peer.define("has_imported", lambda module: module in sys.modules)


@pytest.mark.parametrize("transport", ["shm"])
def test_a_name_makes_the_receiver_import_and_call_nothing(open_link):
    server = open_link(define=define_imported).server
    for module, name in ("wave", "Stranger"), ("os", "_Environ"), ("os", "system"):
        assert server.type_of(type(name, (UserDict,), {"__module__": module})(x=1)) == "dict"
        with pytest.raises(oxcart.EncodeError, match=name):
            server.type_of(enum.Enum(name, "A", module=module).A)
    assert not server.has_imported("wave")
    with pytest.raises(oxcart.EncodeError, match="no member 'BLUE'"):
        server.type_of(enum.Enum("Color", "BLUE", module=__name__).BLUE)


def test_a_registration_comes_before_the_built_in_way(echo):
    class Window(UserDict):
        pass

    oxcart.register(Window, lambda window: (window.data, None), lambda items, _: ("own", items))
    assert echo(Window(x=1)) == ("own", {"x": 1})


def test_peers_that_allow_pickle_use_it_for_mappings_and_still_batch_them(make_peer):
    @oxcart.register
    class Registered(UserDict):
        pass

    peer = make_peer("peer", allow_pickle=True)
    peer.define("echo", lambda x: x)
    assert peer.call("peer", "echo", defaultdict(lambda: 7))["x"] == 7
    batch = oxcart.Batching(2, max_wait=math.inf)
    peer.define("total", lambda b: (b["x"] + b["x"].sum(), type(b).__name__), batch=batch)
    for cls in Registered, UserDict, Counter, ChainMap:
        futures = [peer.submit("peer", "total", cls({"x": torch.tensor(x)})) for x in (1, 2)]
        assert results(futures) == [(4, cls.__name__), (5, cls.__name__)]


def test_a_mapping_that_cannot_be_unpickled_fails_its_batched_call_alone(make_peer):
    class Broken(UserDict):
        def __reduce__(self):
            return int, ("no number",)

    peer = make_peer("peer", allow_pickle=True)
    peer.define("first", lambda b: b["x"], batch=oxcart.Batching(2))
    with pytest.raises(oxcart.EncodeError, match=r"Broken.*no number"):
        peer.call("peer", "first", Broken())
    assert peer.call("peer", "first", UserDict(x=np.arange(3))).tolist() == [0, 1, 2]


def unsorted(layout, *blocks):
    """Two rows, or two columns, with the entries at (2, 0) and (1, 2, 0)."""
    offsets, indices = torch.tensor([0, 2, 5]), torch.tensor([2, 0, 1, 2, 0])
    values = torch.arange(5.0 * math.prod(blocks)).view(5, *blocks)
    shape = (2, 3) if layout in (torch.sparse_csr, torch.sparse_bsr) else (3, 2)
    shape = [size * block for size, block in zip(shape, blocks or (1, 1), strict=True)]
    return torch.sparse_compressed_tensor(
        offsets, indices, values, shape, layout=layout, check_invariants=False
    )


def product(convert):
    a = convert(torch.rand(30, 30, generator=torch.Generator().manual_seed(0)).lt(0.2).float())
    return a @ a


def csr(offsets, indices):
    indices = torch.tensor(indices, dtype=torch.int32)
    values = torch.arange(indices.numel()).view(indices.shape)
    offsets, shape = torch.tensor(offsets, dtype=torch.int32), (*indices.shape[:-1], 2, 3)
    return torch.sparse_csr_tensor(offsets, indices, values, shape, check_invariants=False)


UNSORTED = {
    "csr-product": lambda: product(torch.Tensor.to_sparse_csr),
    "csr-product-transposed": lambda: product(torch.Tensor.to_sparse_csr).t(),
    "csr-product-as-coo": lambda: product(torch.Tensor.to_sparse_csr).to_sparse_coo(),
    "coo-product": lambda: product(torch.Tensor.to_sparse),
    "csc": lambda: unsorted(torch.sparse_csc),
    "bsr": lambda: unsorted(torch.sparse_bsr, 2, 3),
    "bsc": lambda: unsorted(torch.sparse_bsc, 2, 3),
    "batched": lambda: csr([[0, 2, 3], [0, 0, 3]], [[2, 0, 1], [1, 2, 0]]),
    "repeated": lambda: csr([0, 4, 5], [2, 0, 2, 2, 2]),
}


@pytest.mark.parametrize("make", UNSORTED.values(), ids=UNSORTED)
def test_a_sparse_tensor_with_unsorted_indices_arrives_equal(echo, make):
    sent = make()
    arrived = echo(sent)
    assert arrived.layout == sent.layout
    assert_same(arrived.to_dense(), make().to_dense())


def test_an_unsorted_product_is_published_chunked_and_batched(server, client, serve_model):
    sent = product(torch.Tensor.to_sparse_csr)
    server.publish("topic", sent)
    copies = [
        client.subscribe("server", "topic").wait(timeout=PATIENCE)[1],
        oxcart.chunked(torch.Tensor.to_dense, 7)(sent),
        *results(serve_model().submit_together(sent.to_sparse_coo(), sent.to_sparse_coo())),
    ]
    assert_same([copy.to_dense() for copy in copies], [sent.to_dense()] * 4)


def test_unsorted_indices_are_still_checked(echo):
    for indices in [3, 0, 1], [0, -1, 1]:
        with pytest.raises(oxcart.EncodeError, match="invalid sparse CSR"):
            echo(csr([0, 2, 3], indices))


def test_more_keys_than_the_receiver_remembers_arrive_each_time(server, remote):
    server.define("echo", lambda tree: tree)
    tree = {"é" * (index % 40) + str(index): index for index in range(2000)}
    assert [list(remote.echo(tree).items()) for _ in range(2)] == [list(tree.items())] * 2
