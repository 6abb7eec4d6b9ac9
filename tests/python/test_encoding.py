"""What cannot be sent, and how a receiver comes by the classes of what can."""

import enum
import sys
import threading
from collections import defaultdict, namedtuple
from dataclasses import dataclass, make_dataclass
from fractions import Fraction

import numpy as np
import pytest
import torch
from support.compare import assert_same
from support.corpus import Point
from support.processes import MIB

import oxcart


class Color(enum.IntEnum):
    RED = 1


class Text(str):
    pass


class Tripwire:
    """Unpickling one leaves a trace."""

    tripped = False

    def __reduce__(self):
        return setattr, (Tripwire, "tripped", True)


@dataclass
class Counted:
    value: int
    constructed = 0

    def __post_init__(self):
        Counted.constructed += 1


@pytest.fixture
def echo(server, remote):
    server.define("echo", lambda tree: tree)
    return remote.echo


@pytest.fixture
def echo_between(make_peer):
    def connect(sender_options, receiver_options):
        receiver, sender = make_peer(**receiver_options), make_peer(**sender_options)
        receiver.define("echo", lambda tree: tree)
        sender.connect(receiver.listen())
        return sender.remote(receiver.name).echo

    return connect


@pytest.mark.parametrize(
    "leaf",
    [object(), Fraction(1, 2), threading.Lock(), len, iter([1]), memoryview(b"")],
    ids=lambda leaf: type(leaf).__name__,
)
def test_an_unsupported_leaf_is_named_by_path_and_type(server, echo, leaf):
    with pytest.raises(oxcart.EncodeError, match=r"tree\.obs\.1") as error:
        echo(tree={"obs": [torch.zeros(2), leaf]})
    assert type(leaf).__name__ in str(error.value)
    assert echo(1) == 1
    assert server.stats()["functions"]["echo"]["calls"] == 1


def test_the_path_of_a_positional_argument_starts_with_its_position(echo):
    with pytest.raises(oxcart.EncodeError, match=r"1\.where\.y"):
        echo(None, {"where": Point(0, object())})


def test_submit_raises_for_an_unsupported_leaf_at_once(echo):
    with pytest.raises(oxcart.EncodeError, match="object"):
        echo.submit(object())


@pytest.mark.parametrize(
    "leaf",
    [np.array([{}, 1]), np.zeros(2, [("x", "O")]), torch.zeros(2, device="meta")],
    ids=["object-array", "object-field", "meta-tensor"],
)
def test_an_array_without_plain_data_is_refused(echo, leaf):
    with pytest.raises(oxcart.EncodeError, match=r"0\.payload"):
        echo({"payload": leaf})


def test_an_unsupported_dict_key_is_refused(echo):
    with pytest.raises(oxcart.EncodeError, match="Fraction"):
        echo({Fraction(1, 2): 1})
    with pytest.raises(oxcart.EncodeError, match=r"0\.seen.*Tensor"):
        echo({"seen": {torch.ones(1)}})


@pytest.mark.parametrize(
    "value",
    [
        Color.RED,
        Text("a"),
        defaultdict(list, a=[1]),
        torch.Size([2, 3]),
        torch.ones(2, 2).max(0),
        np.ma.masked_array([1, 2], [True, False]),
    ],
    ids=lambda value: type(value).__name__,
)
def test_a_subclass_never_silently_becomes_its_base(echo, value):
    try:
        outcome = echo(value)
    except oxcart.EncodeError as error:
        assert type(value).__name__ in str(error)
    else:
        assert_same(outcome, value)


def test_a_cyclic_tree_is_refused(echo):
    tree = {"children": []}
    tree["children"].append(tree)
    with pytest.raises(oxcart.EncodeError, match="cycl"):
        echo(tree)
    assert echo(1) == 1


@pytest.mark.parametrize("as_key", [False, True])
def test_a_bottomless_tree_is_refused_before_the_stack_overflows(echo, as_key):
    tree = ()
    for _ in range(20_000):
        tree = (tree,)
    with pytest.raises(oxcart.EncodeError, match="max_depth"):
        echo({tree: 1} if as_key else tree)


@pytest.mark.parametrize("end", ["sender", "receiver"])
@pytest.mark.parametrize(
    ("limit", "value", "within", "beyond"),
    [
        ("max_depth", 5, [[1]], [[[[[[[1]]]]]]]),
        ("max_message_bytes", MIB, torch.ones(MIB // 8), torch.ones(MIB // 2)),
    ],
    ids=["depth", "bytes"],
)
def test_the_limits_of_either_end_hold(echo_between, end, limit, value, within, beyond):
    limited = {"limits": oxcart.Limits(**{limit: value})}
    echo = echo_between(limited, {}) if end == "sender" else echo_between({}, limited)
    with pytest.raises(oxcart.EncodeError, match=limit):
        echo(beyond)
    assert_same(echo(within), within)


def test_a_result_past_the_callers_limit_fails_that_call_alone(server, address, make_peer):
    server.define("zeros", lambda size: torch.zeros(size))
    client = make_peer(limits=oxcart.Limits(max_message_bytes=MIB))
    client.connect(address)
    with pytest.raises(oxcart.EncodeError, match="max_message_bytes"):
        client.call("server", "zeros", MIB)
    assert_same(client.call("server", "zeros", 2), torch.zeros(2))


def test_other_objects_travel_when_both_peers_allow_pickle(echo_between):
    echo = echo_between({"allow_pickle": True}, {"allow_pickle": True})
    tree = {"ratio": Fraction(1, 3), "tags": {1, 2}, "color": Color.RED, "x": torch.ones(2)}
    assert_same(echo(tree), tree)


@pytest.mark.parametrize(("sender", "receiver"), [(False, False), (True, False), (False, True)])
def test_nothing_is_unpickled_unless_both_peers_allow_it(echo_between, sender, receiver):
    echo = echo_between({"allow_pickle": sender}, {"allow_pickle": receiver})
    with pytest.raises(oxcart.EncodeError, match="allow_pickle"):
        echo(Tripwire())
    assert not Tripwire.tripped
    assert echo(1) == 1


def test_a_result_is_not_unpickled_unless_the_caller_allows_it(make_peer):
    server, client = make_peer("server", allow_pickle=True), make_peer()
    server.define("trip", lambda: Tripwire())
    client.connect(server.listen())
    with pytest.raises(oxcart.EncodeError, match="allow_pickle"):
        client.call("server", "trip")
    assert not Tripwire.tripped


def test_what_pickle_cannot_take_is_still_named(echo_between):
    echo = echo_between({"allow_pickle": True}, {"allow_pickle": True})
    with pytest.raises(oxcart.EncodeError, match=r"0\.guard"):
        echo({"guard": threading.Lock()})


def test_receiving_a_dataclass_does_not_run_its_constructor(echo):
    sent = Counted(3)
    before = Counted.constructed
    assert_same(echo(sent), sent)
    assert Counted.constructed == before


def define_imported(peer):
    peer.define("echo", lambda tree=None: tree)
    peer.define("has_imported", lambda module: module in sys.modules)


@pytest.mark.parametrize("transport", ["shm"])
@pytest.mark.parametrize("make_class", [namedtuple, make_dataclass])
def test_receiving_never_imports_a_module(open_link, make_class):
    link = open_link(define=define_imported)
    stranger = make_class("Stranger", ["x"])
    stranger.__module__ = "wave"  # The server could import this module, but has not.
    with pytest.raises(oxcart.EncodeError, match="Stranger"):
        link.server.echo(stranger(1))
    assert not link.server.has_imported("wave")


@pytest.mark.parametrize("transport", ["shm"])
def test_a_class_whose_fields_differ_at_the_receiver_is_refused(link):
    swapped = namedtuple("Point", "y z", module=Point.__module__)
    with pytest.raises(oxcart.EncodeError, match="Point"):
        link.server.keep(swapped(1, 2))


@pytest.mark.parametrize("transport", ["shm"])
def test_a_name_that_is_not_such_a_class_at_the_receiver_is_refused(link):
    impostor = namedtuple("Fraction", "numerator denominator", module="fractions")
    with pytest.raises(oxcart.EncodeError, match="Fraction"):
        link.server.keep(impostor(1, 2))


def test_a_local_class_is_rebuilt_once_registered(echo):
    @oxcart.register
    @dataclass
    class Local:
        x: object

    assert_same(echo(Local(torch.ones(2))), Local(torch.ones(2)))


def test_a_registered_container_travels_with_its_context(echo):
    class Window:
        def __init__(self, frames, info):
            self.frames, self.info = frames, info

    oxcart.register(Window, lambda window: (window.frames, window.info), Window)
    info = {"span": (0, 2), "tags": ["a", None]}
    for frames in ([torch.ones(2), 3], {"left": torch.ones(2)}):
        window = echo(Window(frames, info))
        assert type(window) is Window
        assert_same([window.frames, window.info], [frames, info])


def test_a_failing_unflatten_fails_that_call_alone(echo):
    class Brittle:
        pass

    def unflatten(children, context):
        raise ValueError("cannot be rebuilt")

    oxcart.register(Brittle, lambda _: ([], None), unflatten)
    with pytest.raises(oxcart.Error, match="cannot be rebuilt"):
        echo(Brittle())
    assert echo(1) == 1


def test_registering_a_plain_class_needs_both_functions():
    class Plain:
        pass

    with pytest.raises(TypeError, match="flatten"):
        oxcart.register(Plain)
    with pytest.raises(TypeError, match="unflatten"):
        oxcart.register(Plain, lambda _: ([], None))


@dataclass
class Measured:
    items: list

    def __post_init__(self):
        self.count = len(self.items)


def test_a_dataclass_keeps_attributes_that_are_no_fields(echo):
    assert vars(echo(Measured([1, 2]))) == {"items": [1, 2], "count": 2}


def test_a_state_dict_keeps_the_versions_of_its_modules(echo):
    state = torch.nn.Sequential(torch.nn.BatchNorm1d(2)).state_dict()
    copy = echo(state)
    assert_same(copy, state)
    assert copy._metadata == state._metadata


def test_a_tensor_without_data_of_its_own_is_refused(echo):
    for transform in (torch.func.functionalize, torch.func.vmap):
        with pytest.raises(oxcart.EncodeError):
            transform(lambda x: echo(x + 1))(torch.ones(3))


def test_a_tensor_subclass_cannot_be_registered():
    with pytest.raises(ValueError, match="Parameter"):
        oxcart.register(torch.nn.Parameter, lambda x: ([x.data], None), lambda x, _: x[0])
