"""What the logger "oxcart" is told."""

import logging
import signal
import socket

import pytest
from support.relay import Relay
from support.service import Gate
from support.waiting import PROMPT, eventually, in_background

import oxcart


@pytest.fixture
def logged(caplog):
    """Waits for a message that holds all the given parts, and returns its level."""
    caplog.set_level(logging.INFO, "oxcart")

    def find(parts):
        return [r for r in caplog.records if all(part in r.getMessage() for part in parts)]

    def logged(*parts):
        eventually(lambda: find(parts))
        return find(parts)[0].levelname

    return logged


def test_links_that_come_and_go_in_good_order_are_no_warning(logged, caplog, make_peer, transport):
    server = make_peer("server")
    with make_peer("100%s", transport="auto" if transport == "shm" else "tcp") as client:
        client.connect(server.listen())
        assert logged("server: linked to '100%s' over ") == "INFO"
    assert logged("server: the link to '100%s' ended: the peer was closed") == "INFO"
    assert {record.levelname for record in caplog.records} == {"INFO"}


def test_peers_that_dial_each_other_at_once_log_no_fault(logged, caplog, make_peer, transport):
    for _ in range(30):
        options = {"transport": "auto" if transport == "shm" else "tcp"}
        with make_peer("left", **options) as left, make_peer("right", **options) as right:
            for dialler, address in [(left, right.listen()), (right, left.listen())] * 2:
                dialler.connect(address)
            assert type(left.submit("right", "f").exception()) is oxcart.NoSuchFunction
    assert logged("linked to") == "INFO"
    assert [record.getMessage() for record in caplog.records if record.levelname == "ERROR"] == []


def test_a_death_is_a_warning(logged, link):
    link.process.kill()
    assert logged(link.client.name, "the link to 'server' ended: ") == "WARNING"


def test_a_freeze_is_a_warning_with_its_reason(logged, open_link):
    link = open_link(limits=oxcart.Limits(dead_after=1))
    link.process.signal(signal.SIGSTOP)
    assert logged("the link to 'server' ended: nothing was heard for dead_after") == "WARNING"


def test_a_cut_and_its_mending_are_logged_at_both_ends(logged, make_peer, address, cleanup):
    relay = cleanup.enter_context(Relay(address))
    client = make_peer("client", transport="tcp")
    client.connect(relay.address)
    client.submit("server", "f").exception()
    relay.cut()
    for own, other in [("client", "server"), ("server", "client")]:
        assert logged(f"{own}: the link to '{other}' was cut") == "WARNING"
        assert logged(f"{own}: the link to '{other}' has resumed") == "INFO"


def test_a_taken_name_is_an_error_at_the_peer_that_wants_it(logged, remote, address, make_peer):
    remote.f.submit().exception()
    make_peer("client").connect(address)
    assert logged("client: cannot link to", "the name 'client' is taken") == "ERROR"


def test_strangers_cannot_fill_the_log(logged, caplog, server, address):
    for _ in range(200):
        with socket.create_connection(("127.0.0.1", int(address.rpartition(":")[2]))) as stranger:
            stranger.sendall(b"\x1b[2J and more")
            stranger.recv(4096)
    assert logged("turned away a connection from 127.0.0.1:", "not an Oxcart peer") == "WARNING"
    server.close()
    assert len(caplog.records) < 50


def test_a_broken_handler_costs_only_its_message(logged, capsys, make_peer, address, cleanup):
    def break_for_first(record):
        assert "first" not in record.getMessage()
        return True

    links = logging.getLogger("oxcart.links")
    links.addFilter(break_for_first)
    cleanup.callback(links.removeFilter, break_for_first)
    make_peer("first").connect(address)
    eventually(lambda: "AssertionError" in capsys.readouterr().err)
    make_peer("second").connect(address)
    assert logged("second: linked to 'server'") == "INFO"


def test_a_peer_can_be_made_and_closed_while_logging_is_blocked(logged, address, cleanup):
    gate = Gate()
    links = logging.getLogger("oxcart.links")
    links.addFilter(gate.hold)
    cleanup.callback(links.removeFilter, gate.hold)
    peer = cleanup.enter_context(oxcart.Peer())
    peer.connect(address)
    cleanup.callback(gate.open)
    eventually(lambda: gate.started)
    in_background(lambda: oxcart.Peer().close()).result(PROMPT)
    in_background(peer.close).result(PROMPT)
