"""Objects served as actors."""

import asyncio
import math
import time

import pytest
import torch
from support.compare import assert_same
from support.waiting import PROMPT, in_threads, results

import oxcart


class Base:
    def inherited(self):
        return "inherited"


class Account(Base):
    currency = "EUR"

    def __init__(self):
        self.balance = 0
        self.funded = asyncio.Event()

    def _add(self, amount):
        before = self.balance
        time.sleep(0.0002)  # Loses an update if another method runs meanwhile.
        self.balance = before + amount

    def deposit(self, amount):
        self._add(amount)
        self.funded.set()
        return self.balance

    async def deposit_later(self, amount):
        await asyncio.sleep(0)
        self._add(amount)

    @oxcart.batched(oxcart.Batching(4))
    def deposit_many(self, amounts):
        self._add(int(amounts.sum()))

    @oxcart.batched(oxcart.Batching(3, max_wait=math.inf))
    def shares(self, amounts):
        return amounts / amounts.sum()

    async def wait_for_funds(self):
        await self.funded.wait()
        return self.balance

    def audit(self):
        peer = oxcart.context().peer
        return peer.call(peer.name, "deposit", 0)

    @staticmethod
    def static(x):
        return x

    @classmethod
    def kind(cls):
        return cls.__name__

    @property
    def costly(self):
        raise AssertionError("exposing must not evaluate properties")


@pytest.fixture
def account(server):
    account = Account()
    server.expose(account)
    return account


def test_public_methods_are_defined(account, remote):
    assert remote.deposit(5) == account.balance == 5
    assert [remote.inherited(), remote.static(1), remote.kind()] == ["inherited", 1, "Account"]


@pytest.mark.parametrize("name", ["_add", "__init__", "balance", "currency", "costly"])
def test_nothing_else_is_defined(account, remote, name):
    with pytest.raises(oxcart.NoSuchFunction):
        remote[name]()


def test_methods_of_every_kind_run_one_at_a_time(account, remote):
    methods = [
        (remote.deposit, 1),
        (remote.deposit_later, 1),
        (remote.deposit_many, torch.ones(())),
    ]

    def pay(thread):
        method, amount = methods[thread % 3]
        for _ in range(50):
            method(amount)

    in_threads(6, pay)
    assert account.balance == 300


def test_calls_to_different_methods_start_in_the_order_sent(server, remote):
    class Log:
        def __init__(self):
            self.entries = []

        def write(self, entry):
            self.entries.append(entry)

        def last(self):
            return self.entries[-1]

    server.expose(Log())
    reads = []
    for entry in range(200):
        remote.write.submit(entry)
        reads.append(remote.last.submit())
    assert results(reads) == list(range(200))


def test_other_methods_run_while_an_async_one_awaits(account, server, remote):
    waiting = remote.wait_for_funds.submit()
    with pytest.raises(oxcart.Timeout):
        waiting.result(0.1)
    remote.deposit(7)
    assert waiting.result(PROMPT) == 7


def test_a_batched_method_gets_batches(account, remote):
    futures = [remote.shares.submit(torch.tensor(amount)) for amount in (1.0, 1.0, 2.0)]
    assert results(futures) == [0.25, 0.25, 0.5]


def test_a_batch_that_is_filling_delays_no_other_method(account, remote):
    filling = remote.shares.submit(torch.tensor(1.0))
    assert remote.deposit(1) == 1
    assert not filling.done()


def test_a_batched_method_is_still_a_plain_method_locally():
    assert_same(Account().shares(torch.ones(2)), torch.full((2,), 0.5))


def test_a_method_that_blocks_on_its_own_actor_raises_at_once(account, remote):
    error = remote.audit.submit().exception(PROMPT)
    assert type(error) is oxcart.RemoteError
    assert "worker" in error.message


def test_a_busy_actor_delays_no_other_function(server, remote, gate):
    class Sleeper:
        def sleep(self):
            return gate.hold()

    server.expose(Sleeper())
    server.expose(Base())
    sleeping = remote.sleep.submit()
    assert remote.inherited() == "inherited"
    assert not sleeping.done()


def test_a_clash_of_names_exposes_nothing(server):
    server.define("kind", lambda: None)
    with pytest.raises(ValueError, match="kind"):
        server.expose(Account())
    assert list(server.stats()["functions"]) == ["kind"]


def test_a_module_offers_its_own_methods_and_its_state(server):
    server.expose(torch.nn.ReLU())
    offered = set(server.stats()["functions"])
    assert offered == {"forward", "extra_repr", "state_dict", "load_state_dict"}


@pytest.mark.parametrize("obj", [None, math, Account], ids=["none", "module", "class"])
def test_what_has_no_methods_to_serve_is_refused(server, obj):
    with pytest.raises((TypeError, ValueError), match="expose"):
        server.expose(obj)
