"""One bad replica of four costs a glob few of its calls."""

import itertools
import time
from functools import partial

import pytest
from support.service import Gate
from support.waiting import PATIENCE, eventually, in_background, in_threads

import oxcart

CALLS = 240
FEW = CALLS // 20


def work():
    time.sleep(0.002)
    return oxcart.context().peer.name


def broken():
    raise RuntimeError("out of memory")


@pytest.fixture
def caller(make_peer):
    return make_peer("caller")


@pytest.fixture
def replicas(make_peer, caller):
    replicas = [make_peer(f"model-{index}") for index in range(4)]
    for replica in replicas[1:]:
        replica.define("work", work)
    for replica in replicas:
        replica.define("ping", lambda: None)
        caller.connect(replica.listen())
        caller.call(replica.name, "ping")
    return replicas


@pytest.fixture
def bad(replicas):
    """The first of four replicas, which has yet to define "work"."""
    return replicas[0]


def outcome(future):
    return future.exception() or future.result()


def call_from(threads, caller, timeout=PATIENCE):
    models = caller.remote("model-*", timeout=timeout)

    def call(_):
        return [outcome(models.work.submit()) for _ in range(CALLS // threads)]

    return list(itertools.chain(*in_threads(threads, call)))


def define_work(caller, replica, handler, name="work", **options):
    replica.define(name, handler, **options)
    caller.call(replica.name, "ping")  # The answer follows the news of the definition.


def calls_sent(caller, replica):
    return caller.stats()["links"][replica.name]["calls_sent"]


def failures(outcomes):
    return sum(isinstance(one, oxcart.Error) for one in outcomes)


def test_one_that_lacks_the_function_is_passed_over_until_it_has_it(caller, bad):
    assert set(call_from(8, caller)) == {"model-1", "model-2", "model-3"}
    bad.define("work", work)
    eventually(lambda: caller.call("model-*", "work") == "model-0")
    bad.undefine("work")
    caller.call("model-0", "ping")
    assert failures(call_from(8, caller)) == 0


def test_a_function_that_none_has_is_an_error(caller, bad):
    with pytest.raises(oxcart.NoSuchFunction):
        caller.call("model-*", "missing")


@pytest.mark.parametrize("threads", [1, 8])
def test_one_that_raises_at_once_gets_few_calls(caller, bad, threads):
    define_work(caller, bad, broken)
    assert failures(call_from(threads, caller)) < FEW


def test_one_that_raises_gets_little_of_a_burst(caller, replicas):
    # A burst waits only 0.2 s for first answers. If a stall delays them, it is tried again.
    for name in map("work-{}".format, range(20)):
        for replica in replicas:
            define_work(caller, replica, broken if replica is replicas[0] else work, name)
        began = time.monotonic()
        futures = [caller.submit("model-*", name) for _ in range(CALLS)]
        for future in futures[: len(replicas)]:
            future.exception()
        was_prompt = time.monotonic() - began < 0.15
        failed = failures(map(outcome, futures))
        if was_prompt:
            break
    assert failed < FEW


def test_first_calls_with_little_time_do_not_wait_for_first_answers(caller, bad, cleanup):
    gate = Gate()
    cleanup.callback(gate.open)
    bad.define("hold", gate.hold, workers=8)
    before = calls_sent(caller, bad)
    models = caller.remote("model-[0]", timeout=0.19)
    for tag in range(8):
        models.hold.submit(tag)
    assert calls_sent(caller, bad) == before + 8


def test_one_that_recovers_gets_calls_again(caller, bad):
    behaviour = [broken]
    define_work(caller, bad, lambda: behaviour[0]())
    assert failures(call_from(8, caller)) > 0
    behaviour[0] = work
    eventually(lambda: call_from(8, caller).count("model-0") > CALLS // 8)


def test_one_that_hangs_gets_few_calls(caller, bad, cleanup):
    gate = Gate()
    cleanup.callback(gate.open)
    define_work(caller, bad, gate.hold, workers=8)
    models, first = caller.remote("model-*"), calls_sent(caller, bad)

    def await_only_the_bad(futures, before):
        return sum(not future.done() for future in futures) <= calls_sent(caller, bad) - before

    for _ in range(CALLS // 8):
        before = calls_sent(caller, bad)
        futures = [models.work.submit() for _ in range(8)]
        eventually(partial(await_only_the_bad, futures, before))
        for future in futures:
            future.cancel()
    assert 0 < calls_sent(caller, bad) - first < FEW


def test_one_that_drains_gets_no_more(caller, bad, cleanup):
    gate = Gate()
    cleanup.callback(gate.open)
    bad.define("work", work)
    bad.define("hold", gate.hold)
    held = caller.submit("model-0", "hold", "done")
    eventually(lambda: gate.started)
    closing = in_background(bad.close, PATIENCE)
    eventually(lambda: caller.submit("model-0", "ping").exception())
    assert failures(call_from(8, caller)) < FEW
    gate.open()
    assert held.result() == "done"
    closing.result()


def test_a_failure_of_one_function_counts_against_no_other(caller, bad):
    bad.define("work", broken)
    call_from(8, caller)
    for _ in range(40):
        caller.call("model-*", "ping")
    assert bad.stats()["functions"]["ping"]["calls"] > 5


def test_calls_that_fail_everywhere_are_still_answered(caller, bad):
    bad.define("work", work)
    for _ in range(40):
        with pytest.raises(oxcart.RemoteError):
            caller.call("model-*", "work", "an argument too many")
    eventually(lambda: len(set(call_from(8, caller))) == 4)
