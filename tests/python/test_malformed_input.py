"""Bytes that are not the protocol end their own connection and nothing else."""

import random
import socket
from contextlib import suppress
from dataclasses import dataclass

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
EMPTY_ACK = b"\x05\x00\xff\xff".ljust(56, b"\x00")


def dial(address):
    if address.startswith("unix://"):
        connection = socket.socket(socket.AF_UNIX)
        connection.connect(address.removeprefix("unix://"))
    else:
        host, _, port = address.rpartition(":")
        connection = socket.create_connection((host, int(port)))
    connection.settimeout(PROMPT)
    return connection


def await_hangup(connection, *, shut_down):
    if shut_down:
        with suppress(OSError):  # The server may have hung up already.
            connection.shutdown(socket.SHUT_WR)
    while connection.recv(65536):
        pass


def send_and_await_hangup(address, data, *, then_shut_down):
    with dial(address) as connection, suppress(ConnectionError):
        connection.sendall(data)
        await_hangup(connection, shut_down=then_shut_down)


@pytest.fixture
def listener(cleanup):
    """A plain socket, and its address."""
    listening = cleanup.enter_context(socket.create_server(("127.0.0.1", 0)))
    listening.settimeout(PATIENCE)
    return listening, f"127.0.0.1:{listening.getsockname()[1]}"


def read_record(connection):
    header = connection.recv(8, socket.MSG_WAITALL)
    return header + connection.recv(int.from_bytes(header[6:], "little"), socket.MSG_WAITALL)


def with_instance(hello, instance):
    return hello[:16] + instance.to_bytes(8, "little") + hello[24:]


@dataclass
class Conversation:
    """What a real client said to a server that never answered, so it can be replayed at once."""

    hello: bytes
    accept: bytes
    calls: bytes
    goodbye: bytes

    def greeting(self, replay):
        """A name is held for a while after its connection breaks, so each replay has its own.

        The lower instance leads, and only a leader's accept does not depend on the other's.
        """
        return with_instance(self.hello, 1).removesuffix(b"00000") + b"%05d" % replay + self.accept


@pytest.fixture
def conversation(link, listener):
    listening, address = listener
    with dial(link.address) as connection:
        servers_hello = with_instance(read_record(connection), 2**64 - 1)

    with oxcart.Peer("00000", transport="tcp") as client:
        client.connect(address)
        connection = listening.accept()[0]
        connection.sendall(servers_hello)
        hello, accept = read_record(connection), read_record(connection)
        connection.sendall(accept + EMPTY_ACK)
        eventually(lambda: "server" in client.stats()["links"])
        for case in ("odd-keys", "namedtuples", "coo", "csr", "nested-jagged", "numpy-structured"):
            client.submit("server", "echo", CORPUS[case]())
        client.submit("server", "double_rows", torch.ones(3, 2))
        frames = in_background(connection.makefile("rb").read)
    with connection:
        said = frames.result(PATIENCE)
    return Conversation(hello, accept, said[: -len(EMPTY_ACK)], said[-len(EMPTY_ACK) :])


def replay_calls(link, conversation, replay, calls, ending):
    with dial(link.address) as connection, suppress(ConnectionError):
        connection.sendall(conversation.greeting(replay))
        read_record(connection)
        assert read_record(connection) == conversation.accept
        connection.recv(1)  # The link is up.
        connection.sendall(calls)
        # An ending abandons the calls that have not started, so this one goes behind them first.
        link.server.arguments()
        connection.sendall(ending)
        await_hangup(connection, shut_down=True)


def corrupted(data, position, rng):
    wrong = data[position] ^ rng.choice([0xFF, 0x80, 1])
    return data[:position] + bytes([wrong]) + data[position + 1 :]


def echoes(link):
    return link.server.stats()["functions"]["echo"]["calls"]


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
    descriptors_before, echoes_before = descriptor_count(link.process.pid), echoes(link)
    greeting = conversation.greeting(0)
    for length in range(len(greeting)):
        send_and_await_hangup(link.address, greeting[:length], then_shut_down=True)
    lengths = range(0, len(conversation.calls), 3)
    for length in lengths:
        replay_calls(link, conversation, length, conversation.calls[:length], ending=b"")
    assert_same(link.server.double(torch.ones(2)), torch.full((2,), 2.0))
    eventually(lambda: descriptor_count(link.process.pid) <= descriptors_before)
    assert echoes(link) - echoes_before > len(lengths), "the replays did not reach the handlers"


@pytest.mark.parametrize("transport", ["tcp"])
def test_a_conversation_with_any_byte_corrupted_does_no_harm(link, conversation):
    rng = random.Random(0)
    memory_before, echoes_before = resident_bytes(link.process.pid), echoes(link)
    replays = len(conversation.calls)
    for position in range(replays):
        calls = corrupted(conversation.calls, position, rng)
        replay_calls(link, conversation, position, calls, conversation.goodbye)
    for position in range(len(conversation.greeting(0))):
        greeting = corrupted(conversation.greeting(replays + position), position, rng)
        send_and_await_hangup(link.address, greeting + conversation.calls, then_shut_down=True)
    assert_same(link.server.double(torch.ones(2)), torch.full((2,), 2.0))
    assert resident_bytes(link.process.pid) - memory_before < 256 * MIB
    assert echoes(link) - echoes_before > replays, "the replays did not reach the handlers"


def test_dialling_something_that_is_not_a_peer_says_so(listener, make_peer, cleanup):
    listening, address = listener
    client = make_peer(timeout=0.1)
    client.connect(address)

    def explains():
        cleanup.enter_context(listening.accept()[0]).sendall(GARBAGE["http"])
        text = str(client.submit("server", "f").exception()).lower()
        return address in text and ("protocol" in text or "oxcart" in text)

    eventually(explains)
