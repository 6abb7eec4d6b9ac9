"""Waiting on conditions, so that a loaded machine makes tests slower but never wrong."""

import time
from concurrent.futures import ThreadPoolExecutor, wait

# Seconds after which something that should happen is taken to have hung.
PATIENCE = 30.0
# Seconds within which something "prompt" happens; far below any deadline that could cause it.
PROMPT = 10.0
# Seconds of watching something that should not happen. Load can hide a fault, never invent one.
MOMENT = 0.2


def eventually(condition):
    """Polls until `condition()` is true."""
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline, "the condition never became true"
        time.sleep(0.002)


def in_background(fn, *args):
    """Runs `fn` on a thread of its own, and returns a concurrent.futures.Future."""
    pool = ThreadPoolExecutor(1)
    future = pool.submit(fn, *args)
    pool.shutdown(wait=False)
    return future


def in_threads(count, fn):
    """Returns [fn(0), ..., fn(count - 1)], each run on a thread of its own."""
    return results([in_background(fn, index) for index in range(count)])


def is_blocked(background):
    return not wait([background], MOMENT).done


def results(futures):
    return [future.result(PATIENCE) for future in futures]


def wait_until_queued(peer, function, count):
    eventually(lambda: peer.stats()["functions"][function]["queued"] == count)
