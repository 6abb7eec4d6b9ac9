"""Names, addresses, listening and dialling."""

import math
import re
import socket
from pathlib import Path

import pytest
from support.links import transport_between
from support.waiting import eventually, in_background, is_blocked

import oxcart


def has_ipv6_loopback():
    interfaces = Path("/proc/net/if_inet6")
    return interfaces.exists() and "0" * 31 + "1" in interfaces.read_text()


@pytest.fixture
def server(server):
    server.define("who", lambda: oxcart.context().callers[0])
    return server


def report_default_name(parent):
    with oxcart.Peer() as peer:
        return peer.name


def test_default_names_are_unique_even_among_forked_processes(make_peer, start_child):
    children = [start_child(report_default_name) for _ in range(3)]
    names = [child.receive() for child in children] + [make_peer().name for _ in range(10)]
    assert len(set(names)) == len(names)


def test_a_peer_listens_on_loopback_by_default(server):
    assert re.fullmatch(r"127\.0\.0\.1:[1-9]\d*", server.listen())


@pytest.mark.parametrize(
    ("asked", "bound"),
    [
        ("tcp://127.0.0.1:0", r"127\.0\.0\.1:\d+"),
        (" 127.0.0.1:0\n", r"127\.0\.0\.1:\d+"),
        ("localhost:0", r"(127\.0\.0\.1|\[::1\]):\d+"),
        ("unix://DIR/socket", r"unix:///.+/socket"),
        pytest.param(
            "[::1]:0",
            r"\[::1\]:\d+",
            marks=pytest.mark.skipif(not has_ipv6_loopback(), reason="needs IPv6"),
        ),
    ],
)
def test_listen_returns_an_address_that_can_be_dialled(server, make_peer, socket_dir, asked, bound):
    address = server.listen(asked.replace("DIR", socket_dir))
    assert re.fullmatch(bound, address)
    client = make_peer("client")
    client.connect(address)
    assert client.call("server", "who") == "client"


@pytest.mark.parametrize("form", ["tcp://127.0.0.1:{}", "localhost:{}", " 127.0.0.1:{} "])
def test_connect_takes_other_forms_of_an_address(address, make_peer, form):
    client = make_peer("client")
    client.connect(form.format(address.rpartition(":")[2]))
    assert client.call("server", "who") == "client"


@pytest.mark.parametrize(
    ("dialler", "listener", "scheme", "expected"),
    [
        ("auto", "auto", "tcp", "shm"),
        ("auto", "auto", "unix", "shm"),
        ("tcp", "auto", "tcp", "tcp"),
        ("auto", "tcp", "tcp", "tcp"),
        ("auto", "tcp", "unix", "unix"),
    ],
)
def test_a_link_moves_to_shared_memory_unless_either_end_declines(
    make_peer, socket_dir, dialler, listener, scheme, expected
):
    server, client = make_peer("server", transport=listener), make_peer("client", transport=dialler)
    server.define("ping", lambda: None)
    client.connect(server.listen(f"unix://{socket_dir}/s" if scheme == "unix" else "127.0.0.1:0"))
    client.call("server", "ping")
    assert transport_between(client, "server") == transport_between(server, "client") == expected


def test_connect_and_call_may_precede_listen(server, make_peer, socket_dir):
    address = f"unix://{socket_dir}/socket"
    client = make_peer("early")
    client.connect(address)
    call = in_background(client.call, "server", "who")
    assert is_blocked(call)
    server.listen(address)
    assert call.result() == "early"


def test_a_listener_may_call_a_peer_that_has_yet_to_dial_it(server, address, make_peer):
    future = server.submit("late", "greet")
    late = make_peer("late")
    late.define("greet", lambda: "hello")
    late.connect(address)
    assert future.result() == "hello"


def test_a_peer_may_listen_on_several_addresses(server, make_peer, socket_dir):
    for address in [server.listen(), server.listen(), server.listen(f"unix://{socket_dir}/s")]:
        client = make_peer()
        client.connect(address)
        assert client.call("server", "who") == client.name


def test_peers_that_dial_each_other_lose_no_calls(make_peer):
    for _ in range(20):
        with make_peer("left") as left, make_peer("right") as right:
            left.define("echo", lambda x: x)
            right.define("echo", lambda x: x)
            left_address, right_address = left.listen(), right.listen()
            left.connect(right_address)
            right.connect(left_address)
            for index in range(20):
                assert left.call("right", "echo", index) == right.call("left", "echo", index)
            assert list(left.stats()["links"]) == ["right"]


def test_dialling_a_peer_again_disturbs_no_call(server, client, address, remote):
    for again in (address, server.listen()):
        client.connect(again)
        assert [remote.who() for _ in range(200)] == ["client"] * 200


def test_a_peer_that_dials_its_own_address_still_works(server, address, remote):
    server.connect(address)
    assert server.call("server", "who") == "server"
    assert remote.who() == "client"


def test_a_taken_name_is_refused_until_it_is_free(server, client, address, make_peer):
    client.call("server", "who")
    twin = make_peer("client")
    twin.connect(address)
    impatient = twin.remote("server", timeout=0.1)
    eventually(lambda: "taken" in str(impatient.who.submit().exception()))
    assert client.call("server", "who") == "client"
    client.close()
    assert twin.call("server", "who") == "client"


def test_a_timeout_lists_the_addresses_tried_and_why_they_failed(
    make_peer, dead_address, socket_dir
):
    addresses = [dead_address(), dead_address(), f"unix://{socket_dir}/absent"]
    client = make_peer(timeout=0.1)
    for address in addresses:
        client.connect(address)

    def explains():
        text = str(client.submit("server", "f").exception()).lower()
        return all(part.lower() in text for part in [*addresses, "refused", "no such file"])

    eventually(explains)


@pytest.mark.parametrize("address", ["0.0.0.0:0", "[::]:0"])
def test_listening_beyond_loopback_is_refused(server, address):
    with pytest.raises(ValueError, match="insecure"):
        server.listen(address)


def test_listening_beyond_loopback_can_be_asked_for(make_peer):
    assert re.fullmatch(r".+:[1-9]\d*", make_peer(insecure=True).listen("0.0.0.0:0"))


def test_an_address_in_use_is_an_os_error(server, make_peer, socket_dir):
    for address in (server.listen(), server.listen(f"unix://{socket_dir}/socket")):
        with pytest.raises(OSError, match="in use") as error:
            make_peer().listen(address)
        assert address in str(error.value)
        client = make_peer()
        client.connect(address)
        assert client.call("server", "who") == client.name


def test_a_unix_socket_is_removed_on_close(server, socket_dir):
    server.listen(f"unix://{socket_dir}/socket")
    assert Path(socket_dir, "socket").is_socket()
    server.close()
    assert not Path(socket_dir, "socket").exists()


def test_a_stale_unix_socket_is_replaced_but_another_file_is_not(server, socket_dir):
    with socket.socket(socket.AF_UNIX) as stale:
        stale.bind(f"{socket_dir}/stale")
    assert server.listen(f"unix://{socket_dir}/stale") == f"unix://{socket_dir}/stale"

    notes = Path(socket_dir, "notes")
    notes.write_text("precious")
    with pytest.raises(OSError, match="notes"):
        server.listen(f"unix://{notes}")
    assert notes.read_text() == "precious"


@pytest.mark.parametrize(
    "address",
    [
        *("127.0.0.1", "127.0.0.1:", "127.0.0.1:-1", "127.0.0.1:65536", "127.0.0.1:0x", "[::1:0"),
        *("::1:0", "udp://127.0.0.1:0", "unix://"),
    ],
)
def test_a_malformed_address_is_quoted_in_the_error(server, address):
    with pytest.raises(ValueError, match=re.escape(address)):
        server.listen(address)


def test_a_unix_path_that_is_too_long_is_not_truncated(server, socket_dir):
    with pytest.raises(ValueError, match="long"):
        server.listen(f"unix://{socket_dir}/{'x' * 200}")


@pytest.mark.parametrize("address", ["", "127.0.0.1", "unix://"])
def test_connect_rejects_a_malformed_address_at_once(server, address):
    with pytest.raises(ValueError, match="address"):
        server.connect(address)


@pytest.mark.parametrize(
    ("option", "value"),
    [
        ("name", ""),
        ("name", "model-*"),
        ("transport", "udp"),
        ("timeout", -1),
        ("timeout", math.nan),
    ],
)
def test_a_wrong_value_for_an_option_is_named(option, value):
    with pytest.raises(ValueError, match=option):
        oxcart.Peer(**{option: value})


@pytest.mark.parametrize("option", ["name", "timeout", "transport", "limits"])
def test_a_wrong_type_for_an_option_is_a_type_error(option):
    with pytest.raises(TypeError):
        oxcart.Peer(**{option: [1]})


@pytest.mark.parametrize(
    "limit", ["max_message_bytes", "max_depth", "max_queued_bytes", "max_shared_bytes"]
)
def test_a_negative_limit_is_named(limit):
    with pytest.raises(ValueError, match=limit):
        oxcart.Peer(limits=oxcart.Limits(**{limit: -1}))


def test_a_call_needs_a_peer_and_a_function_by_name(client):
    with pytest.raises(ValueError, match="control character"):
        client.call("model-*\n", "f")
    with pytest.raises(TypeError):
        client.call(1, "f")
    with pytest.raises(TypeError):
        client.call("server", None)
