"""Programs for an interpreter that has only NumPy and cloudpickle. The first argument names one."""

import asyncio
import importlib.util
import sys

import numpy as np

import oxcart


def message_of(error_type, action):
    try:
        action()
    except error_type as error:
        return str(error)
    raise AssertionError("it did not raise")


def linked(server):
    client = oxcart.Peer()
    client.connect(server.listen())
    return client


def calls():
    server = oxcart.Peer("server")
    server.define("echo", lambda tree: tree)

    @server.define("later")
    async def later(x):
        await asyncio.sleep(0)
        return x + 1

    remote = linked(server).remote("server")
    tree = remote.echo({"large": np.arange(100_000.0), "set": {1}, "dtype": np.dtype("f2")})
    assert (tree["large"] == np.arange(100_000.0)).all()
    assert (tree["set"], tree["dtype"]) == ({1}, np.dtype("f2"))
    assert remote.later.submit(np.ones(2)).result().tolist() == [2, 2]


def batching():
    server = oxcart.Peer("server")
    full = {"max_wait": float("inf")}

    @server.define("scale", batch=oxcart.Batching(3, values="stack", **full))
    def scale(x, by):
        assert (type(x), type(by), x.shape) == (np.ndarray, np.ndarray, (3, 2))
        return x * by[:, None]

    @server.define("total", batch=oxcart.Batching(2, pad=oxcart.Pad(), **full))
    def total(tokens):
        assert (type(tokens.data), type(tokens.mask)) == (np.ndarray, np.ndarray)
        return (tokens.data * tokens.mask).sum(1)

    remote = linked(server).remote("server")
    futures = [remote.scale.submit(np.ones(2), by) for by in range(3)]
    assert [future.result().tolist() for future in futures] == [[0, 0], [1, 1], [2, 2]]
    futures = [remote.total.submit(np.ones(length)) for length in (2, 5)]
    assert [future.result() for future in futures] == [2, 5]

    batcher = oxcart.Batcher(2, values="stack")
    for step in range(2):
        batcher.stack({"obs": np.full(3, step), "step": step})
    batch = batcher.get(0)
    assert (batch["obs"].shape, type(batch["step"])) == ((2, 3), np.ndarray)


def topics():
    publisher = oxcart.Peer("publisher")
    publisher.publish("weights", {"w": np.arange(10_000)})
    version, tree = linked(publisher).subscribe("publisher", "weights").wait()
    assert version == 1 and (tree["w"] == np.arange(10_000)).all()


def replay():
    server, replay = oxcart.Peer("server"), oxcart.Replay(4, alpha=1)
    server.expose(replay)
    remote = linked(server).remote("server")
    remote.add({"obs": np.eye(2), "reward": [0.5, 1.5]}, priority=[0, 1])
    for data, ids, weights in replay.sample(2), remote.sample(2):
        assert {type(leaf) for leaf in (*data.values(), ids, weights)} == {np.ndarray}
        assert (data["obs"].tolist(), data["reward"].tolist()) == ([[0, 1]] * 2, [1.5] * 2)
        assert remote.update(ids, weights) == 2


class Counter:
    def __init__(self):
        self.total = np.zeros(2)

    def add(self, x):
        self.total += x
        return self.total

    def megabytes(self):
        with open("/proc/self/status") as status:
            return next(int(line.split()[1]) for line in status if line.startswith("VmHWM")) / 1000


class AsyncCounter(Counter):
    async def get(self):
        return self.total


def actors():
    for cls in Counter, AsyncCounter:
        with oxcart.spawn(cls) as actor:
            actor.add(np.ones(2))
            assert actor.add(np.ones(2)).tolist() == [2, 2]
            assert actor.megabytes() < 60


def missing_extras():
    peer = oxcart.Peer()
    for action in (
        lambda: peer.allocate("other", 1),
        lambda: oxcart.Batching(1, device="cuda"),
        lambda: oxcart.Accumulator(None, None, None),
    ):
        assert "pip install 'oxcart[torch]'" in message_of(ImportError, action)
    assert "expected a tensor" in message_of(TypeError, lambda: oxcart.give(np.ones(1)))
    assert "pip install 'oxcart[envs]'" in message_of(ImportError, lambda: oxcart.EnvPool)
    assert "'oxcart[metrics]'" in message_of(ImportError, lambda: __import__("oxcart.metrics"))


def commands():
    import contextlib
    import io
    import tempfile

    from oxcart._cli.main import main

    peer = oxcart.Peer()
    address = peer.listen("127.0.0.1:0")
    assert main(["doctor", address]) == 0
    with tempfile.TemporaryDirectory() as folder:
        assert main(["trace", address, "--seconds", "0.01", "--output", f"{folder}/trace"]) == 0
    for command, extra in (["demo"], "demo"), (["top", address], "cli"):
        with contextlib.redirect_stderr(io.StringIO()) as errors:
            assert main(command) == 1
        assert errors.getvalue().endswith(f"pip install 'oxcart[{extra}]'\n")


def serve_torch_peer(address):
    """Serves the test's peer, which the function "run" there makes calls with."""
    peer = oxcart.Peer("numpy")
    peer.define("types", lambda *leaves: [type(leaf).__name__ for leaf in leaves])
    peer.define("double", lambda x: 2 * x)
    peer.define("is_array", lambda x: type(x) is np.ndarray, batch=oxcart.Batching(4))
    peer.connect(address)
    peer.call("server", "run")

    assert peer.call("server", "ones", "float32").tolist() == [1, 1]
    message = message_of(oxcart.EncodeError, lambda: peer.call("server", "ones", "bfloat16"))
    assert "NumPy has no dtype like bfloat16" in message
    _, weights = peer.subscribe("server", "weights").wait()
    assert (type(weights), weights.tolist()) == (np.ndarray, [0, 1, 2])


if __name__ == "__main__":
    assert importlib.util.find_spec("torch") is None
    globals()[sys.argv[1]](*sys.argv[2:])
