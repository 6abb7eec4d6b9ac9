"""`async def` handlers, and awaiting futures."""

import asyncio
import math

import pytest
import torch
from support.compare import assert_same
from support.waiting import PATIENCE, PROMPT, eventually, results

import oxcart


def run(coroutine):
    return asyncio.run(asyncio.wait_for(coroutine, PATIENCE))


async def awaited(awaitable):
    return await awaitable


def test_awaiting_a_future_gives_its_result_any_number_of_times(gate, remote):
    future = remote.hold.submit("tag")

    async def main():
        asyncio.get_running_loop().call_later(0.05, gate.open)  # Runs only if the loop is free.
        return [await future, await future]

    assert run(main()) == ["tag", "tag"]
    assert run(awaited(future)) == "tag"


def test_awaiting_a_failed_call_raises_its_error(server, remote):
    server.define("divide", lambda: 1 / 0)
    with pytest.raises(oxcart.RemoteError, match="ZeroDivisionError"):
        run(awaited(remote.divide.submit()))


def test_futures_can_be_gathered(shared_link):
    async def main():
        return await asyncio.gather(*(shared_link.server.echo.submit(i) for i in range(300)))

    assert run(main()) == list(range(300))


def test_a_reply_that_comes_after_its_loop_has_closed_does_no_harm(gate, remote):
    async def give_up():
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(remote.hold.submit("abandoned"), 0.05)

    run(give_up())
    gate.open()
    assert run(awaited(remote.hold.submit("next"))) == "next"


def test_calls_to_an_async_handler_start_in_order_and_overlap_at_await(server, remote):
    started, everyone = [], asyncio.Barrier(50)

    @server.define("meet")
    async def meet(tag):
        started.append(tag)
        await everyone.wait()
        return tag

    assert results([remote.meet.submit(tag) for tag in range(50)]) == list(range(50))
    assert started == list(range(50))


def test_an_async_handler_keeps_its_context_and_no_grad_across_await(server, address, make_peer):
    everyone = asyncio.Barrier(3)

    @server.define("look")
    async def look():
        await everyone.wait()
        return oxcart.context().callers, torch.is_grad_enabled()

    clients = [make_peer() for _ in range(3)]
    for client in clients:
        client.connect(address)
    futures = [client.submit("server", "look") for client in clients]
    assert results(futures) == [([client.name], False) for client in clients]


@pytest.mark.parametrize("error", [KeyError("gone"), asyncio.CancelledError(), SystemExit(1)])
def test_an_exception_in_an_async_handler_fails_its_call_alone(server, remote, error):
    @server.define("maybe")
    async def maybe(fail):
        await asyncio.sleep(0)
        if fail:
            raise error
        return "fine"

    caught = remote.maybe.submit(True).exception(PROMPT)
    assert caught.type_name == type(error).__name__
    assert remote.maybe(False) == "fine"


def test_wrong_arguments_to_an_async_handler_are_its_type_error(server, remote):
    server.define("sleep", asyncio.sleep)
    assert remote.sleep.submit(surplus=1).exception(PROMPT).type_name == "TypeError"


def test_an_async_handler_may_await_a_call_to_itself(server, remote):
    @server.define("factorial")
    async def factorial(n):
        return n * await server.submit("server", "factorial", n - 1) if n else 1

    assert remote.factorial(10) == math.factorial(10)


def test_an_async_handler_that_blocks_on_itself_raises_at_once(server, remote):
    @server.define("recurse")
    async def recurse(n):
        return server.call("server", "recurse", n - 1) if n else 0

    assert type(remote.recurse.submit(1).exception(PROMPT)) is oxcart.RemoteError


def test_the_async_functions_of_a_peer_share_a_loop(server, remote):
    items = asyncio.Queue()
    server.define("get", items.get)
    server.define("put", items.put)
    waiting = remote.get.submit()
    with pytest.raises(oxcart.Timeout):
        waiting.result(0.1)
    remote.put("item")
    assert waiting.result(PROMPT) == "item"


def test_an_async_handler_that_blocks_delays_no_plain_function_or_actor(server, remote, gate):
    @server.define("block")
    async def block():
        return gate.hold("blocked")

    class Actor:
        async def method(self):
            return "free"

    server.define("plain", lambda: "free")
    server.expose(Actor())
    blocked = remote.block.submit()
    eventually(lambda: gate.started)
    assert results([remote.plain.submit(), remote.method.submit()]) == ["free"] * 2
    assert not blocked.done()


def test_cancelling_the_task_that_awaits_a_call_cancels_the_call(gate, remote):
    future = remote.hold.submit()
    with pytest.raises(TimeoutError):
        run(asyncio.wait_for(future, 0.05))
    assert type(future.exception(0)) is oxcart.Cancelled


def test_batches_of_an_async_handler_overlap_at_await(server, remote):
    both = asyncio.Barrier(2)

    @server.define("double", batch=oxcart.Batching(2, max_wait=math.inf))
    async def double(x):
        await both.wait()
        return x * 2, oxcart.context().rows

    futures = [remote.double.submit(torch.tensor(value)) for value in range(4)]
    assert_same(results(futures), [(torch.tensor(2 * value), 2) for value in range(4)])


def test_draining_waits_for_an_async_handler(server, remote):
    started = []

    @server.define("nap")
    async def nap():
        started.append(True)
        await asyncio.sleep(0.2)
        return "rested"

    future = remote.nap.submit()
    eventually(lambda: started)
    server.close(drain=PATIENCE)
    assert future.result() == "rested"


def test_closing_does_not_wait_for_an_async_handler_that_never_ends(server, remote):
    started = []

    @server.define("forever")
    async def forever():
        started.append(True)
        await asyncio.Event().wait()

    future = remote.forever.submit()
    eventually(lambda: started)
    server.close()
    assert type(future.exception(PROMPT)) is oxcart.PeerLost


def test_an_async_handler_takes_no_extra_workers(server):
    with pytest.raises(ValueError, match="workers"):
        server.define("sleep", asyncio.sleep, workers=2)


@pytest.mark.parametrize(
    ("mode", "is_on"),
    [
        (torch.enable_grad, torch.is_grad_enabled),
        (torch.inference_mode, torch.is_inference_mode_enabled),
        (lambda: torch.autocast("cpu"), lambda: torch.is_autocast_enabled("cpu")),
    ],
    ids=["grad", "inference", "autocast"],
)
def test_a_handlers_torch_modes_are_its_own(server, remote, mode, is_on):
    turns = [asyncio.Event(), asyncio.Event()]

    @server.define("within")
    async def within(turn):
        with mode():
            await turns[turn].wait()
            return is_on()

    @server.define("outside")
    async def outside(turn):
        turns[turn].set()
        return is_on()

    futures = [remote.within.submit(turn) for turn in (0, 1)]
    eventually(lambda: server.stats()["functions"]["within"]["calls"] == 2)
    for turn, future in enumerate(futures):
        assert (remote.outside(turn), future.result()) == (False, True)
    assert remote.outside(0) is False


@pytest.mark.parametrize("ending", ["cancel", "expire", "close"])
def test_a_handler_is_cancelled_once_its_caller_has_given_up(server, client, ending):
    seen = []

    @server.define("forever")
    async def forever():
        seen.append("started")
        try:
            await asyncio.Event().wait()
        except asyncio.CancelledError:
            seen.append("cancelled")
            raise

    server.define("ping", lambda: None)
    client.call("server", "ping")
    future = client.remote("server", timeout=1 if ending == "expire" else None).forever.submit()
    eventually(lambda: seen)
    {"cancel": future.cancel, "expire": lambda: None, "close": client.close}[ending]()
    eventually(lambda: seen == ["started", "cancelled"])
    eventually(lambda: not any(x["calls_in_flight"] for x in client.stats()["links"].values()))


def test_the_loop_survives_an_exit_in_a_task_that_a_handler_started(server, remote):
    async def leave():
        raise SystemExit

    @server.define("start")
    async def start():
        return type(*await asyncio.gather(leave(), return_exceptions=True)).__name__

    assert [remote.start(), remote.start()] == ["SystemExit"] * 2


def test_an_async_function_may_have_a_plain_decorator(server, remote):
    server.define("nap", torch.no_grad()(asyncio.sleep))
    assert remote.nap(0, "rested") == "rested"
