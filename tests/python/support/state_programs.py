"""Programs with sessions and streams that need only NumPy. The first argument names one."""

import itertools
import os
import signal
import sys
import threading
import warnings

import numpy as np

import oxcart


def start(on_end):
    """Returns a client and a remote. `on_end` gets the name of each function that cleans up."""
    server, client = oxcart.Peer("server"), oxcart.Peer()
    client.connect(server.listen())

    def closer(name):
        return lambda slots, reason: on_end(name)

    def add(total, x):
        return total + x, total + x

    async def add_async(total, x):
        return add(total, x)

    for fn in (add, add_async):
        state = oxcart.State(0, on_close=closer(fn.__name__))
        server.define(fn.__name__, fn, batch=oxcart.Batching(4, mode="cat"), state=state)
    steps = oxcart.Steps(lambda n: n, lambda n: (n + 1, n, n < 0), on_close=closer("steps"))
    server.define("steps", steps, batch=oxcart.Batching(4))

    @server.define("count")
    def count(n):
        try:
            yield from itertools.count(n)
        finally:
            on_end("count")

    @server.define("count_async")
    async def count_async(n):
        try:
            for index in itertools.count(n):
                yield index
        finally:
            on_end("count_async")

    return client, client.remote("server")


def open_all(remote):
    sessions = [remote[name].open(rows=2) for name in ("add", "add_async")]
    streams = [remote[name].stream(np.int64(5)) for name in ("count", "count_async", "steps")]
    for session in sessions:
        total = session(np.array([1, 2]))
        assert (type(total), total.tolist()) == (np.ndarray, [1, 2])
    assert [next(stream) for stream in streams] == [5] * 3
    return sessions, streams


def go_on(sessions, streams):
    for session in sessions:
        session.reset(np.array([True, False]))
        assert session(np.array([1, 2])).tolist() == [1, 4]
    for stream in streams:
        assert list(itertools.islice(stream, 200)) == list(range(6, 206))


def say(name):
    os.write(1, f"{name}\n".encode())


def exit_with_all_open():
    global kept
    kept = open_all(start(say)[1])
    go_on(*kept)


def fork_with_all_open():
    ended = []
    client, remote = start(ended.append)
    sessions, streams = open_all(remote)
    warnings.simplefilter("ignore", DeprecationWarning)
    if os.fork() == 0:
        signal.alarm(30)  # Turns a hang into an exit code.
        session, stream = sessions[0], streams[0]
        for use in (lambda: session(np.ones(2)), session.reset, stream.__next__, remote.add.open):
            try:
                use()
            except oxcart.Error as error:
                say("fork" if "fork" in str(error) else str(error))
        session.close()
        stream.close()
        del sessions, streams
        client.close()
        sys.exit(len(ended))
    assert os.wait()[1] == 0
    go_on(sessions, streams)
    assert ended == []


def interrupt():
    server, client = oxcart.Peer("server"), oxcart.Peer()
    client.connect(server.listen())
    remote, interrupted = client.remote("server"), threading.Semaphore(0)

    def press_ctrl_c():
        threading.Timer(0.1, os.kill, [os.getpid(), signal.SIGINT]).start()
        interrupted.acquire()

    def is_interrupted(wait):
        try:
            wait()
        except KeyboardInterrupt:
            interrupted.release()
            return True

    @server.define("items")
    def items():
        press_ctrl_c()
        yield "late"

    @server.define("next", state=oxcart.State(0))
    def advance(n, blocks=False):
        if blocks:
            press_ctrl_c()
        return n + 1, n

    stream = remote.items.stream()
    assert is_interrupted(stream.__next__)
    assert list(stream) == ["late"]

    session = remote.next.open()
    assert is_interrupted(lambda: session(blocks=True))
    try:
        session()
    except oxcart.SessionLost:
        session.reset()
        say(session())


if __name__ == "__main__":
    globals()[sys.argv[1]]()
    assert "torch" not in sys.modules
