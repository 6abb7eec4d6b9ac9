"""Four peers call each other through kills, freezes, partitions, resets and packet loss.

They use sessions and streams too. First each has a network namespace, and links are TCP. Then they
share one, and links are shared memory. In each, rounds of single faults are followed by a burst of
kills and cuts. The seed fixes the faults and the calls, though not how they interleave.
"""

import argparse
import itertools
import logging
import os
import random
import signal
import tempfile
import threading
import time
import zlib
from bisect import bisect
from collections import Counter, defaultdict
from contextlib import nullcontext
from fnmatch import fnmatchcase
from functools import partial
from pathlib import Path

import torch
from harness import KIB, MIB, TOKEN, Child, Failure, check, run, wait_for
from ledger import SLACK, Fault, Ledger, Pen
from network import Network
from stateful import Service, User, ending_of

import oxcart

DEAD_AFTER = 4.0
SHORT, LONG = (0.1 * DEAD_AFTER, 0.55 * DEAD_AFTER), (1.1 * DEAD_AFTER, 1.4 * DEAD_AFTER)
TIMEOUT, HURRIED_TIMEOUT = 8.0, 0.25
BURST_GAP = 0.1  # Mean seconds between the faults of a burst.
SETTLE_EVERY = 100  # Faults of a burst.
SIZES = {1: 40, 300: 40, 20 * KIB: 15, 300 * KIB: 4, 5 * MIB: 1}  # Bytes, and how often.

HOSTS = {
    "hub": ["10.0.0.1"],
    "replica-0": ["10.0.0.2"],
    "replica-1": ["10.0.0.3", "10.0.0.13"],
    "client": ["10.0.0.4"],
}
# Everyone dials the hub and finds the others through it. The client does not listen, and a firewall
# leaves replica-1 only the address that it advertises.
LISTENERS = {
    "tcp": {
        "hub": ("10.0.0.1:7000", None),
        "replica-0": ("0.0.0.0:7001", None),
        "replica-1": ("0.0.0.0:7002", "10.0.0.13"),
    },
    "shm": {
        "hub": ("127.0.0.1:7000", None),
        "replica-0": ("0.0.0.0:0", None),
        "replica-1": ("127.0.0.1:0", None),
    },
}
ROUTES = {(caller, to) for caller in HOSTS for to in (*HOSTS, "replica-*") if to != caller}
NOISE = torch.frombuffer(bytearray(random.Random(0).randbytes(6 * MIB)), dtype=torch.uint8)


def checksum(payload):
    return zlib.crc32(payload.numpy())


def define_functions(peer, pen):
    def start(number, crc, payload):
        pen.write("start", number, at=time.monotonic(), intact=checksum(payload) == crc)

    @peer.define("plain")
    def plain(number, crc, payload):
        start(number, crc, payload)
        time.sleep(0.005)  # So that faults find calls queued and running.
        return peer.name, number, ~payload

    @peer.define("batched", batch=oxcart.Batching(8, values="each"))
    def batched(number, crc, payload):
        for row in zip(number, crc, payload, strict=True):
            start(*row)
        time.sleep(0.005)
        return peer.name, number, ~payload


def keep_calling(peer, to, pen, rng, stop):
    """Makes bursts of calls. The last of each blocks, and so lends its payload to the link."""
    counter = itertools.count(time.monotonic_ns())  # A pid may come round again.

    def begin(blocks):
        number = f"{os.getpid()}/{to}/{next(counter)}"
        function, hurried = rng.choice(["plain", "batched"]), rng.random() < 0.1
        (size,) = rng.choices(list(SIZES), list(SIZES.values()))
        payload = NOISE[rng.randrange(MIB) :][:size]
        args = number, checksum(payload), payload
        timeout, now = HURRIED_TIMEOUT if hurried else TIMEOUT, time.monotonic()
        ordered = function == "plain" and to in HOSTS
        terms = {"ordered": ordered, "hurried": hurried, "began": now, "deadline": now + timeout}
        pen.write("begin", number, caller=peer.name, to=to, **terms)
        method = peer.remote(to, timeout=timeout)[function]
        if blocks:
            end(number, payload, partial(method, *args))
        else:
            method.submit(*args).add_done_callback(lambda done: end(number, payload, done.result))

    def end(number, payload, get_result):
        try:
            server, echoed, inverse = get_result()
            is_right = fnmatchcase(server, to) and echoed == number and inverse.equal(~payload)
            ending = {"outcome": "ok" if is_right else "wrong"}
        except oxcart.Error as error:
            ending = ending_of(error)
        pen.write("end", number, ended=time.monotonic(), **ending)

    while not stop.wait(rng.uniform(0, 0.25)):
        for _ in range(rng.randrange(5)):
            begin(blocks=False)
        begin(blocks=True)


def live(parent, name, transport, directory, seed):
    def stamp(record):
        record.now = time.monotonic()  # The ledger's clock.
        return True

    log = logging.FileHandler(directory / "peers.log")
    log.addFilter(stamp)
    logging.basicConfig(handlers=[log], format="%(now).3f %(message)s", level=logging.INFO)
    pen, stop = Pen(directory), threading.Event()
    peer = oxcart.Peer(name, token=TOKEN, limits=oxcart.Limits(dead_after=DEAD_AFTER))
    define_functions(peer, pen)
    service = Service(peer, pen)
    listeners = LISTENERS[transport]
    if name in listeners:
        peer.listen(listeners[name][0], advertise=listeners[name][1])
    if name != "hub":
        peer.connect(listeners["hub"][0])
    targets = sorted(to for caller, to in ROUTES if caller == name)
    for to in targets:
        args = peer, to, pen, random.Random(f"{seed} {to}"), stop
        threading.Thread(target=keep_calling, args=args, daemon=True).start()
    for index, use in enumerate(2 * [User.session, User.stream]):
        rng = random.Random(f"{seed} {index}")
        user = User(peer, targets, (TIMEOUT, HURRIED_TIMEOUT), pen, rng, stop)
        threading.Thread(target=user.keep_using, args=[use], daemon=True).start()
    while True:
        if (order := parent.recv()) == "stop":
            stop.set()
        parent.send(service.leftovers() if order == "leftovers" else peer.stats()["links"])


class Cluster:
    def __init__(self, network, transport, directory, rng):
        self.network, self.transport, self.directory, self.rng = network, transport, directory, rng
        self.ledger, self.peers = Ledger(), {}
        self.resumes = 0
        self.cuts = defaultdict(list)  # The times at which each host's connections were reset.
        self._resumes_seen = Counter()
        for name in HOSTS:
            self.start(name)

    def start(self, name):
        with self.network.on(name if self.transport == "tcp" else "hub"):
            self.peers[name] = Child(live, name, self.transport, self.directory, self.rng.random())

    def note(self, kind, victim):
        self.ledger.faults.append(Fault(kind, victim, time.monotonic()))
        return self.ledger.faults[-1]

    def settle(self):
        """Waits for a result on every route, and checks the links. Returns the seconds it took."""
        healed = time.monotonic()
        while missing := ROUTES - self.ledger.answered_since(healed):
            if time.monotonic() > healed + 2 * TIMEOUT:
                raise Failure(f"no progress after healing, on {sorted(missing)}")
            time.sleep(0.2)
            self.ledger.read(self.directory)
        for name, child in self.peers.items():
            for other, link in child.ask().items():
                if (link["transport"], link["authenticated"]) != (self.transport, True):
                    raise Failure(f"the link from {name} to {other} is {link}")
                if name < other:
                    self.resumes += max(0, link["resumes"] - self._resumes_seen[name, other])
                    self._resumes_seen[name, other] = link["resumes"]
        return time.monotonic() - healed

    def quieten(self):
        for child in self.peers.values():
            child.ask("stop")
        time.sleep(0.5)  # For the bursts that have begun.
        deadline = time.monotonic() + TIMEOUT + SLACK
        alive = tuple(f"{child.pid}/" for child in self.peers.values())

        def is_quiet():
            self.ledger.read(self.directory)
            calls = self.ledger.calls.items()
            return all(call.ended for number, call in calls if number.startswith(alive))

        wait_for("the last calls", lambda: is_quiet() or time.monotonic() > deadline)

        def leftovers():
            found = {name: child.ask("leftovers") for name, child in self.peers.items()}
            return {name: own for name, own in found.items() if own}

        deadline = time.monotonic() + 2 * DEAD_AFTER
        wait_for("the last ends", lambda: not leftovers() or time.monotonic() > deadline)
        time.sleep(0.2)  # For an `on_close` that the stats have counted.
        check(not (left := leftovers()), f"{len(left)} peers have sessions or streams left: {left}")

    # The faults. Each is over when it returns, and says what it did.

    def kill(self, victim, delays=(0, 0.3, 1.5)):
        fault = self.note("kill", victim)
        self.peers[victim].kill()
        fault.end = time.monotonic()
        time.sleep(seconds := self.rng.choice(delays))
        self.start(victim)
        return f"restarted after {seconds} s"

    def freeze(self, victim, span):
        fault = self.note("freeze", victim)
        self.peers[victim].signal(signal.SIGSTOP)
        time.sleep(seconds := self.rng.uniform(*span))
        self.peers[victim].signal(signal.SIGCONT)
        fault.end = time.monotonic()
        return f"{seconds:.1f} s"

    def drop(self, victim, span, percent=100):
        self.network.drop(victim, percent)
        time.sleep(seconds := self.rng.uniform(*span))
        if not (dropped := self.network.heal()):
            raise Failure("no packet was dropped")
        return f"{seconds:.1f} s, {dropped} packets dropped"

    def cut(self, victim):
        if aborted := self.network.reset(victim):
            self.cuts[victim].append(time.monotonic())
        return aborted

    def reset(self, victim, count, span):
        aborted = 0
        for _ in range(count):
            aborted += self.cut(victim)
            time.sleep(self.rng.uniform(*span))
        if not aborted:
            raise Failure("no connection was reset: the kernel needs CONFIG_INET_DIAG_DESTROY")
        return f"{aborted} connections"

    def storm(self, victim):
        self.network.drop(victim, 10)
        self.reset(victim, 15, (0, 0.2))
        self.freeze(victim, SHORT)
        self.kill(victim)
        self.cut(victim)
        return f"{self.network.heal()} packets dropped, with resets, a freeze and a kill"


# Each fault, and whether its victim's calls may fail.
PROCESS_FAULTS = {
    "kill": (Cluster.kill, True),
    "short freeze": (partial(Cluster.freeze, span=SHORT), False),
    "long freeze": (partial(Cluster.freeze, span=LONG), True),
}
FAULTS = {
    "tcp": {
        **PROCESS_FAULTS,
        "short partition": (partial(Cluster.drop, span=SHORT), False),
        "long partition": (partial(Cluster.drop, span=LONG), True),
        "3% loss": (partial(Cluster.drop, span=(2, 3), percent=3), False),
        # Closer together, they could keep a dialler away for the 0.6 s that a listener waits.
        "resets": (partial(Cluster.reset, count=4, span=(0.6, 0.8)), False),
        "storm": (Cluster.storm, True),
    },
    "shm": PROCESS_FAULTS,
}


def torment(cluster, rounds):
    rng, faults = cluster.rng, FAULTS[cluster.transport]
    victims = {name: itertools.cycle(rng.sample(list(HOSTS), len(HOSTS))) for name in faults}
    cluster.settle()
    for _ in range(rounds):
        for name in rng.sample(list(faults), len(faults)):
            (inflict, is_outage), victim = faults[name], next(victims[name])
            fault = cluster.note("outage" if is_outage else "nuisance", victim)
            account = inflict(cluster, victim)
            print(f"  {fault.start:.1f}  {name}, {victim}: {account}", end="", flush=True)
            print(f"; all routes served {cluster.settle():.1f} s later")
            fault.end = time.monotonic()


def burst(cluster, count):
    """Any call may fail in it. The hub is never killed, so all that it holds must be closed."""
    rng, mortals = cluster.rng, [name for name in HOSTS if name != "hub"]
    for done in range(0, count, SETTLE_EVERY):
        outages = [cluster.note("outage", name) for name in HOSTS]
        left = size = min(SETTLE_EVERY, count - done)
        while left:
            if cluster.transport == "shm" or rng.random() < 0.2:
                cluster.kill(rng.choice(mortals), [0])
                time.sleep(2 * BURST_GAP)
                left -= 1
            elif cluster.cut(rng.choice(list(HOSTS))):
                left -= 1
            time.sleep(rng.uniform(0, 2 * BURST_GAP))
        print(f"  {outages[0].start:.1f}  a burst, up to {done + size} faults", end="", flush=True)
        print(f"; all routes served {cluster.settle():.1f} s later")
        for outage in outages:
            outage.end = time.monotonic()


def report_sessions_and_streams(cluster):
    ledger, calls = cluster.ledger, cluster.ledger.calls
    kills = sum(fault.kind == "kill" for fault in ledger.faults)
    results = [call for call in calls.values() if call.result is not None]
    streams = [call for call in calls.values() if call.verb == "stream"]
    print(f"  {kills} kills and {sum(map(len, cluster.cuts.values()))} cuts")
    print(f"  {len(results)} results of {len({call.session for call in results})} sessions")
    print(f"  {sum(len(call.items) for call in streams)} items of {len(streams)} streams")
    check(held := ledger.held(), f"{len(held)} sessions and streams were on servers that lived")

    def met_a_cut(first, last):
        own = (cluster.cuts[name] for name in (last.caller, last.to))
        return any(bisect(times, first.began) < bisect(times, last.ended) for times in own)

    if cluster.transport == "tcp":
        sessions = {call.session for call in results if met_a_cut(calls[call.session], call)}
        whole = sum(call.outcome == "ok" and met_a_cut(call, call) for call in streams)
        check(sessions and whole, f"{len(sessions)} sessions and {whole} streams outlived a cut")


def report(cluster):
    cluster.ledger.read(cluster.directory)
    calls = cluster.ledger.calls
    outcomes = Counter(call.outcome or "caller killed" for call in calls.values())
    unrun = sum(not call.may_have_run for call in calls.values())
    print(f"  {len(calls)} calls: {dict(outcomes)}; {unrun} with may_have_run False")
    report_sessions_and_streams(cluster)
    for verdict, numbers in cluster.ledger.audit().items():
        check(not numbers, f"{len(numbers)} {verdict}")
        for number in numbers[:5]:
            print(f"          {number}: {calls.get(number)}")
    # In an outage, the ledger would take the calls that these lose for the fault's.
    log = (cluster.directory / "peers.log").read_text().splitlines()
    breaches = [line for line in log if "broke the protocol" in line]
    check(not breaches, f"{len(breaches)} links ended on a protocol error {breaches[:1] or ''}")
    check(outcomes["PeerLost"] and outcomes["SessionLost"], "the faults reached calls in flight")
    if cluster.transport == "tcp":
        check(cluster.resumes > 0, f"links resumed {cluster.resumes} times")


def chaos(options):
    network = Network()
    for name, addresses in HOSTS.items():
        network.add_host(name, *addresses)
    network.block("10.0.0.3", 7002)
    with nullcontext(options.keep) if options.keep else tempfile.TemporaryDirectory() as root:
        for transport in options.transport or FAULTS:
            print(f"{transport} with a token, seed {options.seed}, dead_after {DEAD_AFTER:g} s")
            directory = Path(root, transport)
            directory.mkdir(parents=True)
            cluster = Cluster(network, transport, directory, random.Random(options.seed))
            try:
                torment(cluster, options.rounds)
                burst(cluster, options.burst if transport == "tcp" else options.burst // 10)
                cluster.quieten()
            finally:  # They write to the directory.
                for child in cluster.peers.values():
                    child.kill()
            report(cluster)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=random.randrange(10**6))
    parser.add_argument("--rounds", type=int, default=3, help="of every fault, about 45 s each")
    parser.add_argument(
        "--burst", type=int, default=1000, help="kills and cuts on TCP; shm gets a tenth, all kills"
    )
    parser.add_argument("--transport", choices=list(FAULTS), action="append")
    parser.add_argument("--keep", metavar="NEW_DIRECTORY", help="for the ledger and peers' logs")
    options = parser.parse_args()
    run(lambda: chaos(options), 90 + 120 * options.rounds + options.burst)
