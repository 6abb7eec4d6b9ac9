"""Without a token, a peer links only to peers of its own user."""

import ctypes
import os
import shutil
import socket
import stat
import subprocess
from pathlib import Path

import pytest
from support.waiting import PATIENCE, eventually

import oxcart
import oxcart.moolib

OTHER = 54321
NOBODY = 65534
CLONE_NEWUSER, CLONE_NEWNET = 0x10000000, 0x40000000
REFUSAL = "admits only its own user, and these two belong to different users.*token.*insecure=True"

needs_root = pytest.mark.skipif(os.geteuid() != 0, reason="needs to become another user")


@pytest.fixture(params=["127.0.0.1:0", "[::1]:0", "[::ffff:127.0.0.1]:0", "unix"])
def place(request, socket_dir):
    """An address that any user can listen on or dial."""
    if request.param == "unix":
        os.chmod(socket_dir, 0o777)
        return f"unix://{socket_dir}/socket"
    if request.param.startswith("["):
        try:
            socket.create_server(("::1", 0), family=socket.AF_INET6).close()
        except OSError:
            pytest.skip("needs IPv6")
    return request.param


def listen_for_all(peer, place):
    address = peer.listen(place)
    if address.startswith("unix://"):
        os.chmod(address.removeprefix("unix://"), 0o777)
    return address


def outcome(address, name="server", function="ping", timeout=PATIENCE, **options):
    with oxcart.Peer(timeout=timeout, **options) as peer:
        peer.connect(address)
        future = peer.submit(name, function)
        return future.exception() or future.result()


def dial_as_other(_parent, address, *target):
    os.setuid(OTHER)
    return [
        outcome(address, *target, transport=transport, insecure=True)
        for transport in ("auto", "tcp")
    ]


def assert_refused(errors, reason=REFUSAL):
    for error in errors:
        with pytest.raises(oxcart.AuthError, match=reason):
            raise error


@needs_root
def test_a_listener_refuses_another_user(server, place, start_child):
    server.define("ping", lambda: "pong")
    address = listen_for_all(server, place)
    assert_refused(start_child(dial_as_other, address).receive())
    assert server.stats()["bytes_received"] == 0
    assert outcome(address) == "pong"


def serve_as_other(parent, place):
    os.setuid(OTHER)
    with oxcart.Peer("server", insecure=True) as peer:
        peer.define("ping", lambda: "pong")
        parent.send(peer.listen(place))
        parent.recv()
        parent.send(peer.stats()["bytes_received"])
        parent.recv()


@needs_root
def test_a_dialler_refuses_another_user_unless_both_are_insecure(place, start_child):
    child = start_child(serve_as_other, place)
    address = child.receive()
    assert_refused([outcome(address), outcome(address, transport="tcp")])
    child.send(None)
    assert child.receive() == 0
    assert outcome(address, insecure=True) == "pong"


def find_as_other(parent, address):
    os.setuid(OTHER)
    with oxcart.Peer(timeout=0.1, insecure=True) as peer:
        peer.connect(address)
        eventually(lambda: "different users" in str(peer.submit("server", "ping").exception()))


@needs_root
def test_a_neighbour_that_admits_anyone_opens_no_other_peer(make_peer, server, start_child):
    hub = make_peer("hub", insecure=True)
    server.define("ping", lambda: "pong")
    server.listen()
    server.connect(address := hub.listen())
    start_child(find_as_other, address).receive(2 * PATIENCE)
    assert server.stats()["functions"]["ping"]["calls"] == 0


@needs_root
def test_a_moolib_rpc_refuses_another_user(start_child):
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    rpc = oxcart.moolib.Rpc()
    rpc.set_name("server")
    rpc.listen(address)
    assert_refused(start_child(dial_as_other, address).receive())


@needs_root
def test_a_spawned_actor_refuses_another_user(start_child):
    class Actor:
        def ping(self):
            return os.getpid()

    with oxcart.spawn(Actor, name="server", allow_pickle=True) as actor:
        sockets = {os.readlink(path) for path in Path(f"/proc/{actor.ping()}/fd").iterdir()}
        rows = [line.split() for line in Path("/proc/net/tcp").read_text().splitlines()]
        (listener,) = [row for row in rows if row[3] == "0A" and f"socket:[{row[9]}]" in sockets]
        address = f"127.0.0.1:{int(listener[1].partition(':')[2], 16)}"
        assert_refused(start_child(dial_as_other, address).receive())
        assert outcome(address) == actor.ping()


def unshare(flags):
    """Returns whether the system allows it."""
    return ctypes.CDLL(None).unshare(flags) == 0


def serve_in_user_namespace(parent, place):
    """There every user, this one included, is shown as nobody."""
    if os.fork() == 0:  # Only a process with one thread may enter one.
        if unshare(CLONE_NEWUSER):
            with oxcart.Peer("server") as peer:
                peer.define("ping", lambda: os.geteuid())
                address = listen_for_all(peer, place)
                parent.send((address, outcome(address)))
                parent.poll(PATIENCE)
        else:
            parent.send(None)
        os._exit(0)
    os.wait()


@needs_root
@pytest.mark.parametrize("place", ["127.0.0.1:0", "unix"], indirect=True)
def test_a_user_namespace_does_not_make_all_users_one(place, start_child):
    found = start_child(serve_in_user_namespace, place).receive()
    if found is None:
        pytest.skip("needs user namespaces")
    address, own = found
    assert own == NOBODY
    assert_refused(start_child(dial_as_other, address).receive(), "cannot tell whether")


def ip(*commands):
    for command in commands:
        subprocess.run(["ip", *command.split()], check=True)


def call_from_another_host(parent):
    """Its peers' threads stay in the network namespace that they were made in."""
    if not unshare(CLONE_NEWNET):
        return None
    first = os.open("/proc/thread-self/ns/net", os.O_RDONLY)
    hub, private = oxcart.Peer("hub", insecure=True), oxcart.Peer("private")
    unshare(CLONE_NEWNET)
    far, modest = oxcart.Peer("far", insecure=True, timeout=1), oxcart.Peer(timeout=PATIENCE)
    ip(f"link add far type veth peer name near netns /proc/{os.getpid()}/fd/{first}")
    ip("link set lo up", "address add 10.9.0.2/24 dev far", "link set far up")
    ctypes.CDLL(None).setns(first, CLONE_NEWNET)
    ip("link set lo up", "address add 10.9.0.1/24 dev near", "link set near up")

    for peer in hub, private, far:
        peer.define("name", lambda peer=peer: peer.name)
    port = hub.listen("0.0.0.0:0").rpartition(":")[2]
    private.connect(f"127.0.0.1:{port}")
    far.listen("0.0.0.0:0")
    for peer in far, modest:
        peer.connect(f"10.9.0.1:{port}")
    eventually(lambda: len(hub.stats()["links"]) == 3)
    uninvited = far.submit("private", "name").exception()
    return modest.call("hub", "name"), type(uninvited), private.call("far", "name")


@needs_root
@pytest.mark.skipif(not shutil.which("ip"), reason="needs iproute2")
def test_another_host_can_be_dialled_but_cannot_ask_to_be(start_child):
    found = start_child(call_from_another_host).receive()
    if found is None:
        pytest.skip("needs network namespaces")
    assert found == ("hub", oxcart.Timeout, "far")


def test_only_its_user_can_read_a_trace(server, tmp_path):
    with oxcart.trace(server, tmp_path / "trace.json"):
        pass
    assert stat.S_IMODE((tmp_path / "trace.json").stat().st_mode) == 0o600
