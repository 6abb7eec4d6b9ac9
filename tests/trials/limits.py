"""Each limit at, and far past, its value, in processes with caps on their memory and time.

The sender is the one that calls or dials, and the receiver the one that serves or listens.
"""

import argparse
import ctypes
import logging
import mmap
import os
import resource
import select
import signal
import socket
import struct
import threading
import time
import zlib
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path

import torch
from harness import KIB, MIB, TOKEN, TRANSPORTS, Child, Failure, check, proc, run, wait_for

import oxcart

GIB = 1 << 30
M_MMAP_THRESHOLD = -3
CAP_BYTES, CAP_SECONDS = 2 * GIB, 120
# Ten times the input may cost this many times as much. Caches favour the smaller, and a
# quadratic cost would show as 100.
LINEAR = 30
QUICK_SECONDS, LITTLE_BYTES = 1.0, 16 * MIB


def status_bytes(pid, key):
    lines = Path(f"/proc/{pid}/status").read_text().splitlines()
    return next(int(line.split()[1]) * KIB for line in lines if line.startswith(f"{key}:"))


def confine(cap):
    """Caps private memory, and returns the list to which Oxcart's messages go."""
    most = status_bytes("self", "VmData") + cap
    resource.setrlimit(resource.RLIMIT_DATA, (most, most))
    # Or malloc would keep warm pages for a small input, and fetch new ones for a large one.
    ctypes.CDLL(None).mallopt(M_MMAP_THRESHOLD, 128 * KIB)
    log, handler = [], logging.Handler()
    handler.emit = lambda record: log.append(record.getMessage())
    logging.getLogger("oxcart").addHandler(handler)
    return log


def vast(size):
    """A tensor that takes no memory until it is read."""
    return torch.frombuffer(mmap.mmap(-1, size), dtype=torch.uint8)


def receive(parent, limits, cap):
    log, gate, kept = confine(cap), threading.Event(), []
    peer = oxcart.Peer("receiver", token=TOKEN, limits=limits)
    peer.define("take", lambda tree=None: None)
    peer.define("make", vast)
    peer.define("hold", lambda tree: gate.wait())
    peer.define("gate", lambda is_open: gate.set() if is_open else gate.clear())
    peer.define("keep", kept.append)
    peer.define("forget", kept.clear)
    peer.define("shared", lambda: sum(map(proc.is_in_shared_memory, kept)))
    peer.define("checksums", checksums)
    peer.define("log", lambda: log)
    peer.define("links", lambda: len(peer.stats()["links"]))
    peer.define("connect", peer.connect)
    parent.send(peer.listen())
    parent.recv()


class Scene:
    """The sender's view of a trial."""

    def __init__(self, address, pid, transport, limits, cap):
        self.address, self.pid, self.transport, self.limits = address, pid, transport, limits
        self.log = confine(cap)
        self.peer = self.new_peer(address)
        self.remote = self.peer.remote("receiver")
        self.remote.take()
        link = self.peer.stats()["links"]["receiver"]
        assert (link["transport"], link["authenticated"]) == (transport, True), link

    def new_peer(self, address=None, limits=None):
        options = {"transport": TRANSPORTS[self.transport], "limits": limits or self.limits}
        peer = oxcart.Peer(token=TOKEN, **options)
        if address:
            peer.connect(address)
        return peer

    def dial(self):
        host, port = self.address.removeprefix("tcp://").split(":")
        return socket.create_connection((host, int(port)), timeout=10)

    def scales(self, what, value, prepare):
        """`prepare(n)` gives something to time. The least of a few runs leaves out other load."""
        small, large = (min(map(timed, [prepare(n)] * 4)) for n in (value // 10, value))
        figures = f"{large * 1e3:.1f} ms, {large / small:.1f} times a tenth of it"
        check(large / small < LINEAR, f"works at {value} {what}: {figures}")

    @contextmanager
    def cheap(self, what, seconds=QUICK_SECONDS, memory=LITTLE_BYTES):
        """Checks the time that the block takes, and how far each process's memory peaks."""
        pids = os.getpid(), self.pid
        for pid in pids:
            Path(f"/proc/{pid}/clear_refs").write_text("5")  # Resets VmHWM.
        before, start = [status_bytes(pid, "VmHWM") for pid in pids], time.monotonic()
        yield
        took = time.monotonic() - start
        grown = [status_bytes(pid, "VmHWM") - old for pid, old in zip(pids, before, strict=True)]
        allowed = memory if isinstance(memory, tuple) else (memory, memory)
        check(
            took < seconds and all(a < b for a, b in zip(grown, allowed, strict=True)),
            f"{what}: {took * 1e3:.0f} ms, sender {grown[0] / MIB:+.1f} MiB, "
            f"receiver {grown[1] / MIB:+.1f} MiB",
        )

    def refuses(self, what, limit, attempt, **allowances):
        with self.cheap(what, **allowances):
            text = error_of(attempt)
        explains(limit, [text])
        self.remote.take()  # The link has survived.


def timed(fn):
    start = time.perf_counter()
    fn()
    return time.perf_counter() - start


def error_of(attempt):
    try:
        attempt()
    except Exception as error:
        return f"{type(error).__name__}: {error}"
    return "no error"


def explains(limit, texts):
    clear = [text for text in texts if limit in text]
    text = (clear or texts or ["nothing was said"])[0]
    check(clear, f"    {text if len(text) < 200 else text[:60] + ' ... ' + text[-130:]}")


def is_closed(connection, within=0.0):
    """Reads until the other end hangs up, or has been silent for `within` seconds."""
    poller = select.poll()
    poller.register(connection, select.POLLIN)
    with suppress(ConnectionError):
        while poller.poll(within * 1e3):
            if not connection.recv(KIB * KIB):
                break
        else:
            return False
    return True


# The trials. Each has the limit's name and value.


def max_message_bytes(scene, limit, value, holder):
    framing, take = KIB, scene.remote.take
    scene.scales("bytes", value, lambda n: partial(take, torch.ones(n - framing, dtype=torch.int8)))
    scene.refuses("one byte past", limit, partial(take, vast(value + 1)))
    far = 10 * value
    scene.refuses("10 times past", limit, partial(take, vast(far)))
    scene.refuses("likewise, submitted", limit, lambda: take.submit(vast(far)).result())
    if holder == "sender":  # Within its own value, a sender makes a view contiguous first.
        scene.refuses("likewise, a view", limit, partial(take, vast(1).expand(far)))
    scene.refuses("likewise, a result", limit, partial(scene.remote.make, far))
    with scene.new_peer(scene.address) as peer:
        scene.refuses(
            "likewise, a first call", limit, partial(peer.call, "receiver", "take", vast(far))
        )


def nest(depth):
    tree = 0
    for _ in range(depth):
        tree = [tree]
    return tree


def max_depth(scene, limit, value, holder):
    take = scene.remote.take
    # Small structures are cached, so both of these must be large ones.
    scene.scales("levels", value, lambda n: partial(take, [nest(n - 1)] * 10_000))
    scene.refuses("one past", limit, partial(take, nest(value + 1)))
    far = 10**6 if holder == "sender" else scene.limits.max_depth
    scene.refuses(f"{far} levels", limit, partial(take, nest(far)))


def max_leaves(scene, limit, value, holder):
    take = scene.remote.take
    scene.scales("leaves", value, lambda n: partial(take, [1.0] * n))
    # Leaves are counted as they are met, so a refusal may cost as much as a tree at the limit.
    at_limit = {"seconds": 10, "memory": 400 * value}
    scene.refuses("one past", limit, partial(take, [1.0] * (value + 1)), **at_limit)
    # A sender knows only its own value, so up to that the tree is encoded and travels.
    far = 100 * value if holder == "sender" else scene.limits.max_leaves
    memory = 400 * scene.limits.max_leaves, LITTLE_BYTES + 16 * far
    scene.refuses(f"{far} leaves", limit, partial(take, [1.0] * far), seconds=10, memory=memory)


def max_queued_bytes(scene, limit, value, _):
    remote, payload, charge = scene.remote, bytes(3 * KIB - 64), 4 * KIB
    hurried = scene.peer.remote("receiver", timeout=0.01).hold

    def fill(size):
        remote.gate(False)
        return [remote.hold.submit(payload) for _ in range(size // charge)]

    def drain(futures):
        remote.gate(True)
        assert all(future.result() for future in futures)

    with scene.cheap("filled", seconds=10, memory=2 * value):
        futures = fill(value)
    with scene.cheap("100 times as much is offered", seconds=100 * 0.01 + QUICK_SECONDS):
        errors = [error_of(partial(hurried.submit, vast(value))) for _ in range(100)]
    check(all(error.startswith("Overloaded") for error in errors), "    all of it is refused")
    explains(limit, errors)
    drain(futures)
    scene.scales("bytes", value, lambda n: lambda: drain(fill(n)))


def max_total_queued_bytes(scene, limit, value, _):
    size = value // 8
    remotes = [scene.new_peer(scene.address).remote("receiver", timeout=2) for _ in range(80)]
    for remote in remotes:
        remote.take()
    scene.remote.gate(False)
    payload = vast(size)
    memory = 12 * value, 2 * value  # Each caller may keep a copy of its own call.
    with (
        scene.cheap("ten times as much is offered", seconds=10, memory=memory),
        ThreadPoolExecutor(len(remotes)) as pool,
    ):
        calls = pool.map(lambda remote: error_of(partial(remote.hold, payload)), remotes)
        scene.remote.take(payload)
        errors = list(calls)
    explains(limit, [error for error in errors if error.startswith("Overloaded")])
    scene.remote.gate(True)
    check(scene.remote.hold(vast(value)), "    its room comes back")


def max_shared_bytes(scene, limit, value, _):
    remote, block = scene.remote, torch.ones(MIB - 4 * KIB, dtype=torch.uint8)

    def keep(size):
        remote.forget()
        for _ in range(size // MIB):
            remote.keep(block)

    scene.scales("bytes", value, lambda n: partial(keep, n))
    check(remote.shared() == value // MIB, f"    {remote.shared()} MiB of it is in shared memory")
    # Nothing is refused past this limit: leaves are copied to the receiver's own memory.
    with scene.cheap("10 times past", seconds=20, memory=(LITTLE_BYTES, 10 * value)):
        keep(10 * value)
    shared = status_bytes("self", "RssShmem")  # Only the sender has touched it all.
    check(shared < value + MIB, f"    the link has {shared / MIB:.1f} MiB of shared memory")


def max_connections(scene, limit, value, holder):
    """The limit is always the other process's, which listens as receiver and dials as sender."""
    remote = scene.remote

    def join(stack, count):
        peers = [stack.enter_context(scene.new_peer()) for _ in range(count)]
        for peer in peers:
            if holder == "receiver":
                peer.connect(scene.address)
            else:
                remote.connect(peer.listen())
        return peers

    def fill(stack, count):
        for peer in join(stack, count):
            peer.call("receiver", "take")

    with ExitStack() as stack:
        small = timed(partial(fill, stack, value // 10))
        large = small + timed(partial(fill, stack, value - value // 10 - 1))
        figures = f"{large * 1e3:.0f} ms, {large / small:.1f} times a tenth of it"
        check(remote.links() == value and large / small < LINEAR, f"works at {value}: {figures}")
        # The sender's memory is that of its new peers.
        with scene.cheap("10 times as many, for 1 s", seconds=20, memory=(GIB, LITTLE_BYTES)):
            join(stack, 9 * value)
            time.sleep(1)
        check(remote.links() == value, f"    {remote.links()} links")
        explains(limit, remote.log())
        if holder == "receiver":
            (late,) = join(stack, 1)
            explains(limit, [error_of(late.remote("receiver", timeout=3).take)])


def max_handshakes(scene, limit, value, _):
    def stall(stack, count):
        connections = [stack.enter_context(scene.dial()) for _ in range(count)]
        for connection in connections:
            with suppress(ConnectionError):
                connection.recv(KIB)  # The challenge.
        return connections

    def come_and_go(count):
        with ExitStack() as stack:
            assert not any(map(is_closed, stall(stack, count))), "one was turned away"
        while proc.descriptor_count(scene.pid) > before:
            time.sleep(0.001)

    before = proc.descriptor_count(scene.pid)
    scene.scales("handshakes", value, lambda n: partial(come_and_go, n))
    with ExitStack() as stack:
        with scene.cheap("10 times as many", seconds=10):
            connections = stall(stack, 10 * value)
        held, grown = len(connections), proc.descriptor_count(scene.pid) - before
        held -= sum(map(is_closed, connections))
        check(max(held, grown) <= value, f"    {held} are held, on {grown} descriptors")
        explains(limit, scene.remote.log())
        with scene.cheap("a peer with the token gets in"), scene.new_peer(scene.address) as peer:
            peer.call("receiver", "take")


@contextmanager
def stranger(scene, holder):
    """Yields a bare socket whose other end holds the limit, and a way to read that end's log."""
    if holder == "receiver":
        with scene.dial() as connection:
            yield connection, scene.remote.log
        return
    with (
        socket.create_server(("127.0.0.1", 0)) as listener,
        scene.new_peer(f"127.0.0.1:{listener.getsockname()[1]}"),
        listener.accept()[0] as connection,
        scene.dial() as model,
    ):
        connection.sendall(model.recv(KIB))  # A real listener's challenge.
        yield connection, lambda: scene.log


def unfinished_hello(holder, size):
    """About `size` bytes of TLS records, which begin a hello that is longer than the limit."""
    kind, length = (1, 100_000) if holder == "receiver" else (2, 20_000)
    hello = struct.pack(">I", kind << 24 | length).ljust(size, b"\0")
    header = b"\x16\x03\x03" + struct.pack(">H", 507)
    return b"".join(header + hello[507 * i :][:507] for i in range(size // 512))


def explains_soon(limit, read_log):
    with suppress(Failure):
        wait_for("the log", lambda: any(limit in text for text in read_log()), 2)
    explains(limit, read_log())


def handshake_timeout(scene, limit, value, holder):
    if holder == "sender":
        os.kill(scene.pid, signal.SIGSTOP)
        with scene.new_peer(scene.address) as peer:
            time.sleep(0.7 * value)
            os.kill(scene.pid, signal.SIGCONT)
            peer.call("receiver", "take")
        check(not scene.log, f"a handshake that takes {0.7 * value:g} s works {scene.log or ''}")
    for what, drip in (("silence", b""), ("a byte every 50 ms", unfinished_hello(holder, KIB))):
        with stranger(scene, holder) as (connection, read_log):
            start, sent = time.monotonic(), 0
            with suppress(ConnectionError):
                while not is_closed(connection, 0.05) and time.monotonic() < start + 10 * value:
                    sent += connection.send(drip[sent : sent + 1])
            took = time.monotonic() - start
            check(0.8 * value < took < value + QUICK_SECONDS, f"{what} is ended in {took:.2f} s")
            explains_soon(limit, read_log)


def max_handshake_bytes(scene, limit, value, holder):
    with stranger(scene, holder) as (connection, _):
        connection.sendall(unfinished_hello(holder, value - 512))
        check(not is_closed(connection, 0.3), f"{value - 512} bytes are borne")
    least = oxcart.Limits(max_handshake_bytes=4096)
    with scene.new_peer(scene.address, least) as peer:
        check(peer.call("receiver", "take") is None, "a real handshake fits in the least allowed")

    def say(hello):
        with stranger(scene, holder) as (connection, _):
            connection.sendall(hello)
            connection.shutdown(socket.SHUT_WR)
            assert is_closed(connection, 10)

    scene.scales("bytes", value, lambda n: partial(say, unfinished_hello(holder, n - 512)))
    time.sleep(1)  # A listener logs one refusal a second.
    flood = unfinished_hello(holder, MIB)
    with stranger(scene, holder) as (connection, read_log):
        with scene.cheap("a flood of 1 GiB"):
            error = error_of(lambda: [connection.sendall(flood) for _ in range(KIB)])
        check(error.startswith(("BrokenPipe", "ConnectionReset")), f"    {error}")
        explains_soon(limit, read_log)


def checksums(state):
    return {key: zlib.crc32(tensor.numpy()) for key, tensor in state.items()}


def state_dict(scene, *_):
    row = torch.rand(4 * MIB)
    state = {f"layers.{index}.weight": row + index for index in range(256)}
    start = time.monotonic()
    arrived = scene.remote.checksums(state)
    seconds = time.monotonic() - start
    peaks = [status_bytes(pid, "VmHWM") / GIB for pid in (os.getpid(), scene.pid)]
    check(
        arrived == checksums(state),
        f"4 GiB arrives intact in {seconds:.1f} s; "
        f"the sender peaks at {peaks[0]:.1f} GiB, the receiver at {peaks[1]:.1f} GiB",
    )


BOTH = ("sender", "receiver")
# The trial, the limit's value, who holds it, and the transports.
TRIALS = {
    trial.__name__: (trial, *terms)
    for trial, *terms in [
        (max_message_bytes, 400 * MIB, BOTH, TRANSPORTS),
        (max_depth, 50, BOTH, ["shm"]),
        (max_leaves, 700_000, BOTH, ["shm"]),
        (max_queued_bytes, 32 * MIB, BOTH, TRANSPORTS),
        (max_total_queued_bytes, 32 * MIB, ["receiver"], TRANSPORTS),
        (max_shared_bytes, 60 * MIB, BOTH, ["shm"]),
        (max_connections, 30, BOTH, ["tcp"]),
        (max_handshakes, 200, ["receiver"], ["tcp"]),
        (handshake_timeout, 1.0, BOTH, ["tcp"]),
        (max_handshake_bytes, 16 * KIB, BOTH, ["tcp"]),
        (state_dict, None, [None], TRANSPORTS),
    ]
}
# Stacks count.
CAPS = {state_dict: 6 * GIB, max_connections: 8 * GIB, max_total_queued_bytes: 8 * GIB}


def stage(name, holder, transport):
    trial, value, *_ = TRIALS[name]
    limits = dict.fromkeys(BOTH, oxcart.Limits())
    if holder:
        roomy = {"max_depth": 500, "max_handshake_bytes": MIB}
        limits = dict.fromkeys(BOTH, oxcart.Limits(**roomy))
        owner = "receiver" if trial is max_connections else holder
        limits[owner] = oxcart.Limits(**{**roomy, name: value})
    cap = CAPS.get(trial, CAP_BYTES)
    print(f"{name}, {f'{value} at the {holder}' if holder else 'default limits'}, {transport}")

    def send(_, address, pid):
        trial(Scene(address, pid, transport, limits["sender"], cap), name, value, holder)

    try:
        with (
            Child(receive, limits["receiver"], cap) as receiver,
            Child(send, receiver.receive(), receiver.pid) as sender,
        ):
            sender.receive(CAP_SECONDS)
    except Failure as failure:
        check(False, str(failure))


def main(names):
    for name in names:
        for holder in TRIALS[name][2]:
            for transport in TRIALS[name][3]:
                stage(name, holder, transport)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=list(TRIALS), action="append")
    options = parser.parse_args()
    run(lambda: main(options.only or TRIALS), 1200)
