"""A client joined to a server process by a chosen transport."""

from dataclasses import dataclass

import oxcart
from support.processes import Child
from support.service import define_service, serve
from support.waiting import PATIENCE, eventually

TRANSPORTS = ["tcp", "unix", "shm"]


def listen_address(transport, directory):
    return f"unix://{directory}/socket" if transport == "unix" else "127.0.0.1:0"


def transport_option(transport):
    """The `transport` of a Peer whose link is to use `transport`."""
    return "auto" if transport == "shm" else "tcp"


def transport_between(peer, other_name):
    return peer.stats()["links"][other_name]["transport"]


@dataclass
class Link:
    client: oxcart.Peer
    server: oxcart.Remote
    process: Child
    address: str

    @classmethod
    def open(cls, cleanup, transport, directory, define=define_service, **options):
        """Starts both ends with the same Peer options; the ExitStack `cleanup` ends them."""
        process = Child(serve, listen_address(transport, directory), options, define)
        cleanup.callback(process.kill)
        address = process.receive()
        client = cleanup.enter_context(
            oxcart.Peer(timeout=PATIENCE, transport=transport_option(transport), **options)
        )
        client.connect(address)
        client.call("server", "echo")
        assert transport_between(client, "server") == transport
        return cls(client, client.remote("server"), process, address)

    def within(self, seconds):
        """The server, with a deadline on each call."""
        return self.client.remote("server", timeout=seconds)

    def occupy(self):
        """Returns the future of a call that has the only worker of "hold" until "release"."""
        future = self.server.hold.submit("first")
        eventually(lambda: self.server.started() == ["first"])
        return future
