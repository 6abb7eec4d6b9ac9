"""Torch's modes belong to a thread. They must not pass between the handlers that share one."""

import asyncio
import threading
from typing import NamedTuple

import pytest
import torch
from support.waiting import PATIENCE, eventually
from torch.utils._python_dispatch import TorchDispatchMode

import oxcart


@pytest.fixture
def layer(server):
    layer = torch.nn.Linear(1, 1, bias=False)
    server.define("set_weight", lambda value: float(layer.weight.fill_(value)))
    return layer


def answer(layer):
    with torch.autocast("cpu"):
        return float(layer(torch.ones(1)))


@pytest.mark.parametrize("waiter", ["handler", "task", "thread"])
def test_nobody_answers_from_casts_of_old_weights(server, remote, layer, waiter):
    seen, go_on = [], threading.Event()

    async def wait_inside():
        with torch.autocast("cpu"):
            seen.append(answer(layer))
            await asyncio.to_thread(go_on.wait, PATIENCE)
            return answer(layer)

    async def wait_in_task():
        return await asyncio.create_task(wait_inside())

    def block_inside():
        with torch.autocast("cpu"):
            seen.append(answer(layer))
            go_on.wait(PATIENCE)
            return answer(layer)

    async def answer_on_loop():
        return answer(layer)

    server.define("wait", {"handler": wait_inside, "task": wait_in_task}.get(waiter, block_inside))
    server.define("on_loop", answer_on_loop)
    server.define("on_worker", lambda: answer(layer))
    remote.set_weight(1.0)
    waiting = remote.wait.submit()
    eventually(lambda: seen)
    for weight, function in (2.0, remote.on_loop), (3.0, remote.on_loop), (4.0, remote.on_worker):
        remote.set_weight(weight)
        assert function() == weight
    remote.set_weight(5.0)
    go_on.set()
    assert (seen, waiting.result()) == ([1.0], 5.0)


def test_handlers_under_autocast_do_not_deadlock_over_its_casts(server, remote):
    layer = torch.nn.Linear(1, 1)

    @server.define("on_loop")
    async def on_loop():
        with torch.autocast("cpu"):
            for _ in range(20):
                with torch.enable_grad():  # Dropping such a cast takes the GIL.
                    layer(torch.ones(1))
                await asyncio.sleep(0)
        return True

    server.define("on_worker", lambda: True)
    for _ in range(50):
        looping = remote.on_loop.submit()
        while not looping.done():
            assert remote.on_worker()
        assert looping.result()


def modes():
    return (
        torch.is_grad_enabled(),
        torch.is_autocast_enabled("cpu"),
        torch.is_autocast_cache_enabled(),
        torch.empty(1).device.type,
    )


def test_a_task_starts_with_its_makers_modes_and_keeps_its_own(server, remote):
    inside, done = threading.Event(), asyncio.Event()

    async def child():
        with torch.autocast("cpu", cache_enabled=False), torch.device("meta"):
            inside.set()
            await done.wait()
            return modes()

    @server.define("parent")
    async def parent():
        with torch.enable_grad():
            return await asyncio.wait_for(child(), PATIENCE)

    @server.define("other")
    async def other():
        done.set()
        return modes()

    future = remote.parent.submit()
    assert inside.wait(PATIENCE)
    assert remote.other() == (False, False, True, "cpu")
    assert future.result() == (True, True, False, "meta")


def test_a_plain_method_of_an_async_actor_starts_with_gradients_off(server, remote):
    class Actor:
        def switch_on(self):
            was_on = torch.is_grad_enabled()
            torch.set_grad_enabled(True)
            return was_on

        async def look(self):
            return torch.is_grad_enabled()

        def delegate(self):
            return self._callers()

        async def _callers(self):
            await asyncio.sleep(0)
            return oxcart.context().callers

    server.expose(Actor())
    assert [remote.switch_on(), remote.switch_on(), remote.look()] == [False] * 3
    assert remote.delegate() == ["client"]


def test_inference_mode_and_hooks_hold_for_one_handler_alone(server, remote):
    inside, done, seen = threading.Event(), asyncio.Event(), []

    class Spy(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            seen.append("operator")
            return operator(*args, **kwargs or {})

    def look():
        seen.clear()
        is_inference = torch.ones(1).is_inference()
        with torch.inference_mode(False):
            torch.ones(1, requires_grad=True).exp()
        return is_inference, set(seen)

    @server.define("wait")
    async def wait():
        hooks = torch.autograd.graph.saved_tensors_hooks(lambda _: seen.append("hook"), lambda _: 0)
        with torch.inference_mode(), Spy(), hooks:
            inside.set()
            await done.wait()
            within = look()
        return within, look(), torch.is_grad_enabled()

    @server.define("other")
    async def other():
        done.set()
        return look()

    future = remote.wait.submit()
    assert inside.wait(PATIENCE)
    assert remote.other() == (False, set())
    assert future.result() == ((True, {"operator", "hook"}), (False, set()), False)


class Stream(NamedTuple):
    device: int
    name: str


class FakeCuda(threading.local):
    """Like CUDA's, its current device and each device's current stream belong to a thread."""

    def __init__(self, selected):
        self.selected, self.device, self.streams = selected, 0, {}

    def is_initialized(self):
        return True

    def set_device(self, device):
        self.device = device
        self.selected.add(device)

    def set_stream(self, stream):
        self.streams[stream.device] = stream

    def default_stream(self):
        return Stream(self.device, "default")

    def current_stream(self):
        return self.streams.get(self.device, self.default_stream())


@pytest.fixture
def cuda(monkeypatch):
    fake = FakeCuda(set())
    for name in "is_initialized", "set_device", "set_stream", "default_stream", "current_stream":
        monkeypatch.setattr(torch.cuda, name, getattr(fake, name))
    fake.set_device(2)
    fake.set_stream(Stream(2, "at define"))
    return fake


@pytest.mark.parametrize("is_async", [False, True])
def test_each_call_starts_with_the_device_and_stream_of_define(cuda, server, remote, is_async):
    def wander():
        found = tuple(cuda.current_stream())
        cuda.set_device(3)
        return found

    async def wander_on_loop():
        return wander()

    server.define("wander", wander_on_loop if is_async else wander)
    cuda.set_device(1)
    assert [remote.wander(), remote.wander()] == [(2, "at define")] * 2
    assert 0 not in cuda.selected


def test_a_handler_keeps_its_device_and_stream_across_an_await(cuda, server, remote):
    inside, done = threading.Event(), asyncio.Event()

    @server.define("wait")
    async def wait():
        cuda.set_device(3)
        cuda.set_stream(Stream(3, "own"))
        inside.set()
        await done.wait()
        return tuple(cuda.current_stream())

    @server.define("other")
    async def other():
        done.set()
        cuda.set_device(3)
        found = tuple(cuda.current_stream())
        cuda.set_device(1)
        return found

    future = remote.wait.submit()
    assert inside.wait(PATIENCE)
    assert remote.other() == (3, "default")
    assert future.result() == (3, "own")
