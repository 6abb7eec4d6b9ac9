"""Calls a function of another peer, which could be in any process."""

import torch

import oxcart

with oxcart.Peer("server") as server, oxcart.Peer() as client:
    server.define("total", lambda tree: {key: leaf.sum() for key, leaf in tree.items()})
    client.connect(server.listen())
    print(client.call("server", "total", {"a": torch.ones(3), "b": torch.arange(5)}))
