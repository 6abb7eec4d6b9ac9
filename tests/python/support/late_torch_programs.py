"""Programs that have torch, and import it after Oxcart or never. The first argument names one."""

import asyncio
import os
import signal
import sys
import threading
import time
import warnings

import numpy as np

import oxcart


def modes():
    import torch

    return torch.is_grad_enabled(), torch.is_inference_mode_enabled()


def never(address):
    peer = oxcart.Peer(arrays="numpy")
    peer.connect(address)
    assert type(peer.call("server", "ones")) is np.ndarray
    peer.define("double", lambda x: 2 * x, batch=oxcart.Batching(4))
    assert peer.call(peer.name, "double", np.ones(2)).tolist() == [2, 2]
    assert not {"torch", "gymnasium", "matplotlib", "rich"} & set(sys.modules)


def in_an_env():
    import gymnasium

    class Env(gymnasium.Wrapper):
        def has_torch(self):
            return "torch" in sys.modules

        def draw(self):
            import torch

            return torch.rand(1).item()

    with oxcart.EnvPool(lambda: Env(gymnasium.make("CartPole-v1")), 1) as pool:
        pool.reset(seed=3)
        assert pool.step([0])[1].tolist() == [1]
        assert pool.call("has_torch") == (False,)
        first = pool.call("draw")
        pool.reset(seed=3)
        assert pool.call("draw") == first
    assert "torch" not in sys.modules


def in_handlers():
    """Two handlers import it at once, and a third after it has waited for them."""
    peer = oxcart.Peer("peer")
    started, imported = threading.Barrier(3), threading.Event()

    @peer.define("modes", workers=3)
    def handler(waits):
        started.wait()
        if waits:
            imported.wait()
        return modes()

    *first, last = [peer.submit("peer", "modes", waits) for waits in (False, False, True)]
    assert [future.result() for future in first] == [(False, False)] * 2
    imported.set()
    assert last.result() == (False, False)
    assert modes() == (True, False)


def while_it_is_being_found():
    """The second handler imports it before the first has put it in `sys.modules`."""

    class SlowFinder:
        def find_spec(self, name, path, target=None):
            if name == "torch":
                time.sleep(0.2)

    sys.meta_path.insert(0, SlowFinder())
    in_handlers()


def in_async_handler():
    peer = oxcart.Peer("peer")
    inside, done = asyncio.Event(), asyncio.Event()

    @peer.define("bystander")
    async def bystander():
        await inside.wait()
        done.set()
        return modes()

    @peer.define("importer")
    async def importer():
        at_first = modes()
        with sys.modules["torch"].inference_mode():
            inside.set()
            await done.wait()
            return at_first, modes()

    older = peer.submit("peer", "bystander")
    assert peer.call("peer", "importer") == ((False, False), (False, True))
    assert older.result() == (False, False)


def by_an_argument(address):
    peer = oxcart.Peer("late")
    peer.define("look", lambda x: (type(x).__name__, sys.modules["torch"].is_grad_enabled()))
    peer.connect(address)
    assert peer.call("server", "send_tensor") == ("Tensor", False)


def before_handlers():
    import torch

    def tracks():
        with torch.enable_grad():
            return modes()[0]

    async def tracks_later():
        return tracks()

    with oxcart.Peer("late") as peer:
        peer.define("tracks", tracks)
        peer.define("tracks_later", tracks_later)
        assert peer.call("late", "tracks")
        assert peer.call("late", "tracks_later")


def before_a_fork(address):
    peer = oxcart.Peer("late")
    peer.define("look", lambda x: 1)
    peer.connect(address)
    future = peer.submit("server", "send_tensor")
    while "torch" not in sys.modules:
        future.done()
    warnings.filterwarnings("ignore", ".*multi-threaded", DeprecationWarning)  # From Python 3.12.
    if (child := os.fork()) == 0:
        signal.alarm(60)
        os._exit(0 if modes() == (True, False) else 1)
    assert os.waitpid(child, 0)[1] == 0
    assert future.result() == 1


if __name__ == "__main__":
    assert "torch" not in sys.modules
    globals()[sys.argv[1]](*sys.argv[2:])
