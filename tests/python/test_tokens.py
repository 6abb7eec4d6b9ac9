"""Nobody without the token gets anything run, decoded or read."""

import logging
import os
import socket
from pathlib import Path

import pytest
import torch
from support.compare import assert_same
from support.links import listen_address, transport_between, transport_option
from support.processes import MIB
from support.relay import Relay
from support.waiting import PROMPT, eventually

import oxcart

TOKEN = "correct horse battery staple"
WRONG = "correct horse battery stable"


def test_links_with_a_token_carry_calls(open_link):
    link = open_link(token=TOKEN)
    tree = {"small": torch.arange(5), "large": torch.randn(3 * MIB), "text": "x" * MIB}
    assert_same(link.server.echo(tree), tree)
    assert link.client.stats()["links"]["server"]["authenticated"] is True


@pytest.mark.parametrize(
    ("servers", "clients", "why"),
    [
        (TOKEN, WRONG, "do not have the same token"),
        (TOKEN, None, "it needs a token"),
        (None, TOKEN, "it has no token"),
    ],
)
def test_peers_that_share_no_token_do_not_link(
    make_peer, transport, socket_dir, caplog, servers, clients, why
):
    server = make_peer("server", token=servers)
    server.define("f", lambda: None)
    address = server.listen(listen_address(transport, socket_dir))
    client = make_peer(token=clients, transport=transport_option(transport))
    waiting = client.submit("server", "f")
    client.connect(address)
    for future in (waiting, client.submit("any-*", "f"), client.submit("server", "f")):
        error = future.exception(PROMPT)
        assert (type(error), error.may_have_run) == (oxcart.AuthError, False)
        assert address in str(error)
        assert why in str(error)
    assert (server.stats()["bytes_received"], server.stats()["links"]) == (0, {})
    eventually(lambda: why in caplog.text)


def test_one_refusal_among_several_addresses_is_no_auth_error(make_peer, dead_address):
    client = make_peer(token=TOKEN, timeout=0.1)
    client.connect(dead_address())
    client.connect(make_peer(token=WRONG).listen())

    def is_refused_by_one():
        error = client.submit("server", "f").exception()
        assert type(error) is oxcart.Timeout
        return "same token" in str(error)

    eventually(is_refused_by_one)


def test_a_refused_peer_links_once_the_server_has_its_token(make_peer, socket_dir):
    client = make_peer(token=TOKEN)
    client.connect(address := f"unix://{socket_dir}/s")
    with make_peer("server", token=WRONG) as server:
        server.listen(address)
        with pytest.raises(oxcart.AuthError):
            client.call("server", "f")
    server = make_peer("server", token=TOKEN)
    server.define("f", lambda: 1)
    server.listen(address)
    eventually(lambda: client.stats()["links"])
    assert client.call("server", "f") == 1


def test_the_wire_shows_nothing_and_a_replay_runs_nothing(make_peer, cleanup):
    server = make_peer("secret-server", token=TOKEN)
    server.define("secret_function", lambda x: x)
    address = server.listen()
    relay = cleanup.enter_context(Relay(address))
    relay.recorded = bytearray()
    with make_peer(token=TOKEN, transport="tcp") as client:
        client.connect(relay.address)
        client.call("secret-server", "secret_function", b"secret payload" * 10_000)
    assert len(relay.recorded) > 280_000
    assert b"secret" not in relay.recorded
    assert TOKEN.encode() not in relay.recorded

    challenge = len(b"OXCT") + 4
    with socket.create_connection(("127.0.0.1", int(address.rpartition(":")[2]))) as replay:
        replay.settimeout(PROMPT)
        replay.sendall(relay.recorded[challenge:2000])
        with pytest.raises((ConnectionError, EOFError)):
            while replay.recv(4096):
                pass
            raise EOFError
    assert server.stats()["functions"]["secret_function"]["calls"] == 1


@pytest.mark.parametrize("form", [f"{TOKEN}\n", f" {TOKEN} ", TOKEN.encode() + b"\r\n", None])
def test_a_token_works_as_users_give_it(make_peer, monkeypatch, form):
    server = make_peer("server", token=TOKEN)
    server.define("f", lambda: 1)
    monkeypatch.setenv("OXCART_TOKEN", f"{TOKEN}\n" if form is None else WRONG)
    client = make_peer(token=form)
    client.connect(server.listen())
    assert client.call("server", "f") == 1


@pytest.mark.parametrize("token", ["", "fifteen letters", "tiny" + " " * 20, 1234567890123456789])
def test_a_bad_token_is_refused_and_not_quoted(token):
    with pytest.raises((ValueError, TypeError), match="token") as error:
        oxcart.Peer(token=token)
    assert not token or str(token).strip() not in str(error.value)


def test_a_short_token_in_the_environment_is_named(monkeypatch):
    monkeypatch.setenv("OXCART_TOKEN", "short")
    with pytest.raises(ValueError, match="OXCART_TOKEN needs 16"):
        oxcart.Peer()


def test_a_token_allows_listening_beyond_loopback(make_peer):
    assert make_peer(token=TOKEN).listen("0.0.0.0:0").startswith("0.0.0.0:")


class Spawned:
    def pid(self):
        return os.getpid()

    def stats(self):
        return oxcart.current_peer().stats()


def test_the_token_is_in_no_log_statistic_error_or_command_line(make_peer, caplog):
    caplog.set_level(logging.DEBUG, "oxcart")
    server, client = make_peer("server", token=TOKEN), make_peer(token=WRONG)
    client.connect(server.listen())
    error = client.submit("server", "f").exception()
    with pytest.raises((TypeError, UnicodeError)) as wrong_option:
        oxcart.Peer("\ud800", token=TOKEN)
    with oxcart.spawn(Spawned, token=TOKEN) as actor:
        process = Path(f"/proc/{actor.pid()}")
        seen = [(process / name).read_bytes() for name in ("cmdline", "environ")]
        seen.append(actor.stats())
    assert [link["authenticated"] for link in seen[-1]["links"].values()] == [True]
    seen += [error, wrong_option.value, server, server.stats(), client.stats(), caplog.text]
    assert "turned away" in caplog.text
    assert "battery" not in str(seen)


def call_as_another_user(parent, address):
    os.setuid(65534)
    with oxcart.Peer(token=TOKEN) as client:
        client.connect(address)
        return client.call("server", "f"), transport_between(client, "server")


@pytest.mark.skipif(os.geteuid() != 0, reason="needs to become another user")
def test_memory_is_not_shared_with_another_user(make_peer, start_child):
    server = make_peer("server", token=TOKEN)
    server.define("f", lambda: 1)
    assert start_child(call_as_another_user, server.listen()).receive() == (1, "tcp")
