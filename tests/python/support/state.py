"""Functions with sessions or streams, in each of the forms that can serve them."""

import asyncio
import itertools
import threading

import torch

import oxcart
from support.service import Gate
from support.waiting import eventually

HOLD, FAIL = -1, -2  # The numbers that make a Mixer wait for its gate, and raise.
START = 7
WINDOW = 128  # The most items that a stream runs ahead of its reader.

SESSION_FORMS = [
    "plain",
    "plain workers",
    "batched",
    "batched workers",
    "async",
    "async batched",
    "actor",
    "batched actor",
    "async actor",
    "async batched actor",
]
MAIN_SESSION_FORMS = ["plain", "batched workers", "async", "batched actor"]
GENERATOR_FORMS = ["plain", "plain workers", "async", "actor", "async actor", "plain on a loop"]
MAIN_STREAM_FORMS = ["plain", "async", "steps", "async steps"]
STREAM_FORMS = [*GENERATOR_FORMS, "steps", "async steps", "steps actor"]


def mix(state, number):
    """Any call that is lost, repeated or out of order changes all later results."""
    return (31 * state + number) % 1_000_003


def serial(numbers):
    """The results of a new session's calls."""
    return list(itertools.accumulate(numbers, mix, initial=START))[1:]


def serve_as(form, peer, name, function, batch=None, state=None):
    if "actor" not in form and "loop" not in form:
        workers = 3 if "workers" in form else 1
        peer.define(name, function, batch=batch, state=state, workers=workers)
        return
    if batch or state:
        function = oxcart.batched(batch, state=state)(function)
    members = {name: function if isinstance(function, oxcart.Steps) else staticmethod(function)}
    if "loop" in form:
        members["nap"] = staticmethod(asyncio.sleep)
    peer.expose(type("Actor", (), members)())


class Ends(list):
    """An `on_close` that records the slots and the reason of each end."""

    def __call__(self, slots, reason):
        self.append((slots, reason))

    def reasons(self, count):
        eventually(lambda: len(self) >= count)
        return sorted(reason for _, reason in self)


class Mixer:
    """Serves "mix", whose state and result are `mix` of all the numbers so far."""

    def __init__(self, peer, form="plain", **options):
        self.peer, self.gate, self.ends, self.batches = peer, Gate(), Ends(), []

        def advance(state, number):
            self.batches.append(oxcart.context().slots)
            state.copy_(mix(state, number))
            if (number == FAIL).any():
                raise ValueError("refused")
            return state, state

        def plain(state, number, payload=None):
            if (number == HOLD).any():
                self.gate.hold()
            return advance(state, number)

        async def awaiting(state, number, payload=None):
            await (asyncio.to_thread(self.gate.hold) if HOLD in number else asyncio.sleep(0))
            return advance(state, number)

        batch = oxcart.Batching(8, sizes=(4, 8)) if "batched" in form else None
        state = oxcart.State(torch.tensor(START), on_close=self.ends, **options)
        serve_as(form, peer, "mix", awaiting if "async" in form else plain, batch, state)

    def hold(self, session):
        """Returns the future of a call that runs until the gate opens."""
        count = len(self.gate.started)
        future = submit(session, HOLD)
        eventually(lambda: len(self.gate.started) > count)
        return future

    @property
    def stats(self):
        return self.peer.stats()["functions"]["mix"]


def call(session, number):
    return int(session(torch.tensor(number)))


def submit(session, number, *payload):
    return session.submit(torch.tensor(number), *payload)


class Counter:
    """Serves "count", which streams `(index, filler)` up to a limit, unless it fails on the way.

    `made` counts the items of each tag, and `ends` has the tag of each stream that was cleaned up.
    """

    def __init__(self, peer, form="plain"):
        self.peer, self.made, self.ends = peer, {}, []
        self.gate = Gate()
        tags = {}

        def item(terms, index):
            if index == terms.get("fail_at"):
                raise ValueError("refused")
            self.made[terms["tag"]] = index + 1
            if index == terms.get("unsendable_at"):
                return index, threading.Lock()
            return index, bytes([index % 256]) * terms.get("size", 0)

        def plain(terms):
            try:
                for index in range(terms["limit"]):
                    if index == terms.get("hold_at"):
                        self.gate.hold()
                    yield item(terms, index)
            finally:
                self.ends.append(terms["tag"])

        async def awaiting(terms):
            try:
                for index in range(terms["limit"]):
                    if index == terms.get("hold_at"):
                        await asyncio.to_thread(self.gate.hold)
                    yield item(terms, index)
            finally:
                await asyncio.sleep(0)
                self.ends.append(terms["tag"])

        def start(terms):
            rows = [dict(zip(terms, row, strict=True)) for row in zip(*terms.values(), strict=True)]
            tags.update(zip(oxcart.context().slots, terms["tag"], strict=True))
            return oxcart.Each(rows), torch.zeros(len(rows), dtype=torch.long)

        def step(state):
            rows, at = state
            items, done = oxcart.Each(), []
            for terms, index in zip(rows, at.tolist(), strict=True):
                if index == terms.get("hold_at"):
                    self.gate.hold()
                try:
                    items.append(item(terms, index))
                except ValueError as error:
                    items.append(error)
                done.append(index + 1 >= terms["limit"])
            return (rows, at + 1), items, done

        async def awaiting_step(state):
            await asyncio.sleep(0)
            return step(state)

        def on_close(slots, reason):
            self.ends.extend(map(tags.pop, slots))

        if "steps" in form:
            steps = oxcart.Steps(
                start, awaiting_step if "async" in form else step, on_close=on_close
            )
            serve_as(form, peer, "count", steps, oxcart.Batching(8, values="each"))
        else:
            serve_as(form, peer, "count", awaiting if "async" in form else plain)

    def wait_for_ends(self, *tags):
        eventually(lambda: len(self.ends) >= len(tags) and self.stats["streams"] == 0)
        assert sorted(self.ends) == sorted(tags)

    @property
    def stats(self):
        return self.peer.stats()["functions"]["count"]


def count(remote, limit=10**9, tag="a", **terms):
    return remote.count.stream({"limit": limit, "tag": tag, **terms})


def indices(items):
    """Checks the filler of each."""
    found = []
    for index, filler in items:
        assert filler == bytes([index % 256]) * len(filler)
        found.append(index)
    return found


def define_both(peer):
    """For a server process."""
    mixer, counter = Mixer(peer, "batched workers"), Counter(peer)
    peer.define("echo", lambda: None)
    peer.define("holding", lambda: len(mixer.gate.started + counter.gate.started))
