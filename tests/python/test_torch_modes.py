"""Torch's modes belong to a thread. They must not pass between the handlers that share one."""

import asyncio
import threading

import pytest
import torch
from support.waiting import PATIENCE, eventually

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
