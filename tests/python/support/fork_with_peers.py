"""Forks with two peers linked at the address given. The child exits normally."""

import os
import signal
import sys

import pytest
import torch

import oxcart

server, client = oxcart.Peer("server"), oxcart.Peer("client")
server.define("echo", lambda x: x)
address = server.listen(sys.argv[1])
client.connect(address)
remote = client.remote("server")
kept = remote.echo(torch.ones(10_000))
pending = client.submit("nobody", "f")


def call_from_a_new_peer():
    with oxcart.Peer() as peer:
        peer.connect(address)
        assert peer.call("server", "echo", 1) == 1


if os.fork() == 0:
    signal.alarm(30)  # Turns a hang into an exit code.
    for use in (
        lambda: remote.echo(1),
        lambda: client.submit("server", "echo", 1),
        lambda: server.define("other", print),
        server.listen,
        pending.result,
    ):
        with pytest.raises(oxcart.Error, match="fork"):
            use()
    call_from_a_new_peer()
    del kept  # Neither this, nor closing, nor exiting may touch what the parent holds.
    client.close()
    sys.exit()

assert os.wait()[1] == 0
others = [remote.echo(torch.zeros(10_000)) for _ in range(20)]
assert kept.all()
call_from_a_new_peer()
