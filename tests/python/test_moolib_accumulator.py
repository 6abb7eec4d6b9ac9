"""The moolib layer's Accumulator."""

from unittest import mock

import pytest
import torch
from support.moolib import Cluster
from support.processes import is_in_shared_memory
from support.waiting import eventually

from oxcart import moolib
from oxcart.moolib import _leadership, _log


class Learner:
    """One weight and one buffer. Its `update` exchanges state, and takes no step."""

    def __init__(self, group, weight=0.0, version=0, name="model"):
        self.weight = torch.nn.Parameter(torch.tensor(weight))
        self.buffer = torch.tensor(weight)
        self.accumulator = moolib.Accumulator(
            name=name, parameters=iter([self.weight]), buffers=[self.buffer], group=group
        )
        self.accumulator.set_model_version(version)
        self.state, self.answers = {"from": torch.tensor(weight)}, True

    def update(self):
        self.accumulator.update()
        if self.answers and self.accumulator.wants_state():
            assert self.accumulator.is_leader()
            self.accumulator.set_state(self.state)
        if self.accumulator.has_new_state():
            assert not self.accumulator.is_leader()
            self.state = self.accumulator.state()

    def reduce(self, gradient, samples=1):
        self.weight.grad = torch.tensor(gradient)
        self.accumulator.reduce_gradients(samples)

    def take(self):
        gradient = self.weight.grad.item()
        self.accumulator.zero_gradients()
        return gradient


def wait_for(cluster, method):
    cluster.poll_until(lambda: all(getattr(each.accumulator, method)() for each in cluster.others))


def learners(names, **options):
    cluster = Cluster()
    groups = [cluster.join(name) for name in names]
    cluster.settle()
    cluster.others = [Learner(group, **options) for group in groups]
    wait_for(cluster, "wants_gradients")
    return cluster, *cluster.others


def test_the_highest_version_leads_and_the_others_get_its_model():
    cluster = Cluster()
    groups = [cluster.join(name, order) for name, order in [("a", 0), ("b", 1), ("c", -1)]]
    cluster.settle()
    cluster.others = a, b, c = [
        Learner(*each) for each in zip(groups, [1.0, 2.0, 3.0], [5, 5, 4], strict=True)
    ]
    assert (a.accumulator.get_leader(), a.accumulator.connected()) == ("", False)
    assert a.weight.grad == 0
    with pytest.raises(RuntimeError, match="wants_gradients"):
        a.accumulator.skip_gradients()
    with pytest.raises(RuntimeError, match="no state"):
        a.accumulator.state()

    b.answers = False
    wait_for(cluster, "get_leader")
    assert b.accumulator.wants_state() and b.accumulator.connected()
    assert not (c.accumulator.connected() or c.accumulator.wants_gradients())
    b.answers = True
    wait_for(cluster, "connected")
    assert not b.accumulator.wants_state()
    for each in a, b, c:
        assert (each.accumulator.get_leader(), each.accumulator.model_version()) == ("b", 5)
        assert (each.weight, each.buffer, each.state) == (2, 2, {"from": 2})


def test_the_gradient_is_the_mean_of_the_calls_whatever_their_batch_sizes():
    cluster, a, b, c = learners("abc")
    for each in a, b, c:
        each.accumulator.set_virtual_batch_size(10)
    a.reduce(1.0, samples=1)
    assert a.weight.grad == 0 and a.accumulator.wants_gradients()
    a.reduce(2.0, samples=1)
    b.reduce(9.0, samples=8)
    c.weight.grad = torch.tensor(100.0)
    for _ in range(20):
        cluster.update()
    assert not a.accumulator.has_gradients()  # It waits for c.
    c.accumulator.skip_gradients()
    assert c.weight.grad == 100

    def skip_until_delivered():
        for each in b, c:
            if each.accumulator.wants_gradients():
                each.accumulator.skip_gradients()
        return all(each.accumulator.has_gradients() for each in (a, b, c))

    cluster.poll_until(skip_until_delivered)
    stats = a.accumulator.get_gradient_stats()
    assert stats == c.accumulator.get_gradient_stats()
    assert stats.pop("num_skipped") >= 1
    assert stats == {"num_gradients": 3, "batch_size": 10}
    assert not a.accumulator.wants_gradients()
    assert [each.accumulator.model_version() for each in (a, b, c)] == [1, 1, 1]
    assert [each.take() for each in (a, b, c)] == [4, 4, 4]
    assert a.weight.grad == 0 and a.accumulator.wants_gradients()


def test_a_lone_peer_with_no_group_needs_two_updates_and_may_have_no_gradient():
    cluster, alone = Cluster(), Learner(None)
    alone.accumulator.connect(cluster.address)
    cluster.others = [alone]
    wait_for(cluster, "connected")
    for gradient in 3.0, None:
        alone.weight.grad = gradient and torch.tensor(gradient)
        alone.accumulator.reduce_gradients(1)
        alone.weight.grad = None
        alone.update()
        assert not (alone.accumulator.has_gradients() or alone.accumulator.wants_gradients())
        alone.update()
        assert alone.take() == (gradient or 0)
    assert alone.accumulator.model_version() == 2


def test_parallel_gradients_arrive_in_one_order():
    cluster, a, b = learners("ab")
    for each in a, b:
        each.accumulator.set_parallel_gradients(2)
    for each, gradients in (a, [1.0, 10.0]), (b, [3.0, 30.0]):
        for gradient in gradients:
            each.reduce(gradient)
    for expected in 2, 20:
        wait_for(cluster, "has_gradients")
        assert a.take() == b.take() == expected


def test_a_failed_reduction_is_logged_once_and_forces_a_new_epoch(monkeypatch):
    monkeypatch.setattr(_log, "_logger", logger := mock.Mock())
    cluster, a, b = learners("ab")
    groups = cluster.groups.values()
    (before,) = {group.sync_id() for group in groups}
    a.accumulator.set_parallel_gradients(2)
    for each in a, b:
        each.reduce(1.0)
    cluster.poll_until(lambda: all(group.sync_id() not in (0, before) for group in groups))
    assert 1 <= logger.error.call_count <= 2  # The new epoch may overtake the news to one of them.
    assert "parallel gradients" in logger.error.call_args.args[0]
    a.accumulator.set_parallel_gradients(1)
    wait_for(cluster, "wants_gradients")
    assert a.accumulator.model_version() == b.accumulator.model_version() == 0


def test_two_accumulators_share_a_group():
    cluster, a, b = learners("ab")
    cluster.others += [Learner(group, name="critic") for group in cluster.groups.values()]
    wait_for(cluster, "wants_gradients")
    for each, gradient in zip(cluster.others, [1.0, 3.0, 10.0, 30.0], strict=True):
        each.reduce(gradient)
    wait_for(cluster, "has_gradients")
    assert [each.take() for each in (a, b, *cluster.others[2:])] == [2, 2, 20, 20]


def test_a_step_that_an_epoch_change_drops_is_not_counted():
    cluster, a = learners("a", weight=1.0, version=3)
    a.reduce(5.0)
    wait_for(cluster, "has_gradients")
    assert a.accumulator.model_version() == 4
    cluster.others.append(joiner := Learner(cluster.join("b")))
    wait_for(cluster, "wants_gradients")
    assert (a.accumulator.has_gradients(), a.weight.grad) == (False, 0)
    assert a.accumulator.model_version() == joiner.accumulator.model_version() == 3
    assert joiner.weight == 1


def test_the_leader_broadcasts_buffers_and_its_model_at_equal_versions(monkeypatch):
    cluster, a, b = learners("ab")
    monkeypatch.setattr(_leadership, "_SEND_BUFFERS_EVERY", 0)
    b.buffer.fill_(7)
    cluster.poll_until(lambda: a.buffer == 7)

    a.reduce(1.0)
    b.reduce(1.0)
    wait_for(cluster, "has_gradients")
    a.take()
    monkeypatch.setattr(_leadership, "_SEND_MODEL_EVERY", 0)
    b.state, b.answers = "before its step", False
    b.accumulator.set_state(b.state)
    eventually(lambda: a.accumulator._leadership._models)
    a.update()
    assert a.state != b.state
    b.take()
    b.accumulator.set_state("after its step")
    cluster.poll_until(lambda: a.state == "after its step")


def test_a_model_that_differs_from_the_leaders_is_an_error():
    cluster = Cluster()
    odd = moolib.Accumulator("model", [torch.zeros(2)], [torch.zeros(())], cluster.join("a"))
    leader = Learner(cluster.join("b"))
    cluster.settle()
    cluster.others = [odd, leader]
    with pytest.raises(RuntimeError, match=r"parameters has the shape \[2\]"):
        cluster.poll_until(odd.connected)


def test_a_joiners_optimizer_state_is_its_own_and_keeps_its_layout():
    cluster = Cluster()
    groups = [cluster.join(name) for name in "ab"]
    cluster.settle()
    cluster.others = joiner, leader = [Learner(group) for group in groups]
    moment = torch.randn(64, 64, 4, 4)
    leader.state = [moment, moment.to(memory_format=torch.channels_last)]
    wait_for(cluster, "connected")
    for got, sent in zip(joiner.state, leader.state, strict=True):
        assert got.equal(sent) and got.stride() == sent.stride() and not is_in_shared_memory(got)


@pytest.mark.parametrize(("dtype", "gradient"), [(torch.half, 2.0**15), (torch.bfloat16, 1.0)])
def test_narrow_gradients_are_summed_in_float32(dtype, gradient):
    cluster, weight = Cluster(), torch.nn.Parameter(torch.zeros((), dtype=dtype))
    accumulator = moolib.Accumulator("model", [weight], [], cluster.join("alone"))
    accumulator.set_virtual_batch_size(512)
    cluster.others = [accumulator]
    cluster.poll_until(accumulator.wants_gradients)
    for _ in range(512):
        weight.grad.fill_(gradient)
        accumulator.reduce_gradients(1)
    cluster.poll_until(accumulator.has_gradients)
    assert weight.grad == gradient


def test_gradients_may_be_reduced_under_inference_mode():
    cluster, *pair = learners("ab")
    for each, gradient in zip(pair, [1.0, 3.0], strict=True):
        each.weight.grad = torch.tensor(gradient)
        with torch.inference_mode():
            each.accumulator.reduce_gradients(1)
    wait_for(cluster, "has_gradients")
    assert [each.take() for each in pair] == [2, 2]
