"""The moolib layer's Rpc: calls, futures, errors and lifetimes."""

import asyncio
import collections
import dataclasses
import pickletools
import queue
import re
import signal
import threading
from unittest import mock

import numpy as np
import pytest
import torch
from support.moolib import linked_pair, make_rpc, new_address
from support.waiting import PATIENCE, eventually, in_background, is_blocked

from oxcart import moolib
from oxcart.moolib import _threads
from oxcart.moolib._packing import pack, unpack
from oxcart.moolib._requests import RepeatGuard

Point = collections.namedtuple("Point", "x y")


@dataclasses.dataclass(slots=True)
class Record:
    values: list


class Steps(list):
    pass


class Frozen(dict):
    __setitem__ = clear = None

    def __reduce__(self):
        return Frozen, (dict(self),)


class Undecodable:
    def __reduce__(self):
        return int, ("not a number",)


@pytest.fixture
def pair():
    return linked_pair()


@pytest.fixture
def host(pair):
    pair[0].define("echo", lambda value: value)
    return pair[0]


@pytest.fixture
def caller(pair, host):
    return pair[1]


@pytest.fixture
def held(host):
    """The reply handles of calls to "hold"."""
    replies = queue.SimpleQueue()
    host.define_deferred("hold", replies.put)
    return lambda: replies.get(timeout=PATIENCE)


@pytest.fixture
def logger():
    moolib.set_logging(logger := mock.Mock())
    yield logger
    moolib.set_logging(None)
    moolib.set_log_level("error")


@pytest.fixture
def threads():
    before = _threads._pool.limit
    yield moolib.set_max_threads
    moolib.set_max_threads(before)


def fails_with(message):
    return pytest.raises(RuntimeError, match=f"^{re.escape(message)}$")


def test_calls_go_both_ways_with_every_keyword(host, caller):
    host.define("keywords", lambda **kwargs: kwargs, unknown="ignored")
    caller.define("sum", sum)
    keywords = {"peer": 1, "function": 2, "timeout": 3, "self": 4}
    assert caller.sync("host", "keywords", **keywords) == keywords
    assert host.sync("client", "sum", [1, 2], 3) == 6


@pytest.mark.parametrize(
    "name", ["", "oxcart/x", "a*[b]?", "moolib/services", "50%\n", "\udcff", "é" * 50]
)
def test_any_name_will_do_for_peers_and_functions(name):
    address = new_address()
    host = make_rpc(name, listen=address)
    host.define(name, lambda: "found")
    host.define(name + "2", lambda: "another")
    assert make_rpc(connect=address).sync(name, name) == "found"


def test_default_names_and_uids_are_hex():
    assert re.fullmatch("[0-9a-f]{16}-[0-9a-f]{16}", moolib.Rpc().get_name())
    assert re.fullmatch("[0-9a-f]{16}", moolib.create_uid())


def test_objects_and_subclasses_arrive_as_they_were(caller):
    value = [Point(1, b"y"), collections.OrderedDict(b=1), {frozenset([1]): Record([2**70])}]
    echoed = caller.sync("host", "echo", value)
    assert echoed == value
    assert list(map(type, echoed)) == list(map(type, value))
    assert caller.sync("host", "echo", np.arange(3)).tolist() == [0, 1, 2]


def test_a_subclass_keeps_its_attributes_and_may_be_immutable(caller):
    steps = Steps([collections.defaultdict(list, a=Point(1, 2))])
    steps.note = "kept"
    echoed, frozen, best = caller.sync("host", "echo", [steps, Frozen(a=1), torch.ones(2).topk(1)])
    assert (type(echoed), echoed.note, echoed[0]["a"].y, echoed[0]["b"]) == (Steps, "kept", 2, [])
    assert (type(frozen), frozen) == (Frozen, {"a": 1})
    assert best.values.tolist() == [1]


def test_a_subclass_that_cannot_be_pickled_arrives_as_its_base(caller):
    local = collections.namedtuple("local", "tensor point")
    value = collections.defaultdict(lambda: 0, a=local(torch.ones(1), Point(1, 2)))
    echoed = caller.sync("host", "echo", value)
    assert (type(echoed), type(echoed["a"]), type(echoed["a"][1])) == (dict, tuple, Point)
    assert echoed == {"a": (1, (1, 2))}


def test_a_subclass_that_the_receiver_lacks_arrives_as_its_base(monkeypatch):
    packed = pack(Steps([Point(torch.ones(1), collections.OrderedDict(a=1))]))
    monkeypatch.delitem(globals(), "Point")
    monkeypatch.delitem(globals(), "Steps")
    steps = unpack(packed)
    assert (type(steps), type(steps[0])) == (list, tuple)
    assert steps == [(1, {"a": 1})]
    assert type(steps[0][1]) is collections.OrderedDict


def test_pickles_name_what_those_of_the_first_release_name():
    pickled, _ = pack(collections.OrderedDict(x=torch.ones(2, 3).t()))
    texts = {argument for _, argument, _ in pickletools.genops(pickled)}
    assert texts >= {"oxcart.moolib._subclasses", "_reunited"}
    assert texts >= {"oxcart.moolib._packing", "_Place", "index", "strides"}


def test_tensors_keep_their_strides_and_lose_their_autograd_state(caller):
    base = torch.nn.Parameter(torch.arange(12.0).view(3, 4))
    sent = [base, base.t(), base[:, ::2], base[:1].expand(5, 4), Point(base[1, 1], None)]
    *echoed, point = caller.sync("host", "echo", sent)
    assert point == (5, None)
    for before, after in zip(sent[:-1], echoed, strict=True):
        assert (type(after), after.requires_grad) == (torch.Tensor, False)
        assert after.equal(before) and after.stride() == before.stride()


def test_pickling_errors_surface_in_the_call_and_decoding_errors_in_the_result(host, caller):
    with pytest.raises(TypeError, match="pickle"):
        caller.async_("host", "echo", threading.Lock())
    host.define("bad", Undecodable)
    for future in caller.async_("host", "echo", Undecodable()), caller.async_("host", "bad"):
        with pytest.raises(RuntimeError, match="not a number"):
            future.result()


def test_a_missing_function_is_told_from_a_removed_one(host, caller):
    with fails_with("RPC remote function host::'ehco' does not exist"):
        caller.sync("host", "ehco")
    caller.sync("host", "echo", 1)
    host.undefine("echo")
    host.undefine("never defined")
    with fails_with("Remote function not found"):
        caller.sync("host", "echo", 1)


def test_a_new_timeout_applies_to_calls_in_flight(caller, held):
    lost, slow = caller.async_("nowhere", "hello"), caller.async_("host", "hold")
    _reply = held()
    caller.set_timeout(0.01)
    with fails_with("Call (nowhere::<unknown>) timed out"):
        lost.result()
    with fails_with("Call (host::hold) timed out"):
        slow.result()
    assert str(slow.exception()) == "Call (host::hold) timed out"
    assert isinstance(slow.exception(), moolib.RpcError)


def test_a_reply_after_the_servers_timeout_is_a_timeout(host, caller, held):
    future = caller.async_("host", "hold")
    host.set_timeout(0)
    held()("late")
    with fails_with("Call (host::hold) timed out"):
        future.result()


def test_a_handlers_error_reaches_the_caller_and_the_log(host, caller, logger):
    host.define("invert", lambda x: 1 / x)
    with pytest.raises(RuntimeError, match="ZeroDivisionError"):
        caller.sync("host", "invert", 0)
    assert "ZeroDivisionError" in logger.error.call_args.args[0]
    moolib.set_log_level("none")
    assert caller.async_("host", "invert", 0).wait() is None
    assert logger.error.call_count == 1
    assert caller.sync("host", "invert", 2) == 0.5


def test_a_reply_handle_answers_once_or_fails_the_call(caller, held):
    answered = caller.async_("host", "hold")
    reply = held()
    assert isinstance(reply, moolib.RpcDeferredReturn)
    reply(5)
    with pytest.raises(RuntimeError, match="already"):
        reply(6)
    assert answered.result() == answered.get() == 5

    refused = caller.async_("host", "hold")
    held().fail(KeyError("why"))
    with pytest.raises(RuntimeError, match="KeyError: 'why'"):
        refused.result()
    dropped = caller.async_("host", "hold")
    held()
    with pytest.raises(RuntimeError, match="without an answer"):
        dropped.result()


def test_a_wait_that_lapses_leaves_the_call_going(caller, held):
    future = caller.async_("host", "hold")
    for wait in future.result, future.wait:
        with pytest.raises(RuntimeError, match="timed out"):
            wait(0.01)
    with pytest.raises(TypeError):
        future.result(timeout=None)
    assert (future.done(), future.exception()) == (False, None)
    held()("done")
    assert future.result(timeout=PATIENCE) == "done"


def test_a_late_reply_replaces_a_cancellation(caller, held):
    async def await_it():
        with pytest.raises(asyncio.CancelledError):
            await future

    future = caller.async_("host", "hold")
    assert future.cancel() is None
    assert (future.done(), future.exception()) == (True, None)
    with pytest.raises(RuntimeError, match="cancelled"):
        future.result()
    asyncio.run(await_it())
    held()("late")
    eventually(lambda: future.done() and future._outcome)
    assert future.result() == "late"


def test_thousands_of_calls_can_be_in_flight_and_awaited(caller):
    async def gather():
        return [await future for future in [caller.async_("host", "echo", i) for i in range(2000)]]

    assert asyncio.run(gather()) == list(range(2000))


def test_callbacks_get_a_result_or_a_message_and_may_raise(caller, logger):
    outcomes = queue.SimpleQueue()
    caller.async_callback("host", "echo", lambda *_: 1 / 0, 1)
    eventually(lambda: logger.error.called)
    assert caller.async_callback("host", "echo", lambda *got: outcomes.put(got), value=2) is None
    assert outcomes.get(timeout=PATIENCE) == (2, None)
    caller.set_timeout(0.01)
    caller.async_callback("nowhere", "f", lambda *got: outcomes.put(got))
    assert outcomes.get(timeout=PATIENCE) == (None, "Call (nowhere::<unknown>) timed out")


def test_handlers_run_side_by_side_up_to_the_cap_with_gradients_on(host, caller, threads):
    barrier = threading.Barrier(3)
    host.define("meet", lambda: barrier.wait(PATIENCE) >= 0 and torch.is_grad_enabled())
    threads(2)
    futures = [caller.async_("host", "meet") for _ in range(3)]
    eventually(lambda: barrier.n_waiting == 2)
    assert is_blocked(in_background(futures[0].wait))
    threads(3)
    assert [future.result() for future in futures] == [True] * 3


def test_undefine_waits_for_running_handlers(host, caller):
    started, release = threading.Event(), threading.Event()
    host.define("slow", lambda: started.set() or release.wait(PATIENCE))
    future = caller.async_("host", "slow")
    assert started.wait(PATIENCE)
    undefining = in_background(host.undefine, "slow")
    assert is_blocked(undefining)
    release.set()
    undefining.result(PATIENCE)
    assert future.result()


def test_dropping_an_rpc_cancels_its_futures():
    rpc = make_rpc()
    future = rpc.async_("nowhere", "f")
    del rpc
    assert (future.done(), future.exception()) == (True, None)


def test_a_call_in_flight_goes_to_the_replacement_of_its_server():
    address, replies = new_address(), queue.SimpleQueue()
    host, caller = make_rpc("host"), make_rpc("client", connect=address)
    host.define_deferred("f", lambda reply, items: replies.put(reply))
    host.listen(address)
    future = caller.async_("host", "f", items := [1])
    items.append(2)
    _reply = replies.get(timeout=PATIENCE)
    del host
    host = make_rpc("host")
    host.define("f", lambda items: items)
    host.listen(address)
    assert future.result() == [1]


def test_a_call_is_not_repeated_on_a_server_that_may_have_run_it():
    old, new = RepeatGuard(), RepeatGuard()
    old.check((7, 0, None))
    new.check((7, 1, None))
    new.check((7, 2, 0))
    with pytest.raises(ConnectionError, match="not run twice"):
        old.check((7, 2, 0))


def test_a_name_can_be_set_after_connecting(host, caller):
    caller.define("who", caller.get_name)
    assert host.sync("client", "who") == "client"
    caller.set_name("renamed")
    assert host.sync("renamed", "who") == "renamed"
    caller.undefine("who")


def test_misuse_raises_the_error_types_of_moolib(host):
    for misuse in (
        lambda: host.sync("host", "echo", 1),
        lambda: host.define("echo", print),
        lambda: host.define("f", print, batch_size=0),
        lambda: host.listen("shm://name"),
        lambda: host.connect("127.0.0.1:0"),
        lambda: host.set_transports(["infiniband"]),
        lambda: host.set_timeout(-1),
        lambda: moolib.set_log_level("loud"),
        lambda: moolib.set_max_threads(0),
    ):
        with pytest.raises(RuntimeError) as caught:
            misuse()
        assert caught.type is RuntimeError
    for misuse in (
        lambda: host.set_name(1),
        lambda: host.listen(4431),
        lambda: host.define("f", None),
        lambda: host.set_transports("tcp"),
        lambda: moolib.Group(None, "name"),
        *(moolib.Future, moolib.AllReduce, moolib.EnvStepper, moolib.EnvRunner),
    ):
        with pytest.raises(TypeError):
            misuse()


def wait_for_ever(parent, what):
    rpc = moolib.Rpc()
    wait = rpc.async_("nowhere", "f").result if what == "call" else moolib.Batcher(1).get
    try:
        parent.send("waiting")
        wait()
    except KeyboardInterrupt:
        return "interrupted"


@pytest.mark.parametrize("what", ["call", "batcher"])
def test_ctrl_c_ends_a_wait(start_child, what):
    child = start_child(wait_for_ever, what)
    assert child.receive() == "waiting"
    child.signal(signal.SIGINT)
    assert child.receive() == "interrupted"
