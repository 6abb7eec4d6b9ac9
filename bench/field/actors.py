"""The `actors` workload: processes that each wait for the batched model, one call at a time."""

import itertools
import mmap
import multiprocessing
import time
from collections.abc import Callable
from multiprocessing.connection import Connection

import torch

from bench import functions, workloads
from bench.contenders import Client
from bench.field.heat import describe

COUNT = 8
_WARM_UP_CALLS = 20
_CALLS_PER_CHECK = 10_000  # A check costs as much as many calls.
_STRIDE = 16  # Words between counters, so that they share no cache line.


def _act(
    connect: Callable[[int], Client], index: int, counters: memoryview, failures: Connection
) -> None:
    try:
        client = connect(index)
        torch.manual_seed(index)  # An answer that went to the wrong caller must not pass.
        row = torch.randn(functions.FEATURES)
        leaf, slot = client.leaf(row), index * _STRIDE
        for count in itertools.count(1):
            answer = client.call("model", leaf)
            if count % _CALLS_PER_CHECK == 1:
                workloads.check_model(row, answer)
            counters[slot] = count
    except Exception as error:
        failures.send(f"in an actor: {describe(error)}")


def seconds_per_call(connect: Callable[[int], Client], budget: float) -> float:
    """The actors never stop by themselves, since some servers answer only full batches."""
    counters = memoryview(mmap.mmap(-1, 8 * _STRIDE * COUNT)).cast("q")
    failures, theirs = multiprocessing.Pipe(duplex=False)
    fork = multiprocessing.get_context("fork")
    actors = [fork.Process(target=_act, args=(connect, i, counters, theirs)) for i in range(COUNT)]

    def counts_after(seconds: float) -> list[int]:
        if failures.poll(seconds):
            raise RuntimeError(failures.recv())
        if not all(actor.is_alive() for actor in actors):
            raise RuntimeError("an actor's process ended")
        return counters[::_STRIDE].tolist()

    for actor in actors:
        actor.start()
    try:
        while min(before := counts_after(0.1)) < _WARM_UP_CALLS:
            pass
        start = time.perf_counter()
        while (after := counts_after(budget)) == before:
            pass
        return (time.perf_counter() - start) / (sum(after) - sum(before))
    finally:
        for actor in actors:
            actor.kill()
        for actor in actors:
            actor.join()
