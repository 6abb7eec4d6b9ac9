"""The server keeps each caller's hidden state, and runs the policy on batches of callers."""

import torch
from torch import Tensor

import oxcart

gru, head = torch.nn.GRUCell(4, 64), torch.nn.Linear(64, 2)


def act(hidden: Tensor, obs: Tensor) -> tuple[Tensor, Tensor]:
    hidden = gru(obs, hidden)
    return hidden, head(hidden)


with oxcart.Peer("server") as server, oxcart.Peer() as client:
    server.define("act", act, batch=oxcart.Batching(256), state=oxcart.State(torch.zeros(64)))
    client.connect(server.listen())
    with client.remote("server").act.open() as session:
        first, second = session(torch.ones(4)), session(torch.ones(4))
        print("remembers:", not torch.equal(second, first))
        session.reset()
        print("forgets on reset:", torch.equal(session(torch.ones(4)), first))
