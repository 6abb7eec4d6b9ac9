"""Programs that import torch after Oxcart, and meet a Ctrl-C at every point of what they do."""

import dataclasses
import gc
import importlib
import inspect
import itertools
import signal
import sys
import threading
import time
from collections import UserDict
from contextlib import suppress
from fractions import Fraction

import numpy as np

import oxcart


def interrupt_at(point, work):
    """Raises as a signal's handler does, at the point of that number in `work`.

    The points are where Python handles signals: on entering its functions, and after those in C.
    Returns whether there was such a point.
    """
    points, places = itertools.count(), []

    def raise_once(frame, event, _):
        # A generator is also entered to be closed, and then no signal is handled.
        is_entry = event == "call" and not frame.f_code.co_flags & inspect.CO_GENERATOR
        if (is_entry or event == "c_return") and next(points) == point:
            places.append(frame.f_code)
            raise KeyboardInterrupt

    with suppress(KeyboardInterrupt):
        sys.setprofile(raise_once)
        try:
            work()
        finally:
            sys.setprofile(None)
        assert not places, f"a Ctrl-C in {places[0]} was lost"
    return bool(places)


def interrupt_everywhere(work):
    work()  # The first time may import modules.
    gc.collect()
    gc.disable()  # It would run other packages' finalizers, from which Python cannot raise.
    points = next(point for point in itertools.count() if not interrupt_at(point, work))
    assert points > 1


@dataclasses.dataclass
class Step:
    obs: object


def in_training():
    import torch

    model = torch.nn.Linear(2, 1)
    optimizer = torch.optim.SGD(model.parameters())

    def step():
        import torch

        with torch.enable_grad():
            optimizer.zero_grad()
            model(torch.ones(2)).backward()
            optimizer.step()

    interrupt_everywhere(step)


def in_an_accumulator():
    import torch

    peer, model = oxcart.Peer("broker"), torch.nn.Linear(2, 1)
    oxcart.Broker(peer)
    group = oxcart.Group(peer, "learners")
    accumulator = oxcart.Accumulator(group, model, torch.optim.SGD(model.parameters()))

    def step():
        with torch.enable_grad():
            model(torch.ones(2)).backward()
        accumulator.step(1)

    interrupt_everywhere(step)


def in_calls_and_batches():
    import torch

    peer = oxcart.Peer("peer")
    peer.define("echo", lambda tree: tree)
    weights, model = peer.subscribe("peer", "weights"), torch.nn.Linear(2, 1)
    oxcart.register(Step)
    tree = {"step": Step(torch.ones(2, 2).t()), "more": UserDict(a=np.ones(2), b=torch.ones(2))}

    def call():
        peer.call("peer", "echo", tree)
        peer.submit("peer", "echo", tree).result(timeout=Fraction(60))

    def batch():
        batcher = oxcart.Batcher(1)
        batcher.stack(tree)
        batcher.get()
        oxcart.pad([torch.ones(1), torch.ones(2)])

    def replay():
        rows = oxcart.Replay(8)
        rows.add({"obs": torch.ones(4, 2)})
        rows.update(rows.sample(2).ids, torch.ones(2))

    def publish():
        peer.publish("weights", model.state_dict())
        weights.load_into(model, newer_than=0)

    for work in call, batch, replay, publish:
        interrupt_everywhere(work)
    torch.set_default_device("cpu")  # Now torch's own methods run Python code.
    interrupt_everywhere(call)


def in_errors():
    peer = oxcart.Peer("peer")
    peer.define("invert", lambda x: 1 / x)
    unanswered = peer.submit("nobody", "f")

    def fail():
        with suppress(oxcart.RemoteError):
            peer.call("peer", "invert", 0)
        with suppress(oxcart.EncodeError):
            peer.call("peer", "invert", object())
        with suppress(oxcart.Timeout):
            unanswered.result(timeout=0)

    interrupt_everywhere(fail)
    unanswered.cancel()


def while_another_thread_imports_torch():
    has_begun, may_go_on = threading.Event(), threading.Event()

    @sys.addaudithook
    def hold_import(event, arguments):
        if event == "import" and arguments[0].startswith("torch."):
            has_begun.set()
            may_go_on.wait(10)

    threading.Thread(target=importlib.import_module, args=["torch"]).start()
    has_begun.wait()
    signal.signal(signal.SIGALRM, signal.default_int_handler)
    try:
        signal.setitimer(signal.ITIMER_REAL, 0.2)
        import torch

        torch.nn.Linear(1, 1)
    except KeyboardInterrupt:
        return
    finally:
        may_go_on.set()
    raise AssertionError("the Ctrl-C was lost")


def near_the_recursion_limit():
    """The read's own error is no Ctrl-C, and must not come back later."""
    importlib.import_module("torch")

    def import_at(depth):
        if depth:
            return import_at(depth - 1)
        import torch  # noqa: F401

    limit = sys.getrecursionlimit()
    for depth in range(limit - 20, limit):
        try:
            import_at(depth)
        except RecursionError:
            continue
        time.sleep(0)  # What was deferred would be raised here.


def in_envs():
    with oxcart.EnvPool("CartPole-v1", 2, num_workers=1) as pool:
        interrupt_everywhere(lambda: (pool.reset(), pool.step([0, 1])))


def on_dropping_an_unroll():
    def policy(obs):
        return {"action": (obs[:, 0] > 0).long()}

    with oxcart.Rollout("CartPole-v1", 2, policy, length=2, num_workers=1) as rollout:
        unrolls = [next(rollout)]
        interrupt_at(0, unrolls.clear)
        assert not unrolls


def on_dropping_a_moolib_reduction():
    import torch

    from oxcart import moolib

    rpc = moolib.Rpc()
    rpc.set_name("member")
    address = f"ipc://{moolib.create_uid()}"
    broker = moolib.Broker()
    broker.listen(address)
    rpc.connect(address)
    group = moolib.Group(rpc, "all")
    while not group.active():
        broker.update()
        group.update()
    reductions = [group.all_reduce("sum", torch.ones(1))]
    interrupt_at(0, reductions.clear)
    assert not reductions


if __name__ == "__main__":
    globals()[sys.argv[1]]()
