"""Callers send one row each, and the model runs on batches of them."""

import torch

import oxcart

with oxcart.Peer("server") as server, oxcart.Peer() as client:
    server.define("model", torch.nn.Linear(8, 2), batch=oxcart.Batching(32, max_wait=1.0))
    client.connect(server.listen())
    futures = [client.submit("server", "model", torch.randn(8)) for _ in range(64)]
    print({future.result().shape for future in futures})
    print(server.stats()["functions"]["model"]["batch_sizes"])
