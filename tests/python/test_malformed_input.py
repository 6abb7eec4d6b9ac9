"""Bytes that are not the protocol end their own connection and nothing else."""

import random
import select
import socket
from contextlib import suppress

import pytest
import torch
from support.compare import assert_same
from support.corpus import CORPUS
from support.processes import MIB, descriptor_count, resident_bytes
from support.waiting import PATIENCE, PROMPT, eventually, in_background

import oxcart

GARBAGE = {
    "http": b"GET / HTTP/1.1\r\nHost: localhost\r\nUser-Agent: a lost browser\r\n\r\n" * 4,
    "zeros": bytes(4096),
    "ones": b"\xff" * 4096,
    "noise": random.Random(0).randbytes(MIB),
}


def dial(address):
    if address.startswith("unix://"):
        connection = socket.socket(socket.AF_UNIX)
        connection.connect(address.removeprefix("unix://"))
    else:
        host, _, port = address.rpartition(":")
        connection = socket.create_connection((host, int(port)))
    connection.settimeout(PROMPT)
    return connection


def send_and_await_hangup(address, data, *, then_shut_down):
    with dial(address) as connection, suppress(ConnectionError):
        connection.sendall(data)
        if then_shut_down:
            with suppress(OSError):  # The server may have hung up already.
                connection.shutdown(socket.SHUT_WR)
        while connection.recv(65536):
            pass


@pytest.fixture
def listener(cleanup):
    """A plain socket, and its address."""
    listening = cleanup.enter_context(socket.create_server(("127.0.0.1", 0)))
    listening.settimeout(PATIENCE)
    return listening, f"127.0.0.1:{listening.getsockname()[1]}"


@pytest.fixture
def conversation(link, listener):
    """The bytes that a real client sent to the link's server, recorded by a relay."""
    listening, address = listener

    def relay():
        recorded = bytearray()
        with listening.accept()[0] as near, dial(link.address) as far, suppress(ConnectionError):
            while source := select.select([near, far], [], [], PATIENCE)[0][0]:
                if not (data := source.recv(65536)):
                    break
                (far if source is near else near).sendall(data)
                if source is near:
                    recorded += data
        return bytes(recorded)

    recording = in_background(relay)
    with oxcart.Peer(transport="tcp") as client:
        client.connect(address)
        for case in ("odd-keys", "namedtuples", "coo", "csr", "nested-jagged", "numpy-structured"):
            client.call("server", "echo", CORPUS[case]())
        client.call("server", "double_rows", torch.ones(3, 2))
    return recording.result(PATIENCE)


@pytest.mark.parametrize("garbage", GARBAGE.values(), ids=GARBAGE)
def test_a_listener_hangs_up_on_garbage_and_its_calls_go_on(link, garbage):
    running = link.occupy()
    send_and_await_hangup(link.address, garbage, then_shut_down=False)
    link.server.release()
    assert running.result() == "first"


def test_silent_connections_delay_nobody_and_leave_nothing(link, make_peer):
    before = descriptor_count(link.process.pid)
    silent = [dial(link.address) for _ in range(50)]
    with make_peer() as newcomer:
        newcomer.connect(link.address)
        assert newcomer.submit("server", "echo", 1).result(PROMPT) == 1
    for connection in silent:
        connection.close()
    eventually(lambda: descriptor_count(link.process.pid) <= before)


@pytest.mark.parametrize("transport", ["tcp"])
def test_a_conversation_cut_short_at_any_byte_does_no_harm(link, conversation):
    before = descriptor_count(link.process.pid)
    for length in range(0, len(conversation), 3):
        send_and_await_hangup(link.address, conversation[:length], then_shut_down=True)
    assert_same(link.server.double(torch.ones(2)), torch.full((2,), 2.0))
    eventually(lambda: descriptor_count(link.process.pid) <= before)


@pytest.mark.parametrize("transport", ["tcp"])
def test_a_conversation_with_any_byte_corrupted_does_no_harm(link, conversation):
    rng = random.Random(0)
    memory_before = resident_bytes(link.process.pid)
    calls_before = link.server.stats()["functions"]["echo"]["calls"]
    for position, byte in enumerate(conversation):
        corrupted = bytearray(conversation)
        corrupted[position] = rng.choice([byte ^ 0xFF, byte ^ 0x80, byte ^ 1])
        send_and_await_hangup(link.address, corrupted, then_shut_down=True)
    assert_same(link.server.double(torch.ones(2)), torch.full((2,), 2.0))
    assert resident_bytes(link.process.pid) - memory_before < 256 * MIB
    # Otherwise the replays never got past the handshake, and tested nothing behind it.
    assert link.server.stats()["functions"]["echo"]["calls"] > calls_before


def test_dialling_something_that_is_not_a_peer_says_so(listener, make_peer, cleanup):
    listening, address = listener
    client = make_peer(timeout=0.1)
    client.connect(address)

    def explains():
        cleanup.enter_context(listening.accept()[0]).sendall(GARBAGE["http"])
        text = str(client.submit("server", "f").exception()).lower()
        return address in text and ("protocol" in text or "oxcart" in text)

    eventually(explains)
