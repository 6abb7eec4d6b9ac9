"""IMPALA on three hosts, while its processes are killed, frozen and added.

Steps must resume within dead_after plus 5 s, versions never go back, weights agree, and the agent
still learns. Then everything is killed in the middle of a save, and the run must resume.
"""

import argparse
import dataclasses
import json
import os
import signal
import sys
import tempfile
import time
from collections import defaultdict
from contextlib import nullcontext
from pathlib import Path

import matplotlib.figure  # noqa: F401 (once for all learners, each of which would take seconds)
import torch
import torch._dynamo  # Likewise: the first optimizer imports it.
from harness import TOKEN, Child, check, run, wait_for
from network import Network

import oxcart

sys.path.append(str(Path(__file__).parents[2]))
from examples.impala import checkpoint, options, roles

DEAD_AFTER = 3
HOSTS = {"a": "10.0.0.1", "b": "10.0.0.2", "c": "10.0.0.3"}


def broker(parent, settings, address):
    roles.serve_broker(settings, address)
    parent.send("up")
    parent.recv()


def member(parent, role, settings, address, rank):
    """Once the file "crash" exists, it dies halfway through writing a checkpoint."""
    save = torch.save

    def save_or_crash(state, file):
        save(state, file)
        if (settings.folder / "crash").exists():
            file.truncate(file.tell() // 2)
            (settings.folder / "crash").unlink()
            os.kill(os.getpid(), signal.SIGKILL)

    torch.save = save_or_crash
    sys.stdout = open(os.devnull, "w")  # noqa: SIM115 (until the process ends)
    roles.play(role, dataclasses.replace(settings, role=role), address, rank)


class Run:
    def __init__(self, folder, is_short, layout):
        self.folder = Path(folder)
        flags = (
            f"--learners 2 --frames 1e9 --record-every 1 --save-every 1 --dead-after {DEAD_AFTER}"
        )
        self.settings = options.parse([*flags.split(), "--folder", folder, "--layout", layout])
        self.network = None if is_short else Network()
        self.address = f"unix://{folder}/broker" if is_short else f"{HOSTS['a']}:4411"
        self.processes = {}
        for host, address in () if is_short else HOSTS.items():
            self.network.add_host(host, address)

    def start(self, name, host):
        role, _, rank = name.partition("-")
        with self.network.on(host) if self.network else nullcontext():
            if role == "broker":
                self.processes[name] = Child(broker, self.settings, self.address)
                self.processes[name].receive()
            else:
                self.processes[name] = Child(member, role, self.settings, self.address, int(rank))

    def kill(self, name):
        self.processes.pop(name).kill()

    def rows(self, learner):
        file = self.folder / f"metrics-{learner}.jsonl"
        lines = file.read_text().split("\n")[:-1] if file.exists() else []
        return [json.loads(line) for line in lines]

    def last(self, learner, field):
        file = self.folder / f"metrics-{learner}.jsonl"
        lines = file.read_text()[-1000:].split("\n") if file.exists() else []
        return (json.loads(lines[-2])[field] or 0) if len(lines) > 1 else 0

    def await_steps(self, learner, learners):
        """Returns the seconds until it has taken three more steps, in a group of that size."""
        start, version = time.monotonic(), self.last(learner, "version")
        wait_for(
            f"{learner} to step among {learners}",
            lambda: (
                self.last(learner, "version") >= version + 3
                and self.last(learner, "learners") == learners
            ),
            120,
        )
        return time.monotonic() - start


def join_from_afar(parent, address, options):
    with oxcart.Peer(**options) as peer:
        peer.connect(address)
        try:
            oxcart.Group(peer, "visitors").wait(1, 30)
        except ValueError as error:
            return str(error)
        return peer.stats()["links"]["broker"]["transport"]


def check_the_token_rule(trial):
    """Joining makes a peer listen where the broker is reached, which is beyond loopback."""
    address = f"{HOSTS['a']}:4412"
    with trial.network.on("a"):
        host = Child(broker, dataclasses.replace(trial.settings, insecure=True), address)
    with host, trial.network.on("b"):
        host.receive()
        refusal = Child(join_from_afar, address, {}).receive()
        check(f"{HOSTS['b']}:0 is beyond loopback" in refusal, "a member needs a token to listen")
        link = Child(join_from_afar, address, {"insecure": True}).receive()
        check(link == "tcp", f"or insecure=True; hosts are linked by {link}")


def suffer_faults(trial, is_timed):
    def expect_steps(after, learner, learners):
        seconds = trial.await_steps(learner, learners)
        if is_timed:
            check(seconds < DEAD_AFTER + 5, f"steps resume {seconds:.1f} s after {after}")

    for name, host in {"broker": "a", "learner-0": "a", "actor-10": "b", "actor-11": "c"}.items():
        trial.start(name, host)
    trial.await_steps("learner-0", 1)
    for count, host in ((2, "b"), (3, "c")):
        trial.start(f"learner-{count - 1}", host)
        trial.await_steps(f"learner-{count - 1}", count)

    trial.kill("actor-10")
    expect_steps("an actor is killed", "learner-1", 3)
    trial.kill("learner-2")
    expect_steps("a learner is killed", "learner-1", 2)
    trial.kill("learner-0")
    expect_steps("the state's source is killed", "learner-1", 1)
    trial.start("learner-3", "c")
    expect_steps("a learner is added", "learner-3", 2)
    trial.kill("broker")
    expect_steps("the broker is killed", "learner-3", 2)
    trial.start("broker", "a")
    expect_steps("the broker is back", "learner-3", 2)
    trial.processes["learner-1"].signal(signal.SIGSTOP)
    expect_steps("the state's source is frozen", "learner-3", 1)
    trial.processes["learner-1"].signal(signal.SIGCONT)
    expect_steps("it is thawed", "learner-1", 2)


def check_history(trial):
    histories = [trial.rows(f"learner-{rank}") for rank in range(4)]
    versions = [[row["version"] for row in rows] for rows in histories]
    check(all(each == sorted(set(each)) for each in versions), "no version goes back or repeats")
    weights = defaultdict(list)
    for rows in histories:
        for row in rows:
            weights[row["version"]].append(row["weights"])
    shared = [hashes for hashes in weights.values() if len(hashes) > 1]
    agree = all(len(set(hashes)) == 1 for hashes in shared)
    check(agree and shared, f"the weights agree at all {len(shared)} versions that learners share")


def crash_and_resume(trial):
    path = trial.folder / checkpoint.NAME
    wait_for("a checkpoint", path.exists)
    trial.kill("learner-1")
    trial.await_steps("learner-3", 1)
    (trial.folder / "crash").touch()
    wait_for("a crash in a save", lambda: not (trial.folder / "crash").exists())
    for name in list(trial.processes):
        trial.kill(name)
    saved = torch.load(path, weights_only=True)["accumulator"]["version"]

    for name, host in {"broker": "a", "learner-4": "b", "actor-12": "c"}.items():
        trial.start(name, host)
    trial.await_steps("learner-4", 1)
    wait_for("a step", lambda: trial.rows("learner-4"))
    first = trial.rows("learner-4")[0]["version"]
    check(first == saved + 1 > 1, f"a run that was killed in a save resumes from version {saved}")


def main(is_short, layout):
    with tempfile.TemporaryDirectory() as folder:
        trial = Run(folder, is_short, layout)
        if not is_short:
            check_the_token_rule(trial)
        os.environ["OXCART_TOKEN"] = TOKEN
        try:
            suffer_faults(trial, is_timed=not is_short)
            if not is_short:
                wait_for("a return of 400", lambda: trial.last("learner-3", "return") >= 400, 300)
                print(f"  it has a return of 400 by frame {trial.last('learner-3', 'frames')}")
            check_history(trial)
            crash_and_resume(trial)
        finally:
            for name in list(trial.processes):
                trial.kill(name)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--short", action="store_true", help="on one host; no times, no learning")
    parser.add_argument("--layout", choices=["central", "local"], default="central")
    given = parser.parse_args()
    run(lambda: main(given.short, given.layout), 280 if given.short else 900)
