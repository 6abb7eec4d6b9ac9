"""Defining functions, and the conditions in which they run."""

import functools
import sys
import threading

import pytest
import torch
from support.compare import assert_same
from support.service import Gate
from support.waiting import PATIENCE, PROMPT, eventually, results, wait_until_queued

import oxcart


def test_define_is_a_decorator_that_leaves_the_function_usable(server, remote):
    @server.define("add")
    def add(a, b=10):
        return a + b

    assert add(1) == remote.add(1) == 11
    assert remote.add(1, b=2) == 3


@pytest.mark.parametrize(
    "fn",
    [torch.relu, torch.nn.ReLU(), functools.partial(torch.clamp, min=0)],
    ids=["builtin", "module", "partial"],
)
@pytest.mark.parametrize("batch", [None, oxcart.Batching(4)], ids=["unbatched", "batched"])
def test_any_callable_can_be_a_handler(server, remote, fn, batch):
    server.define("relu", fn, batch=batch)
    assert_same(remote.relu(torch.tensor([-1.0, 2.0])), torch.tensor([0.0, 2.0]))


@pytest.mark.parametrize("name", ["any name", "model/act.v2", "牛车", "submit", "_private"])
def test_a_remote_reaches_any_name_by_subscript(server, remote, name):
    server.define(name, lambda: name)
    assert remote[name]() == remote[name].submit().result() == name


def test_a_remote_does_not_pose_as_every_protocol(remote):
    assert not hasattr(remote, "__array__")


def test_a_name_can_be_defined_again_only_after_undefine(server, remote):
    server.define("version", lambda: 1)
    with pytest.raises(ValueError, match="version"):
        server.define("version", lambda: 2)
    assert remote.version() == 1
    server.undefine("version")
    with pytest.raises(oxcart.NoSuchFunction, match="version"):
        remote.version()
    server.define("version", lambda: 2)
    assert remote.version() == 2


def test_undefining_an_unknown_name_raises(server):
    with pytest.raises(oxcart.NoSuchFunction, match="absent"):
        server.undefine("absent")


def test_undefine_lets_accepted_calls_run(server, remote, gate):
    running, queued = remote.hold.submit("running"), remote.hold.submit("queued")
    eventually(lambda: gate.started)
    wait_until_queued(server, "hold", 1)
    server.undefine("hold")
    gate.open()
    assert running.result(PROMPT) == "running"
    assert queued.result(PROMPT) == "queued"


def test_a_handler_may_undefine_itself(server, remote):
    server.define("once", lambda: server.undefine("once"))
    assert remote.once() is None
    with pytest.raises(oxcart.NoSuchFunction):
        remote.once()


def test_workers_is_how_many_calls_run_at_once(server, remote, cleanup):
    gate = Gate()
    cleanup.callback(gate.open)
    server.define("hold", gate.hold, workers=3)
    futures = [remote.hold.submit(tag) for tag in range(5)]
    eventually(lambda: len(gate.started) == 3)
    wait_until_queued(server, "hold", 2)
    assert sorted(gate.started) == [0, 1, 2]
    gate.open()
    assert results(futures) == list(range(5))


def test_no_function_waits_for_the_workers_of_another(server, remote):
    everyone = threading.Barrier(20, timeout=PATIENCE)
    for index in range(20):
        server.define(f"meet{index}", everyone.wait)
    arrivals = results([remote[f"meet{index}"].submit() for index in range(20)])
    assert sorted(arrivals) == list(range(20))


@pytest.mark.parametrize("batch", [None, oxcart.Batching(4)], ids=["unbatched", "batched"])
def test_handlers_run_without_autograd(server, remote, batch):
    linear = torch.nn.Linear(3, 2)
    server.define(
        "model", lambda x: (linear(x).requires_grad, torch.is_grad_enabled()), batch=batch
    )
    assert remote.model(torch.ones(3, requires_grad=True)) == (False, False)
    assert torch.is_grad_enabled()


def test_a_handler_may_train_without_leaving_autograd_on(server, remote):
    @server.define("gradient")
    def gradient(x):
        was_enabled = torch.is_grad_enabled()
        torch.set_grad_enabled(True)
        loss = x.requires_grad_().square().sum()
        return was_enabled, loss, torch.autograd.grad(loss, x)[0]

    for _ in range(2):
        assert_same(
            remote.gradient(torch.tensor(3.0)), (False, torch.tensor(9.0), torch.tensor(6.0))
        )


def test_context_describes_the_call(server, remote):
    contexts = []
    server.define("look", lambda: contexts.append(oxcart.context()))
    remote.look()
    [context] = contexts
    assert context.peer is server
    assert (context.callers, context.rows, context.rows_per_call) == (["client"], 1, [1])


def test_there_is_no_context_outside_a_handler():
    with pytest.raises(oxcart.Error, match="handler"):
        oxcart.context()


def test_a_peer_may_call_itself_without_listening(server):
    server.define("increment", lambda x: x.add_(1))
    server.define("twice", lambda x: server.call("server", "increment", x + 1))
    for size in (2, 100_000):
        x = torch.zeros(size)
        assert_same(server.call("server", "increment", x), torch.ones(size))
        assert_same(server.call("server", "twice", x), torch.full((size,), 2.0))
        assert not x.any()


@pytest.mark.parametrize(
    "recurse",
    [lambda peer: peer.call("server", "f"), lambda peer: peer.submit("server", "f").result()],
    ids=["call", "result"],
)
def test_blocking_on_ones_own_only_worker_raises_at_once(server, remote, recurse):
    attempts = iter([recurse])
    server.define("f", lambda: next(attempts, id)(server))
    error = remote.f.submit().exception(PROMPT)
    assert type(error) is oxcart.RemoteError
    assert "worker" in error.message


def test_a_function_with_spare_workers_may_call_itself(server, remote):
    @server.define("factorial", workers=4)
    def factorial(n):
        return n * server.call("server", "factorial", n - 1) if n else 1

    assert remote.factorial(3) == 6


def test_a_handler_may_submit_to_itself(server, remote):
    seen = []

    @server.define("count_down")
    def count_down(n):
        seen.append(n)
        if n:
            server.submit("server", "count_down", n - 1)

    remote.count_down(3)
    eventually(lambda: seen == [3, 2, 1, 0])


class Unprintable(Exception):
    def __str__(self):
        raise RuntimeError("not even this works")


@pytest.mark.parametrize(
    "error",
    [SystemExit(3), KeyboardInterrupt(), StopIteration(), Unprintable(), ValueError("\udc80\0")],
    ids=lambda error: type(error).__name__,
)
def test_any_exception_fails_its_call_alone(server, remote, error):
    @server.define("throw")
    def throw():
        raise error

    for _ in range(2):
        with pytest.raises(oxcart.RemoteError) as caught:
            remote.throw()
        assert caught.value.type_name == type(error).__name__


def test_an_error_from_a_nested_call_keeps_its_cause(server, client, remote):
    client.define("divide", lambda: 1 / 0)
    server.define("relay", lambda: server.call("client", "divide"))
    with pytest.raises(oxcart.RemoteError, match="ZeroDivisionError"):
        remote.relay()


def test_a_handler_is_let_go_once_undefined(server, remote):
    def handler():
        return 1

    unreferenced = sys.getrefcount(handler)
    server.define("f", handler)
    remote.f()
    server.undefine("f")
    eventually(lambda: sys.getrefcount(handler) == unreferenced)


@pytest.mark.parametrize("device", ["cpu", torch.device("cpu")], ids=["str", "device"])
def test_a_function_may_name_its_device(server, remote, device):
    server.define("where", lambda x: x.device.type, device=device)
    assert remote.where(torch.ones(1)) == "cpu"


@pytest.mark.parametrize(
    ("options", "error", "cause"),
    [
        ({"name": ""}, ValueError, "name"),
        ({"name": 1}, TypeError, "name"),
        ({"fn": 1}, TypeError, "callable"),
        ({"workers": 0}, ValueError, "workers"),
        ({"workers": "2"}, TypeError, "workers"),
        ({"batch": 8}, TypeError, "batch"),
        ({"device": "meta"}, ValueError, "meta"),
    ],
)
def test_a_bad_definition_names_its_cause_and_defines_nothing(server, options, error, cause):
    with pytest.raises(error, match=cause):
        server.define(**{"name": "f", "fn": lambda: None, **options})
    assert server.stats()["functions"] == {}
