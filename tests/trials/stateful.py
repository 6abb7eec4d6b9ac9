"""The sessions and streams of `chaos`: what each peer serves, and how it uses the others'."""

import asyncio
import itertools
import os
import time
from collections import Counter
from functools import partial

import torch
from harness import KIB
from ledger import INITIAL, mix

import oxcart

SESSIONS = "mix", "mix_batched", "mix_async"
STREAMS = "count", "count_async", "count_steps"
SIZES = {1: 80, 20 * KIB: 16, 300 * KIB: 4}  # Bytes, and how often.
PAUSE = 0.002  # In each run, so that faults find calls queued and running.


def filler(size, index):
    return torch.full((size,), index % 256, dtype=torch.uint8)


def is_intact(payload, index):
    return bool(payload[0] == payload[-1] == index % 256)


class Service:
    """Notes in the ledger each run, and each end of a session or a stream."""

    def __init__(self, peer, pen):
        self._peer, self._pen = peer, pen
        self._holders = {}  # The number of the session or stream in each function's slots.
        self._closes = Counter()
        self._define_sessions()
        self._define_streams()

    def leftovers(self):
        """Sessions that were never called have no number here, but the stats count them."""
        stats = self._peer.stats()["functions"]
        found = {name: stats[name]["streams"] for name in STREAMS}
        for name in SESSIONS:
            ended = sum(stats[name]["sessions_ended"].values())
            found[name] = stats[name]["sessions"] + abs(ended - self._closes[name])
        return {name: count for name, count in found.items() if count}

    def _start(self, number, intact=True):
        self._pen.write("start", number, at=time.monotonic(), intact=intact, server=self._peer.name)

    def _holds(self, name, slot, number):
        return self._holders.setdefault((name, slot), number) == number

    def _close(self, name, slots, reason):
        self._closes[name] += 1
        holder = self._holders.pop((name, *slots), None if name in SESSIONS else "nobody")
        if holder:
            self._pen.write("close", holder)

    def _define_sessions(self):
        def start(name, sessions, numbers, values, payloads):
            rows = zip(oxcart.context().slots, sessions, numbers, values, payloads, strict=True)
            for slot, session, number, value, payload in rows:
                self._start(number, self._holds(name, slot, session) and is_intact(payload, value))

        def plain(state, session, number, value, payload):
            start("mix", [session], [number], [value], [payload])
            time.sleep(PAUSE)
            return mix(state, value), mix(state, value)

        def batched(state, session, number, value, payload):
            start("mix_batched", session, number, value, payload)
            time.sleep(PAUSE)
            state = mix(state, torch.tensor(value))
            return state, state

        async def awaiting(box, session, number, value, payload):
            start("mix_async", [session], [number], [value], [payload])
            await asyncio.sleep(PAUSE)
            return [mix(box[0], value)], mix(box[0], value)

        for name, fn, initial, options in [
            ("mix", plain, INITIAL, {"workers": 2}),
            ("mix_batched", batched, INITIAL, {"batch": oxcart.Batching(8, values="each")}),
            ("mix_async", awaiting, lambda: [INITIAL], {}),
        ]:
            state = oxcart.State(initial, on_close=partial(self._close, name))
            self._peer.define(name, fn, state=state, **options)

    def _define_streams(self):
        @self._peer.define("count", workers=2)
        def count(number, limit, size):
            self._start(number)
            try:
                for index in range(limit):
                    yield index, filler(size, index)
            finally:
                self._pen.write("close", number)

        @self._peer.define("count_async")
        async def count_async(number, limit, size):
            self._start(number)
            try:
                for index in range(limit):
                    await asyncio.sleep(PAUSE)
                    yield index, filler(size, index)
            finally:
                self._pen.write("close", number)

        def start(number, limit, size):
            for slot, own in zip(oxcart.context().slots, number, strict=True):
                self._start(own, self._holds("count_steps", slot, own))
            return torch.zeros(len(number), dtype=torch.long), torch.tensor(limit), size

        def step(state):
            at, limit, sizes = state
            rows = zip(at.tolist(), sizes, strict=True)
            items = oxcart.Each((index, filler(size, index)) for index, size in rows)
            time.sleep(PAUSE)
            return (at + 1, limit, sizes), items, at + 1 == limit

        steps = oxcart.Steps(start, step, on_close=partial(self._close, "count_steps"))
        self._peer.define("count_steps", steps, batch=oxcart.Batching(32, values="each"))


def ending_of(error):
    ending = {"outcome": type(error).__name__, "message": str(error)}
    return ending | {"may_have_run": error.may_have_run}


class User:
    """Uses one session or stream after another. `timeouts` are the usual and the hurried one."""

    def __init__(self, peer, targets, timeouts, pen, rng, stop):
        self._peer, self._targets, self._timeouts = peer, targets, timeouts
        self._pen, self._rng, self._stop = pen, rng, stop
        self._counter = itertools.count(time.monotonic_ns())  # A pid may come round again.

    def keep_using(self, use):
        while not self._stop.wait(self._rng.uniform(0, 0.1)):
            self._is_hurried = self._rng.random() < 0.15
            self._timeout = self._timeouts[self._is_hurried]
            self._to = self._rng.choice(self._targets)
            use(self, self._peer.remote(self._to, timeout=self._timeout))

    def session(self, remote):
        """Pipelines calls and resets, and goes on after a failure for as long as a reset works."""
        number = self._begin("open")
        try:
            session = remote[self._rng.choice(SESSIONS)].open()
        except oxcart.Error as error:
            return self._end(number, **ending_of(error))
        self._end(number, outcome="ok")
        self._to = session.peer
        for _ in range(self._rng.randrange(12)):
            futures = [self._submit(session, number) for _ in range(self._rng.randint(1, 4))]
            if self._rng.random() < 0.15 and not self._reset(session, number):
                break
            has_failed = any(future is None or future.exception() for future in futures)
            if has_failed and self._rng.random() < 0.7 and not self._reset(session, number):
                break
            if self._stop.wait(self._rng.uniform(0, 0.2)):
                break
        if self._rng.random() < 0.5:  # The others are dropped.
            self._submit(session, number)
            session.close()

    def stream(self, remote):
        """Reads to the end or leaves early, and lags at times."""
        size = self._size()
        limit = self._rng.randint(1, 300 if size == 1 else 40)
        leaves_at = self._rng.choice([limit + 1, limit + 1, self._rng.randrange(limit)])
        number, items, ending = self._begin("stream", limit=limit), [], {"outcome": "closed"}
        noted = waiting_since = time.monotonic()
        try:
            with remote[self._rng.choice(STREAMS)].stream(number, limit, size) as stream:
                while len(items) < leaves_at:
                    if (item := next(stream, None)) is None:
                        ending = {"outcome": "ok"}
                        break
                    index, payload = item
                    items.append(
                        index if len(payload) == size and is_intact(payload, index) else -1
                    )
                    if self._rng.random() < 3 / limit:
                        time.sleep(self._rng.uniform(0, 0.3))
                    if (waiting_since := time.monotonic()) > noted + 0.1:
                        noted = waiting_since
                        self._pen.write("wait", number, deadline=noted + self._timeout)
        except oxcart.Error as error:
            ending = ending_of(error)
        self._end(number, items=items, deadline=waiting_since + self._timeout, **ending)

    def _size(self):
        return self._rng.choices(list(SIZES), list(SIZES.values()))[0]

    def _submit(self, session, session_number):
        value = self._rng.randrange(1000)
        number = self._begin("call", session=session_number, value=value)

        def end(future):
            error = future.exception()
            ending = (
                ending_of(error) if error else {"outcome": "ok", "result": int(future.result())}
            )
            self._end(number, **ending)

        try:
            future = session.submit(session_number, number, value, filler(self._size(), value))
        except oxcart.Error as error:
            return self._end(number, **ending_of(error))
        future.add_done_callback(end)
        return future

    def _reset(self, session, session_number):
        number = self._begin("reset", session=session_number)
        try:
            session.reset()
        except oxcart.Error as error:
            self._end(number, **ending_of(error))
            return False
        self._end(number, outcome="ok")
        return True

    def _begin(self, verb, **terms):
        number, now = f"{os.getpid()}/{verb}/{next(self._counter)}", time.monotonic()
        terms |= {"ordered": "session" in terms, "hurried": self._is_hurried}
        terms |= {"began": now, "deadline": now + self._timeout}
        self._pen.write("begin", number, caller=self._peer.name, to=self._to, verb=verb, **terms)
        return number

    def _end(self, number, **ending):
        self._pen.write("end", number, ended=time.monotonic(), **ending)
