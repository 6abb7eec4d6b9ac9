"""The functions that test servers offer."""

import threading

import torch

import oxcart
from support.compare import assert_same
from support.corpus import CORPUS
from support.waiting import PATIENCE


class NodeError(Exception):
    """Cannot be rebuilt from its `args`."""

    def __init__(self, code, node):
        super().__init__(f"code {code} on {node}")


class Gate:
    """A handler that records each call's tag, and returns it once the gate is open."""

    def __init__(self):
        self.started = []
        self._opened = threading.Event()

    def hold(self, tag=None, payload=None):
        self.started.append(tag)
        assert self._opened.wait(2 * PATIENCE), "the gate was never opened"
        return tag

    def open(self):
        self._opened.set()


def define_service(peer):
    gate = Gate()
    peer.define("hold", gate.hold)
    peer.define("release", gate.open)
    peer.define("started", lambda: gate.started)

    kept = []
    peer.define("keep", lambda tree: kept.append(tree))
    peer.define("kept", lambda: kept)

    peer.define("make", lambda case: CORPUS[case]())
    peer.define("check", lambda case, tree: assert_same(tree, CORPUS[case]()))

    peer.define("echo", lambda tree=None: tree)
    peer.define("arguments", lambda *args, **kwargs: (args, kwargs))
    peer.define("full", lambda size, value: torch.full((size,), value, dtype=torch.uint8))
    peer.define("double", lambda x: x * 2, batch=oxcart.Batching(16))
    peer.define("double_rows", lambda x: x * 2, batch=oxcart.Batching(16, mode="cat"))
    peer.define("lock", lambda: {"guard": threading.Lock()})
    peer.define("stats", peer.stats)

    @peer.define("fail")
    def fail_on_node():
        raise NodeError(7, "node-3")

    @peer.define("call_back")
    def call_back(name, *args):
        return peer.call(oxcart.context().callers[0], name, *args)


def serve(parent, address, options, define=define_service):
    """A child's main function: reports its address, then serves until it is told to close."""
    torch.set_num_threads(1)
    with oxcart.Peer("server", **options) as peer:
        define(peer)
        parent.send(peer.listen(address))
        parent.recv()
