"""A crowd of peers calls one batched server, which must spend little on each link."""

import argparse
import time
from contextlib import ExitStack

import torch
from harness import KIB, PATIENCE, TOKEN, TRANSPORTS, Child, check, proc, run

import oxcart

PROCESSES = 4
# In int64s. The small ones go all the way round a link's ring, and the large one into its arena.
WAVES = [KIB] * 40 + [128 * KIB]
# An idle link keeps its large blocks for up to two periods of 5 s.
REST_SECONDS, IDLE_SECONDS = 12, 10
MOST_BYTES_PER_LINK = 10**6


def serve(parent):
    with oxcart.Peer("server", token=TOKEN) as peer:
        peer.define("double", lambda x: x * 2, batch=oxcart.Batching(64))
        parent.send(peer.listen())
        while parent.recv():
            parent.send(peer.stats())


def join(parent, address, transport, numbers):
    """Returns, after each round of waves, how many answers were right."""
    peers = {n: oxcart.Peer(token=TOKEN, transport=TRANSPORTS[transport]) for n in numbers}
    for peer in peers.values():
        peer.connect(address)
    while waves := parent.recv():
        right = 0
        for wave, size in enumerate(waves):
            x = torch.arange(size) + (wave << 32)
            futures = {n: peer.submit("server", "double", x + n) for n, peer in peers.items()}
            right += sum(future.result().equal(2 * (x + n)) for n, future in futures.items())
        del futures  # A result that is held keeps its shared pages.
        parent.send(right)


def call_all(groups, waves):
    for group in groups:
        group.send(waves)
    return sum(group.receive(5 * PATIENCE) for group in groups)


def crowd(transport, count):
    print(f"{count} peers in {PROCESSES} processes, over {transport} with a token")
    with ExitStack() as stack:
        server = stack.enter_context(Child(serve))
        address, pid = server.receive(), server.pid
        with Child(join, address, transport, [0]) as first:
            call_all([first], WAVES)
            threads, memory = proc.thread_count(pid), proc.resident_bytes(pid)

        start = time.monotonic()
        groups = [
            stack.enter_context(Child(join, address, transport, range(index, count, PROCESSES)))
            for index in range(PROCESSES)
        ]
        right = call_all(groups, [1])
        linked = time.monotonic()
        right += call_all(groups, WAVES)
        seconds, busy = time.monotonic() - linked, proc.resident_bytes(pid)

        time.sleep(REST_SECONDS)
        cpu = proc.cpu_seconds(pid)
        time.sleep(IDLE_SECONDS)
        share = (proc.cpu_seconds(pid) - cpu) / IDLE_SECONDS
        per_link = (proc.resident_bytes(pid) - memory) / count
        stats = server.ask(True)

        batch = stats["functions"]["double"]["mean_batch_size"]
        print(f"  all linked and served once in {linked - start:.1f} s")
        print(f"  then {len(WAVES)} calls each in {seconds:.1f} s; mean batch {batch:.1f}")
        print(f"  idle, the server uses {share:.1%} of a core")
        print(f"  it has {proc.descriptor_count(pid)} descriptors")
        calls = count * (1 + len(WAVES))
        check(right == calls, f"{right} of {calls} answers are right")
        links = [(link["transport"], link["authenticated"]) for link in stats["links"].values()]
        check(links == [(transport, True)] * count, f"{len(links)} links: {set(links)}")
        now = proc.thread_count(pid)
        check(now <= threads, f"the server has {now} threads, and had {threads} with one link")
        check(
            per_link < MOST_BYTES_PER_LINK,
            f"{per_link / 1e3:.0f} kB resident per idle link, shared pages included "
            f"({(busy - memory) / count / 1e3:.0f} kB as the traffic ended)",
        )
        check(call_all(groups, [1]) == count, "all are served again")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peers", type=int, default=1000)
    parser.add_argument("--transport", choices=list(TRANSPORTS), action="append")
    options = parser.parse_args()
    run(lambda: [crowd(kind, options.peers) for kind in options.transport or TRANSPORTS], 900)
