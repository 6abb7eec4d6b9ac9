"""Every blocking call releases the GIL, and yields to Ctrl-C."""

import signal
import sys
import threading
import time
from functools import partial

import pytest
import torch
from support.processes import MIB
from support.programs import run_program
from support.service import Gate
from support.waiting import MOMENT, PATIENCE, PROMPT

import oxcart


def call(server, remote):
    return remote.hold


def call_to_an_absent_peer(server, remote):
    return server.remote("nobody").f


def future_result(server, remote):
    return remote.hold.submit().result


def future_exception(server, remote):
    return remote.hold.submit().exception


def submit_without_credit(server, remote):
    payload = torch.zeros(MIB)
    return lambda: [remote.hold.submit(None, payload) for _ in range(10)]


def batcher_get(server, remote):
    return oxcart.Batcher(1).get


def batcher_iteration(server, remote):
    return partial(next, iter(oxcart.Batcher(1)))


def batcher_add(server, remote):
    batcher = oxcart.Batcher(1, capacity=1)
    batcher.stack(torch.zeros(1))
    return partial(batcher.stack, torch.zeros(1))


def subscription_wait(server, remote):
    return server.subscribe("nobody", "weights").wait


def group_wait(server, remote):
    return partial(oxcart.Group(server, "learners").wait, 2)


def reduction_result(server, remote):
    return oxcart.Group(server, "learners").all_reduce(1).result


def accumulator_step(server, remote):
    model = torch.nn.Linear(1, 1)
    optimizer = torch.optim.SGD(model.parameters())
    return partial(oxcart.Accumulator(oxcart.Group(server, "learners"), model, optimizer).step, 1)


def draining_close(server, remote):
    remote.hold.submit()
    remote.ping()
    return partial(server.close, drain=PATIENCE)


def block_until_interrupted(parent, prepare, transport):
    gate = Gate()
    server = oxcart.Peer("server", limits=oxcart.Limits(max_queued_bytes=MIB))
    server.define("hold", gate.hold)
    server.define("ping", lambda: "pong")
    client = oxcart.Peer(transport=transport)
    client.connect(server.listen())
    remote = client.remote("server")
    remote.ping()
    block = prepare(server, remote)

    # From here on, another thread runs only when this one gives up the GIL of its own accord.
    sys.setswitchinterval(10 * PATIENCE)
    blocking = threading.Event()
    threading.Thread(target=lambda: blocking.wait() and parent.send("blocked")).start()
    with pytest.raises(KeyboardInterrupt):
        blocking.set()
        block()
    parent.send("interrupted")

    gate.open()
    if prepare is not draining_close:
        assert remote.hold("again") == "again"
    client.close()
    server.close()
    return "closed"


@pytest.mark.parametrize(
    ("prepare", "transport"),
    [
        *((prepare, "tcp") for prepare in (call, future_result, submit_without_credit)),
        *((prepare, "auto") for prepare in (call, future_result, submit_without_credit)),
        *((prepare, "auto") for prepare in (call_to_an_absent_peer, future_exception)),
        *((prepare, "auto") for prepare in (batcher_get, batcher_iteration, batcher_add)),
        *((prepare, "auto") for prepare in (subscription_wait, group_wait)),
        *((prepare, "auto") for prepare in (reduction_result, accumulator_step)),
        (draining_close, "auto"),
    ],
)
def test_ctrl_c_interrupts_and_the_peer_still_works(start_child, prepare, transport):
    child = start_child(block_until_interrupted, prepare, transport)
    assert child.receive() == "blocked"
    time.sleep(MOMENT)  # Past any spinning, into real sleep.
    child.signal(signal.SIGINT)
    assert child.receive(PROMPT) == "interrupted"
    assert child.receive() == "closed"


def wait_through_signals(parent):
    gate, ticks = Gate(), []
    with oxcart.Peer("server") as peer:
        peer.define("hold", gate.hold)
        signal.signal(signal.SIGALRM, lambda *_: ticks.append(1) if len(ticks) < 3 else gate.open())
        signal.setitimer(signal.ITIMER_REAL, 0.02, 0.02)
        try:
            return peer.call("server", "hold", "answer")
        finally:
            signal.setitimer(signal.ITIMER_REAL, 0)


def test_other_signal_handlers_run_during_a_call_without_ending_it(start_child):
    assert start_child(wait_through_signals).receive() == "answer"


@pytest.mark.parametrize(
    "program",
    [
        "in_training",
        "in_an_accumulator",
        "in_calls_and_batches",
        "in_errors",
        "in_envs",
        "while_another_thread_imports_torch",
        "on_dropping_an_unroll",
        "on_dropping_a_moolib_reduction",
    ],
)
def test_ctrl_c_is_never_lost(program):
    run_program("interrupt_programs", program)


def test_only_interruptions_are_raised_later():
    run_program("interrupt_programs", "near_the_recursion_limit")
