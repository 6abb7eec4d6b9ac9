"""Members of one group, in this process or in children."""

import secrets
from typing import NamedTuple

import torch

import oxcart
from support.waiting import PATIENCE, eventually

BACKENDS = "oxcart", "gloo"


class Ticket(NamedTuple):
    """All that a member needs, in a form that can go to a child."""

    address: str
    group: str
    name: str
    backend: str
    min_size: int
    peer_options: dict

    def join(self):
        peer = oxcart.Peer(self.name, **{"timeout": PATIENCE, **self.peer_options})
        peer.connect(self.address)
        return peer, oxcart.Group(peer, self.group, min_size=self.min_size, backend=self.backend)


class Club:
    def __init__(self, cleanup, address):
        self.address, self.name = address, secrets.token_hex(4)
        self.peers = {}  # By group.
        self._cleanup = cleanup

    def ticket(self, name, backend="oxcart", min_size=1, **peer_options):
        return Ticket(
            self.address, self.name, self.peer_name(name), backend, min_size, peer_options
        )

    def peer_name(self, name):
        return f"{name}-{self.name}"

    def join(self, name, **options):
        peer, group = self.ticket(name, **options).join()
        self.peers[group] = self._cleanup.enter_context(peer)
        return group

    def found(self, size, **options):
        """Members named m0, m1 and so on, oldest first, once they are in one epoch."""
        groups = []
        for index in range(size):
            groups.append(self.join(f"m{index}", **options))
            groups[-1].wait(index + 1, PATIENCE)
        await_members(groups, size)
        return groups


def await_members(groups, size):
    eventually(lambda: {(len(g.members), g.epoch) for g in groups} == {(size, groups[0].epoch)})


def reduce_anew(group, tree, **options):
    """Tries again for as long as the group changes."""
    while True:
        try:
            return group.all_reduce(tree, **options).result(PATIENCE)
        except oxcart.GroupChanged:
            pass


def small_model(seed):
    with torch.random.fork_rng([]):
        torch.manual_seed(seed)
        return torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.Tanh(), torch.nn.Linear(8, 1))


def weights_of(model):
    return torch.nn.utils.parameters_to_vector(model.parameters()).detach().numpy().tobytes()
