"""Where the moolib layer listens. No test here listens or dials beyond loopback."""

import secrets
import socket
from unittest import mock

import pytest
from support.moolib import make_rpc, new_address

import oxcart
from oxcart import moolib


@pytest.fixture(autouse=True)
def no_settings(monkeypatch):
    monkeypatch.delenv("OXCART_TOKEN", raising=False)
    monkeypatch.delenv("OXCART_MOOLIB_INSECURE", raising=False)


@pytest.fixture
def native(monkeypatch):
    """Records what peers would listen on and dial."""
    recorder = mock.Mock()
    monkeypatch.setattr(oxcart.Peer, "listen", recorder.listen)
    monkeypatch.setattr(oxcart.Peer, "connect", recorder.connect)
    return recorder


@pytest.fixture
def free_port(cleanup):
    """Bound but not listened on, so that only a listener which names it gets it."""
    holder = cleanup.enter_context(socket.socket())
    holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    holder.bind(("127.0.0.1", 0))
    return holder.getsockname()[1]


@pytest.mark.parametrize(
    ("method", "address"),
    [
        *(("listen", wide) for wide in ["4431", ":4431", "*:4431", "tcp://0.0.0.0:0", "[::]:0"]),
        ("connect", "192.0.2.1:4431"),
    ],
)
def test_going_beyond_loopback_names_the_token_and_the_opt_out(native, method, address):
    with pytest.raises(RuntimeError, match=r"OXCART_TOKEN.*OXCART_MOOLIB_INSECURE=1.*--insecure"):
        getattr(moolib.Rpc(), method)(address)
    assert native.mock_calls == []


@pytest.mark.parametrize(
    "setting", [("OXCART_TOKEN", "sixteen characters"), ("OXCART_MOOLIB_INSECURE", "1")]
)
def test_a_token_or_the_opt_out_allows_it(native, monkeypatch, setting):
    monkeypatch.setenv(*setting)
    make_rpc(connect="192.0.2.1:4431")
    make_rpc(listen="*:0", connect="192.0.2.1:4431")
    assert (
        native.mock_calls
        == [mock.call.listen("0.0.0.0:0"), mock.call.connect("192.0.2.1:4431")] * 2
    )


@pytest.mark.parametrize("address", ["127.0.0.1:4431", "4431", "0.0.0.0:4431", "ipc://name"])
def test_a_peer_that_dials_this_host_listens_on_loopback_only(native, address):
    make_rpc(connect=address)
    native.listen.assert_called_once_with("127.0.0.1:0")


def test_peers_with_a_token_find_each_other_through_a_neighbour(monkeypatch, capsys):
    monkeypatch.setenv("OXCART_TOKEN", secrets.token_hex())
    address = new_address()
    _hub = make_rpc("hub", listen=address)
    first, second = make_rpc("first", connect=address), make_rpc("second", connect=address)
    second.define("greet", lambda: "hello")
    assert first.sync("second", "greet") == "hello"
    first.debug_info()
    assert "second: shm" in capsys.readouterr().out


def test_without_ipc_a_link_stays_on_tcp(free_port, capsys):
    host, caller = make_rpc("host"), make_rpc()
    host.define("f", lambda: 1)
    host.listen(f"tcp://127.0.0.1:{free_port}")
    caller.set_transports(["TCP"])
    caller.connect(f"127.0.0.1:{free_port}")
    assert caller.sync("host", "f") == 1
    caller.debug_info()
    assert "host: tcp" in capsys.readouterr().out


def test_a_second_listener_on_a_port_takes_over_from_the_first(free_port):
    address = f"127.0.0.1:{free_port}"
    first, second = make_rpc("host"), make_rpc("host")
    first.define("which", lambda: "first")
    second.define("which", lambda: "second")
    first.listen(address)
    second.listen(address)
    caller = make_rpc(connect=address)
    assert caller.sync("host", "which") == "first"
    del first
    assert caller.sync("host", "which") == "second"


def test_a_port_that_something_else_holds_is_an_error(dead_address):
    with pytest.raises(RuntimeError, match="cannot listen"):
        moolib.Rpc().listen(dead_address())
