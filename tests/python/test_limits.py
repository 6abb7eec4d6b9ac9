"""Limits on trees, links and handshakes, and a process that runs out of descriptors."""

import os
import resource
import select
import socket
from contextlib import suppress

import pytest
import torch
from support.links import transport_option
from support.service import serve
from support.waiting import PROMPT, eventually

import oxcart

TOKEN = "a token for the tests"


@pytest.fixture(params=["sender", "receiver"])
def few_leaves(request, make_peer):
    """A function, on a link where one end allows 100 leaves."""
    few, many = oxcart.Limits(max_leaves=100), oxcart.Limits()
    server = make_peer("server", limits=few if request.param == "receiver" else many)
    client = make_peer(limits=few if request.param == "sender" else many)
    server.define("count", len)
    client.connect(server.listen())
    return client.remote("server").count


@pytest.mark.parametrize("item", [0, [], (0,)], ids=["leaves", "containers", "both"])
def test_max_leaves_holds_exactly(few_leaves, item):
    most = 100 if item == 0 else 99  # The list around them is a container too.
    assert few_leaves([item] * most) == most
    for count in (most + 1, 100_000):
        with pytest.raises(oxcart.EncodeError, match="max_leaves, which is 100") as error:
            few_leaves([item] * count)
        assert error.value.may_have_run is False
    assert few_leaves([]) == 0


def test_the_items_of_a_nested_tensor_count_as_leaves(make_peer):
    server, client = make_peer("server", limits=oxcart.Limits(max_leaves=10)), make_peer()
    server.define("f", lambda x: x.size(0))
    client.connect(server.listen())
    assert client.call("server", "f", torch.nested.nested_tensor([torch.ones(1)] * 10)) == 10
    with pytest.raises(oxcart.EncodeError, match="max_leaves"):
        client.call("server", "f", torch.nested.nested_tensor([torch.ones(1)] * 11))


def test_a_tree_that_repeats_itself_past_any_memory_is_refused(remote):
    tree = [0]
    for _ in range(60):
        tree = [tree, tree]
    with pytest.raises(oxcart.EncodeError, match="max_leaves"):
        remote.f(tree)


def test_a_peer_past_max_connections_is_refused_until_there_is_room(make_peer):
    server = make_peer("server", limits=oxcart.Limits(max_connections=2))
    server.define("f", lambda: 1)
    address, clients = server.listen(), [make_peer() for _ in range(3)]
    for client in clients[:2]:
        client.connect(address)
        client.call("server", "f")
    clients[2].connect(address)
    impatient = clients[2].remote("server", timeout=0.1)
    eventually(
        lambda: "max_connections allows, which is 2" in str(impatient.f.submit().exception())
    )
    assert server.call("server", "f") == 1
    clients[0].close()
    assert clients[2].call("server", "f") == 1


def test_a_full_peer_does_not_dial(make_peer):
    client, first = make_peer(limits=oxcart.Limits(max_connections=1)), make_peer("first")
    client.connect(first.listen())
    client.submit("first", "f").exception()
    with socket.create_server(("127.0.0.1", 0)) as listener:
        client.connect(f"127.0.0.1:{listener.getsockname()[1]}")
        error = client.remote("second", timeout=0.3).f.submit().exception()
        assert "max_connections allows, which is 1" in str(error)
        assert not select.select([listener], [], [], 0)[0]
        first.close()
        assert select.select([listener], [], [], PROMPT)[0]


@pytest.fixture
def stranger(cleanup):
    def connect(address):
        connection = socket.create_connection(("127.0.0.1", int(address.rpartition(":")[2])))
        connection.settimeout(PROMPT)
        return cleanup.enter_context(connection)

    return connect


def await_hangup(connection):
    with suppress(ConnectionError):
        while connection.recv(4096):
            pass


def test_a_silent_connection_ends_at_handshake_timeout(make_peer, stranger, caplog):
    server = make_peer(token=TOKEN, limits=oxcart.Limits(handshake_timeout=0.1))
    await_hangup(stranger(server.listen()))
    eventually(lambda: "handshake_timeout, which is 0.1 s" in caplog.text)


def test_an_endless_handshake_ends_at_max_handshake_bytes(make_peer, stranger, caplog):
    server = make_peer(token=TOKEN, limits=oxcart.Limits(handshake_timeout=1000))
    connection = stranger(server.listen())
    record = bytes([22, 3, 1, 4, 0])  # Of 1,024 bytes of a TLS handshake.
    long_hello = bytes([1, 1, 0, 0]).ljust(1024, b"\0")
    with suppress(ConnectionError):
        connection.sendall(record + long_hello + (record + bytes(1024)) * 40)
    await_hangup(connection)
    eventually(lambda: "max_handshake_bytes, which is 16384" in caplog.text)


def test_strangers_past_max_handshakes_give_way_to_a_peer(make_peer, stranger):
    limits = oxcart.Limits(max_handshakes=4, handshake_timeout=1000)
    server, client = make_peer("server", token=TOKEN, limits=limits), make_peer(token=TOKEN)
    server.define("f", lambda: 1)
    address = server.listen()
    strangers = [stranger(address) for _ in range(20)]
    for connection in strangers[:16]:
        await_hangup(connection)
    client.connect(address)
    assert client.submit("server", "f").result(PROMPT) == 1


@pytest.mark.parametrize(
    ("limit", "value"),
    [
        ("dead_after", 0),
        ("dead_after", float("nan")),
        ("handshake_timeout", -1),
        ("max_leaves", 0),
        ("max_connections", 0),
        ("max_handshakes", 0),
        ("max_handshake_bytes", 100),
    ],
)
def test_a_limit_that_cannot_work_is_named(limit, value):
    with pytest.raises(ValueError, match=limit):
        oxcart.Limits(**{limit: value})


def use_up_descriptors(spare):
    """Returns those that it has opened."""
    resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
    opened = []
    with suppress(OSError):
        while True:
            opened.append(os.open(os.devnull, os.O_RDONLY))
    for _ in range(spare):
        os.close(opened.pop())
    return opened


def free(descriptors):
    for descriptor in descriptors:
        os.close(descriptor)


def make_peers_with_few_descriptors(parent):
    oxcart.Peer().close()
    outcomes = []
    for spare in range(16):
        before = len(os.listdir("/proc/self/fd"))
        opened = use_up_descriptors(spare)
        try:
            with oxcart.Peer("alone") as peer:
                peer.define("f", lambda: "works")
                peer.listen()
                outcomes.append(peer.call("alone", "f"))
        except OSError as error:
            outcomes.append(os.strerror(error.errno))
        peer = None
        free(opened)
        eventually(lambda before=before: len(os.listdir("/proc/self/fd")) <= before)
    return outcomes


def test_a_peer_with_too_few_descriptors_says_so_and_leaks_none(start_child):
    outcomes = start_child(make_peers_with_few_descriptors).receive()
    assert set(outcomes) == {"Too many open files", "works"}


def dial_with_few_descriptors(parent, address, transport):
    for spare in range(4):
        with oxcart.Peer(transport=transport_option(transport)) as peer:
            opened = use_up_descriptors(spare)
            peer.connect(address)
            future = peer.submit("server", "echo", spare)
            error = peer.remote("server", timeout=0.3).echo.submit().exception()
            assert error is None or "Too many open files" in str(error), error
            free(opened)
            assert future.result(PROMPT) == spare
    return "done"


def test_a_dialler_without_descriptors_says_so_and_links_once_it_has_some(
    link, transport, start_child
):
    assert start_child(dial_with_few_descriptors, link.address, transport).receive() == "done"


def define_exhaustion(peer):
    opened = []
    peer.define("use_up", lambda spare: opened.extend(use_up_descriptors(spare)))
    peer.define("free", lambda: free(opened))


@pytest.mark.parametrize("spare", range(3))
def test_a_server_without_descriptors_keeps_its_links_and_takes_more_later(
    make_peer, start_child, spare
):
    address = start_child(serve, "127.0.0.1:0", {}, define_exhaustion).receive()
    old, new = make_peer(), make_peer()
    old.connect(address)
    old.call("server", "use_up", spare)
    new.connect(address)
    new.remote("server", timeout=0.2).absent.submit().exception()
    old.call("server", "free")
    assert type(new.submit("server", "absent").exception(PROMPT)) is oxcart.NoSuchFunction


def test_strangers_cannot_take_all_descriptors(make_peer, start_child, cleanup):
    def can_open_files():
        return client.submit("server", "open_files", 128).exception() is None

    address = start_child(serve, "127.0.0.1:0", {}, define_few_descriptors).receive()
    client = make_peer()
    client.connect(address)
    assert can_open_files()
    for _ in range(300):
        stranger = socket.create_connection(("127.0.0.1", int(address.rpartition(":")[2])))
        assert cleanup.enter_context(stranger).recv(1)
    assert can_open_files()


def define_few_descriptors(peer):
    resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
    peer.define("open_files", lambda count: free([os.dup(0) for _ in range(count)]))
