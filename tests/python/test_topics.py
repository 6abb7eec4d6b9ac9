import gc
import os
import re
import signal
import time
from collections import Counter
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import pytest
import torch
from support.compare import assert_same
from support.corpus import CORPUS
from support.processes import MIB, descriptor_count, resident_bytes, thread_count
from support.relay import Relay
from support.waiting import MOMENT, PATIENCE, PROMPT, eventually, in_background, is_blocked

import oxcart


@pytest.fixture(params=["auto", "tcp"])
def reader(request, make_peer, address):
    peer = make_peer("reader", transport=request.param)
    peer.connect(address)
    return peer


def test_versions_count_from_1_and_only_the_newest_is_kept(server, reader):
    subscription = reader.subscribe("server", "weights")
    assert subscription.latest() is None
    assert [server.publish("weights", n) for n in ("a", "b", "c")] == [1, 2, 3]
    assert server.publish("other", "x") == 1
    assert subscription.wait(2, PATIENCE) == subscription.latest() == (3, "c")
    assert reader.subscribe("server", "weights").wait(timeout=PATIENCE) == (3, "c")

    waiter = in_background(subscription.wait, 9)
    server.publish("weights", "d", version=9)
    assert is_blocked(waiter)
    assert server.publish("weights", "e") == 10
    assert waiter.result(PATIENCE) == (10, "e")


def test_a_version_may_be_0_or_repeat_but_not_go_back(server, reader):
    subscription = reader.subscribe("server", "weights")
    server.publish("weights", "a", version=0)
    assert subscription.wait(-1, PATIENCE) == (0, "a")
    server.publish("weights", "b", version=5)
    server.publish("weights", "c", version=torch.tensor(5))
    with pytest.raises(ValueError, match="at version 5, and versions never go back"):
        server.publish("weights", "d", version=4)
    eventually(lambda: subscription.latest() == (5, "c"))


def test_every_kind_of_tree(server, reader):
    subscription = reader.subscribe("server", "trees")
    for make in CORPUS.values():
        version = server.publish("trees", make())
        assert_same(subscription.wait(version - 1, PATIENCE)[1], make())


def test_writing_changes_nobody_elses_value(server, reader):
    tree = {"large": torch.zeros(MIB), "small": torch.zeros(2), "array": np.zeros(MIB)}
    server.publish("weights", tree)
    subscriptions = [peer.subscribe("server", "weights") for peer in (reader, reader, server)]
    for each in (tree, *(s.wait(timeout=PATIENCE)[1] for s in subscriptions)):
        for leaf in each.values():
            assert not leaf.any()
            leaf += 1
    assert not any(leaf.any() for s in subscriptions for leaf in s.latest()[1].values())


def test_a_value_is_never_torn(server, reader):
    last = 300
    publishing = in_background(
        lambda: [server.publish("w", [torch.full((20_000,), n)] * 3) for n in range(1, last + 1)]
    )
    subscription, version = reader.subscribe("server", "w"), 0
    while version < last:
        version, tree = subscription.wait(version, PATIENCE)
        assert torch.cat(tree).unique().tolist() == [version]
    publishing.result(PATIENCE)


def _read_then_write(parent, address):
    def own_bytes():
        status = Path("/proc/self/status").read_text()
        return int(status.split("RssAnon:")[1].split()[0]) * 1024

    torch.set_num_threads(1)
    with oxcart.Peer() as peer:
        peer.connect(address)
        before = own_bytes()
        weights = peer.subscribe("server", "weights").wait(timeout=PATIENCE)[1]
        total, after_reading = weights.sum().item(), own_bytes()
        weights += 1
        return total, after_reading - before, own_bytes() - before, peer.stats()["bytes_received"]


def test_subscribers_on_the_host_share_the_bytes_until_they_write(server, address, start_child):
    server.publish("weights", torch.ones(16 * MIB))
    for child in [start_child(_read_then_write, address) for _ in range(2)]:
        total, after_reading, after_writing, received = child.receive()
        assert total == 16 * MIB
        assert after_reading < 16 * MIB < 64 * MIB <= after_writing
        assert received < MIB


def _subscribe_and_freeze(parent, address):
    with oxcart.Peer(transport="tcp") as peer:
        peer.connect(address)
        subscription = peer.subscribe("server", "weights")
        parent.send(subscription.wait(timeout=PATIENCE)[0])
        return subscription.wait(parent.recv() - 1, PATIENCE)[1][0].item()


def test_a_frozen_subscriber_costs_the_publisher_nothing(server, address, start_child):
    server.publish("weights", torch.zeros(1))
    child = start_child(_subscribe_and_freeze, address)
    assert child.receive() == 1
    child.signal(signal.SIGSTOP)
    weights = torch.zeros(2 * MIB)
    before = resident_bytes(os.getpid()), descriptor_count(os.getpid())
    for _ in range(100):
        version = server.publish("weights", weights.add_(1))
    assert resident_bytes(os.getpid()) - before[0] < 64 * MIB
    assert descriptor_count(os.getpid()) <= before[1] + 1
    child.signal(signal.SIGCONT)
    child.send(version)
    assert child.receive() == 100


def _versions_alive():
    return len(set(re.findall(r"oxcart-topic-\w+", Path("/proc/self/maps").read_text())))


def _fetch_and_stall(parent, address, count):
    """Asks for a value over each of `count` links, which then carry nothing more."""
    with ExitStack() as stack:
        links = []
        for _ in range(count):
            relay = stack.enter_context(Relay(address))
            peer = stack.enter_context(oxcart.Peer(transport="tcp"))
            peer.connect(relay.address)
            peer.call("server", "ping")
            links.append((relay, peer))
        parent.send(None)
        for relay, peer in links:
            parent.recv()
            relay.stall_after(100_000)
            stack.enter_context(peer.subscribe("server", "weights"))
            parent.send(None)
        parent.recv()


def test_slow_subscribers_hold_few_versions_and_let_a_quick_one_pass(
    make_peer, server, address, start_child
):
    def sent():
        return sum(link["calls_received"] for link in server.stats()["links"].values())

    server.define("ping", lambda: None)
    gc.collect()
    others = _versions_alive()
    child = start_child(_fetch_and_stall, address, 8)
    child.receive()
    for step in range(8):
        server.publish("weights", torch.full((2 * MIB,), step))
        calls = sent()
        child.send(None)
        child.receive()
        eventually(lambda calls=calls: sent() >= calls + 2)  # A poll and a fetch.
    assert _versions_alive() - others <= 3

    quick = make_peer(transport="tcp")
    quick.connect(address)
    assert quick.subscribe("server", "weights").wait(7, PATIENCE)[1][0] == 7


@pytest.mark.parametrize("count", [1, 20])
def test_the_last_value_arrives_unread_though_its_publisher_closes_at_once(server, reader, count):
    subscriptions = [reader.subscribe("server", "weights") for _ in range(2)]
    server.publish("weights", None, version=0)
    for subscription in subscriptions:
        subscription.wait(-1, PATIENCE)
    for step in range(1, count + 1):
        server.publish("weights", torch.full((MIB,), step, dtype=torch.uint8))
    server.close()
    for subscription in subscriptions:
        version, value = subscription.wait(count - 1, PROMPT)
        assert version == value[0] == count


def test_a_subscription_that_is_never_read_has_the_newest_value(server, reader):
    subscription = reader.subscribe("server", "weights")
    for step in range(1, 6):
        received = reader.stats()["bytes_received"]
        server.publish("weights", torch.full((MIB,), step, dtype=torch.uint8))
        eventually(lambda received=received: reader.stats()["bytes_received"] > received)
    server.close()
    assert subscription.wait(4, PROMPT)[1][0] == 5


@pytest.mark.parametrize("is_waiting", [True, False])
def test_a_restarted_publisher_wakes_a_waiter(make_peer, reader, is_waiting):
    address = reader.listen()
    subscription = reader.subscribe("learner", "weights")
    first = make_peer("learner")
    first.connect(address)
    first.publish("weights", "old", version=50)
    assert subscription.wait(timeout=PATIENCE) == (50, "old")
    waiters = [in_background(subscription.wait, 50) for _ in range(3 * is_waiting)]
    time.sleep(MOMENT)
    first.close()

    second = make_peer("learner")
    second.connect(address)
    second.publish("weights", "new")
    eventually(lambda: subscription.latest() == (1, "new"))
    for waiter in waiters or [in_background(subscription.wait, 50)]:
        assert waiter.result(PATIENCE) == (1, "new")
    assert is_blocked(in_background(subscription.wait, 1))


def test_a_glob_follows_one_publisher_and_then_the_next(make_peer, reader):
    address, learners = reader.listen(), {}
    for name in ("learner-0", "learner-1", "learner-silent"):
        learners[name] = make_peer(name)
        learners[name].connect(address)
    for name in ("learner-0", "learner-1"):
        learners[name].publish("weights", name)
    subscription = reader.subscribe("learner-*", "weights")
    _, followed = subscription.wait(timeout=PATIENCE)
    waiter = in_background(subscription.wait, 1)
    assert is_blocked(waiter)
    learners[followed].close()
    assert {followed, waiter.result(PATIENCE)[1]} == {"learner-0", "learner-1"}


def test_subscribers_are_no_load_to_a_glob(make_peer, reader):
    address, subscriptions = reader.listen(), []
    for name in ("learner-0", "learner-1"):
        learner = make_peer(name)
        learner.define("who", lambda name=name: name)
        learner.publish("weights", 0)
        learner.connect(address)
        assert reader.call(name, "who") == name
    for _ in range(3):
        subscriptions.append(reader.subscribe("learner-0", "weights"))
        subscriptions[-1].wait(timeout=PATIENCE)
    assert Counter(reader.call("learner-*", "who") for _ in range(10))["learner-0"] == 5


def test_a_timeout_says_what_is_wrong(client):
    subscription = client.subscribe("nobody", "weights")

    def names_the_cause():
        with pytest.raises(oxcart.Timeout, match="no version of 'weights' above 0") as caught:
            subscription.wait(timeout=MOMENT)
        return "dialled" in str(caught.value)

    eventually(names_the_cause)


def test_what_cannot_be_received_is_an_error(make_peer, reader):
    small = make_peer(limits=oxcart.Limits(max_message_bytes=MIB))
    small.connect(reader.listen())
    reader.publish("weights", torch.zeros(MIB))
    subscription = small.subscribe("reader", "weights")
    with pytest.raises(oxcart.EncodeError, match="max_message_bytes"):
        subscription.wait(timeout=PATIENCE)
    reader.publish("weights", 1)
    eventually(lambda: subscription.latest() == (2, 1))

    pickler = make_peer("pickler", allow_pickle=True)
    small.connect(pickler.listen())
    pickler.publish("weights", {1, 2})
    with pytest.raises(oxcart.EncodeError, match="allow_pickle"):
        small.subscribe("pickler", "weights").wait(timeout=PATIENCE)


def test_a_stranger_gets_no_value(make_peer):
    publisher, stranger = make_peer("publisher", token="a" * 16), make_peer(token="b" * 16)
    publisher.publish("weights", 1)
    stranger.connect(publisher.listen())
    with pytest.raises(oxcart.AuthError):
        stranger.subscribe("publisher", "weights").wait(timeout=PATIENCE)


@pytest.mark.parametrize(
    ("misuse", "error", "message"),
    [
        (lambda p: p.publish("", 1), ValueError, "1 to 255 bytes"),
        (lambda p: p.publish(1, 1), TypeError, "topic must be a str"),
        (lambda p: p.publish("t", object()), oxcart.EncodeError, "object"),
        (lambda p: p.publish("t", 1, version=-1), ValueError, "version must be at least 0"),
        (lambda p: p.subscribe("", "t"), ValueError, "name"),
        (lambda p: p.subscribe("p", "t" * 256), ValueError, "1 to 255 bytes"),
        (lambda p: p.define("oxcart/poll/topics", print), ValueError, "reserved"),
        (lambda p: p.call("server", "oxcart/poll/topics"), oxcart.EncodeError, "malformed"),
        (lambda p: p.call("server", "oxcart/"), oxcart.NoSuchFunction, "has no"),
    ],
)
def test_misuse(server, misuse, error, message):
    with pytest.raises(error, match=message):
        misuse(server)
    assert server.publish("t", 1) == 1


def test_closing_ends_waits_and_keeps_the_last_value(server, client):
    server.publish("weights", "last")
    closed, drained = (client.subscribe("server", "weights") for _ in range(2))
    waiters = []
    for subscription in (closed, drained):
        subscription.wait(timeout=PATIENCE)
        waiters.append(in_background(subscription.wait, 1))
    closed.close()
    start = time.monotonic()
    server.close(drain=PATIENCE)
    client.close(drain=PATIENCE)
    assert time.monotonic() - start < PROMPT
    for waiter, what in zip(waiters, ("subscription", "peer"), strict=True):
        with pytest.raises(oxcart.Error, match=f"the {what} .* is closed"):
            waiter.result(PATIENCE)
    assert closed.latest() == drained.latest() == (1, "last")


def test_a_subscription_that_is_dropped_leaves_nothing(server, client):
    server.publish("weights", torch.zeros(MIB))
    client.subscribe("server", "weights").wait(timeout=PATIENCE)
    gc.collect()
    before = thread_count(os.getpid()), descriptor_count(os.getpid())
    for _ in range(50):
        client.subscribe("server", "weights").wait(timeout=PATIENCE)
    eventually(lambda: thread_count(os.getpid()) <= before[0])
    eventually(lambda: descriptor_count(os.getpid()) <= before[1])
    eventually(lambda: client.stats()["links"]["server"]["calls_in_flight"] == 0)
