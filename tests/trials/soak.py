"""Peers join, call and leave. Memory, descriptors and threads of those who stay must be flat.

Those who leave have sessions and streams open. The client has streams that it never reads.
"""

import argparse
import itertools
import random
import statistics
import threading
import time
from collections import Counter

import numpy as np
import torch
from harness import KIB, MIB, TOKEN, TRANSPORTS, Child, check, proc, run, wait_for

import oxcart

VISITS_PER_ROUND = 6
PEERS_PER_VISIT = 3
WARM_UP_SHARE = 0.25
SESSIONS, STREAMS = ("keep_array", "keep_object"), ("flood", "flood_async", "flood_steps")
ITEM_SIZES = 4, 64 * KIB
# The gauge, its unit, and the growth that counts as flat.
GAUGES = {
    "resident MiB": (proc.resident_bytes, MIB, 4),
    "descriptors": (proc.descriptor_count, 1, 0),
    "threads": (proc.thread_count, 1, 0),
}


def copy_of(array):
    """A tensor in NumPy's memory, which those who stay use for all of their own large ones.

    Torch's comes from posix_memalign. Before glibc 2.38 that cannot reuse a freed chunk of the same
    size, so the heap of any program that makes such tensors grows, and would hide a leak of ours.
    """
    return torch.from_numpy(np.asarray(array).copy())


def define_functions(peer):
    peer.define("echo", lambda x: x)
    peer.define("double", lambda x: x * 2, batch=oxcart.Batching(8))
    peer.define("nap", lambda x: time.sleep(0.02))


def define_sessions_and_streams(peer):
    for name, initial in zip(SESSIONS, [torch.ones(16 * KIB), lambda: [1] * 8192], strict=True):
        state = oxcart.State(initial)
        peer.define(name, lambda state, x: (state, x), batch=oxcart.Batching(8), state=state)

    @peer.define("flood")
    def flood(x):
        yield from itertools.repeat(copy_of(x))

    @peer.define("flood_async")
    async def flood_async(x):
        for item in flood(x):
            yield item

    steps = oxcart.Steps(lambda x: oxcart.Each(copy_of(x)), lambda rows: (rows, rows, False))
    peer.define("flood_steps", steps, batch=oxcart.Batching(32))


def open_streams(remote):
    return [remote[name].stream(torch.ones(size)) for name in STREAMS for size in ITEM_SIZES]


def open_sessions(remote):
    sessions = [remote[name].open() for name in 5 * SESSIONS]
    assert all(session(torch.ones(1)) for session in sessions)
    return sessions


def exercise(remote, rng):
    size = rng.choice([4, 4, 4, KIB, KIB, 64 * KIB, 512 * KIB])
    x = copy_of(np.full(size, rng.random(), np.float32))
    assert torch.equal(remote.echo(x), x)
    futures = [remote.double.submit(x[:16]) for _ in range(4)]
    assert all(torch.equal(future.result(), x[:16] * 2) for future in futures)


def serve(parent):
    with oxcart.Peer("server", token=TOKEN) as peer:
        define_functions(peer)
        define_sessions_and_streams(peer)
        parent.send(peer.listen())

        def total(key):
            return sum(function[key] for function in peer.stats()["functions"].values())

        def are_only_the_clients():
            return (total("sessions"), total("streams")) == (0, len(STREAMS) * len(ITEM_SIZES))

        while parent.recv():
            wait_for("the visitors' links to end", lambda: len(peer.stats()["links"]) == 1)
            wait_for("the visitors' sessions and streams to end", are_only_the_clients)
            parent.send(total("calls"))


def reside(parent, address):
    """Calls the server all along, and whichever replicas the server knows of."""
    rng, tally = random.Random(0), Counter()
    with oxcart.Peer("resident", token=TOKEN) as peer:
        peer.connect(address)
        _unread = open_streams(peer.remote("server"))

        def call_replicas():
            replicas = peer.remote("replica-*", timeout=0.5)
            while True:
                try:
                    exercise(replicas, rng)
                    tally["answered"] += 1
                except Exception as error:
                    tally[type(error).__name__] += 1
                time.sleep(0.1)

        threading.Thread(target=call_replicas, daemon=True).start()
        while True:
            exercise(peer.remote("server"), rng)
            if parent.poll(0.1):
                parent.recv()
                wait_for("the replicas' links to end", lambda: len(peer.stats()["links"]) == 1)
                parent.send(dict(tally))


def visit(parent, address, number, transport):
    """Joins as a replica and as callers, and leaves with calls in flight, sessions and streams."""
    rng = random.Random(number)
    names = [f"replica-{number}"] + [None] * (PEERS_PER_VISIT - 1)
    peers = [oxcart.Peer(name, token=TOKEN, transport=TRANSPORTS[transport]) for name in names]
    define_functions(peers[0])
    peers[0].listen()
    for peer in peers:
        peer.connect(address)
        exercise(peer.remote("server"), rng)
        link = peer.stats()["links"]["server"]
        assert (link["transport"], link["authenticated"]) == (transport, True), link
    for peer in peers[1:]:
        exercise(peer.remote(f"replica-{number}"), rng)
    _sessions = [open_sessions(peer.remote("server")) for peer in peers]
    streams = open_streams(peers[0].remote("server"))
    assert all(next(stream).all() for stream in streams)
    time.sleep(0.8)
    for peer in peers:
        peer.submit("server", "nap", torch.zeros(64 * KIB))
    parent.send("leaving")
    parent.recv()
    for peer in peers:
        peer.close()


def soak(minutes):
    rng, visits, samples = random.Random(0), 0, []
    server = Child(serve)
    address = server.receive()
    residents = {"server": server, "client": Child(reside, address)}
    start = time.monotonic()
    print(f"minute, peers so far, then {', '.join(GAUGES)} of the server and of the client")
    while (elapsed := (time.monotonic() - start) / 60) < minutes:
        for _ in range(VISITS_PER_ROUND // 2):
            pair = [Child(visit, address, visits + i, kind) for i, kind in enumerate(TRANSPORTS)]
            visits += len(pair)
            for visitor in pair:
                with visitor:
                    visitor.receive()
                    if rng.random() < 0.5:
                        visitor.ask("close")
        # Samples are taken with no visitor linked, so that they can be compared.
        calls, glob_calls = server.ask(True), residents["client"].ask()
        time.sleep(0.2)
        sample = {
            (who, gauge): read(child.pid) / unit
            for who, child in residents.items()
            for gauge, (read, unit, _) in GAUGES.items()
        }
        if elapsed > minutes * WARM_UP_SHARE:
            samples.append(sample)
        if visits % (10 * VISITS_PER_ROUND) == 0:
            figures = "".join(f"{value:9.5g}" for value in sample.values())
            print(f"{elapsed:5.1f} {visits * PEERS_PER_VISIT:6} {figures}")

    print(f"{visits * PEERS_PER_VISIT} peers came and went; the server took {calls} calls")
    check(
        glob_calls.get("answered") and set(glob_calls) <= {"answered", "Timeout", "PeerLost"},
        f"the client's rounds of calls to a glob: {glob_calls}",
    )
    third = len(samples) // 3
    check(third > 0, f"{len(samples)} samples after warm-up; medians of the first and last third:")
    for who, gauge in samples[0] if third else ():
        early, late = (
            statistics.median_low(sample[who, gauge] for sample in part)
            for part in (samples[:third], samples[-third:])
        )
        check(late - early <= GAUGES[gauge][2], f"{who}, {gauge}: {early:.5g} -> {late:.5g}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=float, default=30)
    minutes = parser.parse_args().minutes
    run(lambda: soak(minutes), minutes * 60 + 180)
