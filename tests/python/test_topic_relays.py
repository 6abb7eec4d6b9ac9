"""Large values between hosts. Here a link that stays on TCP stands for one to another host."""

import os
import signal
import socket
from pathlib import Path

import numpy as np
import pytest
from support.processes import MIB
from support.relay import Relay
from support.waiting import PATIENCE, eventually

import oxcart

TOKEN = "0123456789abcdef"
SIZE = 4 * MIB


def value(version):
    return np.random.default_rng(version).integers(256, size=SIZE, dtype=np.uint8)


def stats(peer):
    return peer.stats()["topics"]["weights"]


def copies(peers, key):
    return sum(stats(peer)[key] for peer in peers) // SIZE


def listening_ports():
    own = {os.path.realpath(fd).rpartition(":")[2] for fd in Path("/proc/self/fd").iterdir()}
    rows = [line.split() for line in Path("/proc/self/net/tcp").read_text().splitlines()]
    return {row[1] for row in rows if row[3] == "0A" and f"[{row[9]}]" in own}


class Cluster:
    def __init__(self, make_peer, **options):
        self.make_peer, self._options = make_peer, options
        self.publisher = make_peer("publisher", transport="tcp", **options)
        self.address = self.publisher.listen()
        self.peers, self.subscriptions = [], []
        self.version = self.publisher.publish("weights", value(1))

    def add(self, count=1, address=None, transport="tcp", **options):
        """One at a time, so that their places are known: two under each, in order."""
        for _ in range(count):
            self.peers.append(self.make_peer(transport=transport, **self._options, **options))
            self.peers[-1].connect(address or self.address)
            self.subscriptions.append(self.peers[-1].subscribe("publisher", "weights"))
            self.check(self.subscriptions[-1:])

    def publish(self):
        self.version = self.publisher.publish("weights", value(self.version + 1))

    def check(self, subscriptions=None):
        for subscription in subscriptions or self.subscriptions:
            version, array = subscription.wait(self.version - 1, PATIENCE)
            assert version == self.version
            assert np.array_equal(array, value(version))


@pytest.fixture
def cluster(make_peer):
    return Cluster(make_peer, token=TOKEN)


@pytest.mark.parametrize("token", [None, TOKEN])
def test_the_subscribers_of_a_host_fetch_each_version_once(make_peer, token):
    cluster = Cluster(make_peer, token=token)
    ports = listening_ports()
    cluster.add(4, transport="auto")
    cluster.publish()
    cluster.check()
    assert stats(cluster.publisher)["hosts"] == 1
    assert cluster.publisher.stats()["bytes_sent"] // SIZE == 2
    assert sum(stats(peer)["mapped"] for peer in cluster.peers) == 6
    assert listening_ports() <= ports

    cluster.subscriptions.pop(0).close()  # It was the one that fetched.
    cluster.publish()
    cluster.check()
    assert copies(cluster.peers, "bytes_fetched") == 3
    cluster.subscriptions.clear()
    eventually(lambda: stats(cluster.publisher)["hosts"] == 0)


def test_hosts_relay_so_the_publisher_sends_under_three_copies(cluster):
    cluster.add(7)
    for _ in range(2):
        cluster.publish()
        cluster.check()
    assert copies(cluster.peers, "bytes_fetched") == 3 * 7
    assert cluster.publisher.stats()["bytes_sent"] // SIZE < 3 * 3
    eventually(lambda: copies([cluster.publisher, *cluster.peers], "bytes_served") >= 3 * 7)
    assert (stats(cluster.publisher)["published"], stats(cluster.peers[6])["received"]) == (3, 3)


def test_a_small_value_goes_straight_to_each_subscriber(cluster):
    cluster.add(3)
    served, first = (
        stats(cluster.publisher)["bytes_served"],
        stats(cluster.peers[0])["bytes_fetched"],
    )
    cluster.publisher.publish("weights", "small")
    assert [each.wait(1, PATIENCE) for each in cluster.subscriptions] == [(2, "small")] * 3
    each = stats(cluster.peers[0])["bytes_fetched"] - first
    assert stats(cluster.publisher)["bytes_served"] - served == 3 * each > 0


@pytest.mark.parametrize("insecure", [False, True])
def test_without_a_token_nobody_listens_or_links_to_another_subscriber(make_peer, insecure):
    cluster = Cluster(make_peer, insecure=insecure)
    ports = listening_ports()
    cluster.add(3, transport="auto")
    cluster.add(3)
    assert listening_ports() <= ports
    assert all(set(peer.stats()["links"]) == {"publisher"} for peer in cluster.peers)


def test_only_a_host_that_needs_a_relay_listens_and_it_admits_no_stranger(cluster, make_peer):
    ports = listening_ports()
    cluster.add()
    assert listening_ports() <= ports
    cluster.add(2)
    opened = listening_ports() - ports
    assert {port[:8] for port in opened} == {"0100007F"}  # The interface towards the publisher
    stranger = make_peer(token="another token, just as long")
    stranger.connect(f"127.0.0.1:{int(opened.pop()[9:], 16)}")
    with pytest.raises(oxcart.AuthError):
        stranger.subscribe("*", "weights").wait(timeout=PATIENCE)


def test_a_relay_that_closes_half_way_is_replaced_and_no_byte_comes_twice(cluster, cleanup):
    link = cleanup.enter_context(Relay(cluster.address))
    cluster.add(address=link.address)
    cluster.add(5)
    relay = cluster.peers[0]
    link.stall_after(SIZE // 2)
    cluster.publish()
    eventually(lambda: stats(relay)["bytes_fetched"] > SIZE + SIZE // 4)
    relay.close()
    cluster.check(cluster.subscriptions[1:])
    assert len({stats(peer)["bytes_fetched"] for peer in cluster.peers[1:]}) == 1
    assert np.array_equal(cluster.subscriptions[0].latest()[1], value(1))


def _subscribe(parent, address):
    with oxcart.Peer(transport="tcp", token=TOKEN) as relay, oxcart.Peer(token=TOKEN) as neighbour:
        subscriptions = []
        for peer in (relay, neighbour):
            peer.connect(address)
            subscriptions.append(peer.subscribe("publisher", "weights"))
            subscriptions[-1].wait(timeout=PATIENCE)
        parent.send(None)
        return [np.array_equal(each.wait(1, PATIENCE)[1], value(2)) for each in subscriptions]


def test_a_frozen_relay_or_process_of_the_same_host_only_costs_time(cluster, start_child):
    child = start_child(_subscribe, cluster.address)
    child.receive()
    cluster.add(2, transport="auto")
    cluster.add(3)
    child.signal(signal.SIGSTOP)
    cluster.publish()
    cluster.check()
    child.signal(signal.SIGCONT)
    assert child.receive() == [True, True]


def test_a_newcomer_does_not_start_with_the_old_value_of_a_frozen_process(cluster, start_child):
    child = start_child(_subscribe, cluster.address)
    child.receive()
    child.signal(signal.SIGSTOP)
    cluster.publish()
    newcomers = []
    for transport in ("auto", "tcp", "tcp"):  # One shares its host, and one has it as a relay.
        cluster.peers.append(cluster.make_peer(transport=transport, token=TOKEN))
        cluster.peers[-1].connect(cluster.address)
        newcomers.append(cluster.peers[-1].subscribe("publisher", "weights"))
    eventually(lambda: all(each.latest() for each in newcomers))
    cluster.check(newcomers)
    assert [stats(peer)["received"] for peer in cluster.peers] == [1, 1, 1]


def test_hosts_that_reach_no_relay_ask_the_publisher_until_a_link_forms(cluster, cleanup):
    closed = cleanup.enter_context(socket.socket())
    closed.bind(("127.0.0.1", 0))  # It refuses, as a firewall may.
    for _ in range(8):
        cluster.peers.append(peer := cluster.make_peer(transport="tcp", token=TOKEN))
        peer.listen("127.0.0.1:0", advertise=f"127.0.0.1:{closed.getsockname()[1]}")
        peer.connect(cluster.address)
        cluster.subscriptions.append(peer.subscribe("publisher", "weights"))
    cluster.check()
    cluster.publish()
    cluster.check()
    assert copies(cluster.peers, "bytes_served") == 0
    assert max(stats(peer)["relay_failures"] for peer in cluster.peers) <= 1

    addresses = [peer.listen("127.0.0.1:0") for peer in cluster.peers]
    for index, peer in enumerate(cluster.peers):
        for address in addresses[:index]:
            peer.connect(address)

    def publisher_sends_under_three_copies():
        before = stats(cluster.publisher)["bytes_served"]
        cluster.publish()
        cluster.check()
        return stats(cluster.publisher)["bytes_served"] - before < 3 * SIZE

    eventually(publisher_sends_under_three_copies)


def test_a_subscriber_that_cannot_take_a_value_holds_up_no_other(cluster):
    cluster.add(transport="auto", limits=oxcart.Limits(max_message_bytes=2 * SIZE))
    cluster.add(transport="auto")
    cluster.publisher.publish("weights", np.ones(3 * SIZE, np.uint8))
    with pytest.raises(oxcart.EncodeError, match="max_message_bytes"):
        cluster.subscriptions[0].wait(1, PATIENCE)
    assert cluster.subscriptions[1].wait(1, PATIENCE)[1].sum() == 3 * SIZE


def test_values_that_come_faster_than_they_are_relayed_are_whole(cluster):
    cluster.add(5)
    for version in range(2, 41):
        cluster.publisher.publish("weights", np.full(MIB, version, np.uint8))
        for seen, array in (each.latest() for each in cluster.subscriptions):
            assert seen == 1 or (array == seen).all()
    assert all((each.wait(39, PATIENCE)[1] == 40).all() for each in cluster.subscriptions)


def test_relays_follow_a_restarted_publisher(cluster, make_peer):
    cluster.add(4)
    cluster.publisher.close()
    publisher = make_peer("publisher", transport="tcp", token=TOKEN)
    publisher.publish("weights", value(7))
    for peer in cluster.peers:
        publisher.connect(peer.listen())
    for subscription in cluster.subscriptions:
        assert np.array_equal(subscription.wait(1, PATIENCE)[1], value(7))
