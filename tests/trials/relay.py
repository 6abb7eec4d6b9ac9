"""A learner publishes weights to hosts in network namespaces, while relays fail.

Each host has two subscribers, which check every value that they get. The publisher's bytes are
those that its network interface sent, with all headers.
"""

import argparse
import signal
import time
import zlib
from pathlib import Path

import numpy as np
from harness import MIB, PATIENCE, TOKEN, Child, check, run, wait_for
from network import Network

import oxcart

ADDRESS = "10.0.0.1:7000"


def interface_bytes(pid):
    line = next(x for x in Path(f"/proc/{pid}/net/dev").read_text().splitlines() if "eth0:" in x)
    counts = line.partition(":")[2].split()
    return {"received": int(counts[0]), "sent": int(counts[8])}


def publish(parent, size):
    with oxcart.Peer("learner", token=TOKEN, spin=False) as peer:
        peer.listen(ADDRESS)
        while True:
            weights = np.random.default_rng(parent.recv()).bit_generator.random_raw(size // 8)
            parent.send(peer.publish("weights", (zlib.crc32(weights), weights)))


def subscribe(parent):
    with oxcart.Peer(token=TOKEN, spin=False) as peer:
        peer.connect(ADDRESS)
        subscription = peer.subscribe("learner", "weights")
        while True:
            version, (checksum, weights) = subscription.wait(parent.recv() - 1, PATIENCE)
            arrival = time.monotonic()
            parent.send((version if zlib.crc32(weights) == checksum else None, arrival))
            del weights


class Cluster:
    def __init__(self, options):
        self.size, self.version = options.mebibytes * MIB, 0
        self.network = Network()
        self.hosts, self.relayed = {}, {}
        self._add_host("learner", 1, options.rate)
        with self.network.on("learner"):
            self.learner = Child(publish, self.size)
        for index in range(options.hosts):
            self._add_host(name := f"host{index}", index + 2, options.rate)
            with self.network.on(name):
                self.hosts[name] = [Child(subscribe) for _ in range(2)]

    def _add_host(self, name, number, rate):
        self.network.add_host(name, f"10.0.0.{number}")
        self.network.limit(name, rate)

    def count(self, host, kind):
        return interface_bytes(self.hosts[host][0].pid)[kind]

    def send_version(self, title, fault=None, without=None, most_copies=3):
        """`fault` runs once the host `without` has a third of the value."""
        sent = interface_bytes(self.learner.pid)["sent"]
        before = {(h, k): self.count(h, k) for h in self.hosts for k in ("sent", "received")}
        others = [host for host in self.hosts if host != without]
        children = [child for host in others for child in self.hosts[host]]
        for child in children:
            child.send(self.version + 1)
        self.version = self.learner.ask(self.version)
        start = time.monotonic()
        if fault:
            third = before[without, "received"] + self.size / 3
            wait_for("a third of the value", lambda: self.count(without, "received") > third)
            share = (self.count(without, "received") - before[without, "received"]) / self.size
            fault()
            check(share < 1, f"{title}: the fault came when {without} had {share:.0%}")
        versions, arrivals = zip(*(child.receive() for child in children), strict=True)
        seconds = max(arrivals) - start
        copies = (interface_bytes(self.learner.pid)["sent"] - sent) / self.size
        most = max(self.count(h, "received") - before[h, "received"] for h in others) / self.size
        self.relayed = {host: self.count(host, "sent") - before[host, "sent"] for host in others}
        check(
            set(versions) == {self.version} and copies < most_copies and most < 1.5,
            f"{title}: {versions.count(self.version)} of {len(children)} subscribers have it whole "
            f"after {seconds:.2f} s; the publisher sent {copies:.2f} copies, and no host received "
            f"over {most:.2f}",
        )

    def busiest_relay(self):
        """Of those that relayed the most, the nearest to the publisher: it has the most below."""
        most = max(self.relayed.values())
        relays = [host for host, sent in self.relayed.items() if sent > 0.75 * most]
        return max(relays, key=lambda host: self.network.bytes_from(ADDRESS, host))

    def signal(self, host, number):
        for child in self.hosts[host]:
            child.signal(number)

    def check_catches_up(self, host):
        versions = [child.ask(self.version)[0] for child in self.hosts[host]]
        check(versions == [self.version] * 2, f"{host} then gets the whole value too")


def relay(options):
    print(f"{options.hosts} hosts, {options.mebibytes} MiB, {options.rate} Mbit/s out of each")
    cluster = Cluster(options)
    cluster.send_version("first version")
    for _ in range(3):
        cluster.send_version("no fault")

    victim = cluster.busiest_relay()
    cluster.send_version("relay killed", lambda: cluster.signal(victim, signal.SIGKILL), victim)
    del cluster.hosts[victim]
    cluster.send_version("afterwards")

    victim = cluster.busiest_relay()
    cluster.send_version("relay frozen", lambda: cluster.signal(victim, signal.SIGSTOP), victim)
    cluster.signal(victim, signal.SIGCONT)
    cluster.check_catches_up(victim)
    cluster.send_version("afterwards")

    victim = cluster.busiest_relay()
    cluster.send_version("relay cut off", lambda: cluster.network.drop(victim), victim)
    versions = [child.ask(0)[0] for child in cluster.hosts[victim]]
    check(versions == [cluster.version - 1] * 2, f"{victim} keeps its last value")
    cluster.network.heal()
    cluster.check_catches_up(victim)
    cluster.send_version("afterwards")

    victim = cluster.busiest_relay()
    cluster.network.limit(victim, options.rate // 20)
    cluster.send_version("relay 20 times slower")
    cluster.send_version("afterwards")
    cluster.network.limit(victim, options.rate)

    # The publisher must then send that host a copy of its own, unless it does already.
    victim = min(cluster.relayed, key=cluster.relayed.get)
    cluster.network.isolate(victim, but="learner")
    cluster.send_version("one host reaches no other", most_copies=4)
    cluster.send_version("afterwards", most_copies=4)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--hosts", type=int, default=16)
    parser.add_argument("--mebibytes", type=int, default=16, help="of each version")
    parser.add_argument("--rate", type=int, default=200, help="Mbit/s that each host can send")
    options = parser.parse_args()
    run(lambda: relay(options), 600)
