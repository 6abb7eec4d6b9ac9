"""Kills supervised replicas under load. No call may hang, or run twice unless it has retries."""

import argparse
import collections
import itertools
import math
import os
import random
import signal
import struct
import tempfile
import threading
import time
from contextlib import suppress
from pathlib import Path

import harness
import numpy as np
from harness import check

import oxcart

REPLICAS = 3
IN_FLIGHT = 16
RUN = struct.Struct("q")
SIGNALS = signal.SIGKILL, signal.SIGKILL, signal.SIGTERM, signal.SIGHUP


def make_class():
    class Worker:
        def __init__(self, path):
            self.runs = os.open(path, os.O_WRONLY | os.O_APPEND)

        def work(self, number, array):
            os.write(self.runs, number.to_bytes(8, "little"))
            return number + int(array.sum())

    return Worker


def call_until(done, actor, numbers, outcomes, blocks):
    """Records each call's error, or None for the right answer."""
    arrays = np.ones(4, np.int64), np.ones(10_000, np.int64)
    pending = collections.deque()
    while pending or not done.is_set():
        if not done.is_set():
            number = next(numbers)
            array = arrays[number % 7 == 0]
            if blocks:
                result = lambda number=number, array=array: actor.work(number, array)  # noqa: E731
            else:
                result = actor.work.submit(number, array).result
            pending.append((number, len(array), result))
        if blocks or done.is_set() or len(pending) == IN_FLIGHT:
            number, size, result = pending.popleft()
            try:
                outcomes[number] = None if result() == number + size else ValueError("wrong")
            except oxcart.Error as error:
                outcomes[number] = error.with_traceback(None)
            time.sleep(0.0002)  # It leaves the cores to the new processes.


def kill_replicas(actor, count, killed):
    """Only this process's own replicas, and only by the ids that it is given for them."""
    choose = random.Random(0)
    while len(killed) < count:
        time.sleep(choose.uniform(0, 0.03))
        if live := [each for each in oxcart.processes(actor) if each.pid not in killed]:
            pid, number = choose.choice(live).pid, choose.choice(SIGNALS)
            with suppress(ProcessLookupError):
                os.kill(pid, number)
                killed[pid] = -number


def run_case(_, transport, retries, kills):
    exits, outcomes, killed, done = [], {}, {}, threading.Event()
    with tempfile.NamedTemporaryFile() as runs_file:
        options = {"replicas": REPLICAS, "restarts": math.inf, "retries": retries}
        options |= {"on_exit": exits.append, "transport": transport, "arrays": "numpy"}
        with oxcart.spawn(make_class(), args=(runs_file.name,), **options) as actor:
            descriptors = len(os.listdir("/proc/self/fd"))
            shared = done, actor, itertools.count(), outcomes
            callers = [
                threading.Thread(target=call_until, args=(*shared, blocks))
                for blocks in (True, False, False)
            ]
            for caller in callers:
                caller.start()
            kill_replicas(actor, kills, killed)
            done.set()
            for caller in callers:
                caller.join()
            harness.wait_for("each exit", lambda: len(exits) >= kills)
            harness.wait_for("each replica", lambda: len(oxcart.processes(actor)) == REPLICAS)
            restarts = sum(each.restarts for each in oxcart.processes(actor))
            descriptors = len(os.listdir("/proc/self/fd")) - descriptors
        runs = collections.Counter(
            number for (number,) in RUN.iter_unpack(Path(runs_file.name).read_bytes())
        )

    failed = {number: error for number, error in outcomes.items() if error}
    repeated = sum(count > 1 for count in runs.values())
    print(f"  {len(outcomes):,} calls: {len(failed):,} failed, and {repeated:,} ran again")
    check(set(outcomes) == set(range(len(outcomes))), "every call ended")
    check(all(runs[number] for number in outcomes.keys() - failed), "every answered call ran")
    check({each.pid: each.returncode for each in exits} == killed, "on_exit gave each signal")
    check(len(exits) == restarts == kills, f"{restarts} restarts followed {kills} kills")
    check(descriptors <= REPLICAS, f"the parent has {descriptors} more descriptors")
    if retries:
        check(not failed, f"no call failed {list(failed.values())[:1] or ''}")
        check(repeated > 0, "some calls had to run again")
        return
    check(not repeated, "no call ran twice")
    unexplained = [
        error
        for error in failed.values()
        if type(error) is not oxcart.PeerLost
        or not error.may_have_run
        or "was killed by signal" not in str(error)
    ]
    check(failed, "some calls were lost")
    check(
        not unexplained, f"each of those may have run, and named a signal {unexplained[:1] or ''}"
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=1000, help="in each case; by default 1,000")
    kills = parser.parse_args().kills

    def trial():
        for (label, transport), retries in itertools.product(
            harness.TRANSPORTS.items(), (0, math.inf)
        ):
            print(f"{kills:,} kills over {label}, with retries={retries}")
            with harness.Child(run_case, transport, retries, kills) as case:
                case.receive(harness.PATIENCE + kills / 2)

    harness.run(trial, 4 * (harness.PATIENCE + kills / 2))


if __name__ == "__main__":
    main()
