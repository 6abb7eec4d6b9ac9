"""Trees cross every transport unchanged, and belong to whoever holds them."""

import gc
import random

import numpy as np
import pytest
import torch
from support.compare import assert_same
from support.corpus import CORPUS
from support.processes import MIB
from support.random_trees import random_tree
from support.waiting import PATIENCE, results

SIZES = pytest.mark.parametrize("size", [16, MIB], ids=["small", "large"])


@pytest.mark.parametrize("case", CORPUS)
def test_awkward_tree_arrives_intact(shared_link, case):
    # Each direction is checked apart: an echo would hide a fault that undoes itself.
    shared_link.server.check(case, CORPUS[case]())
    assert_same(shared_link.server.make(case), CORPUS[case]())


@pytest.mark.parametrize("seed", range(5))
def test_random_trees_come_back_intact(shared_link, seed):
    rng = random.Random(seed)
    trees = [random_tree(rng) for _ in range(40)] * 2  # A link remembers structures.
    assert_same(results([shared_link.server.echo.submit(tree) for tree in trees]), trees)


def test_trees_that_differ_only_slightly_are_not_confused(shared_link):
    x = torch.zeros(2)
    trees = [{"a": x, "b": 1}, {"b": 1, "a": x}, {"a": x, "b": True}, {"a": x.int(), "b": 1}]
    trees += [{1: x}, {True: x}, {1.0: x}, {0.0: x}, {-0.0: x}, [x], (x,), [x.numpy()], [x[None]]]
    for tree in trees * 2:
        assert_same(shared_link.server.echo(tree), tree)


def test_a_link_carries_any_number_of_distinct_structures(shared_link):
    trees = [{f"key{index}": index} for index in range(10_000)]
    trees += trees[::100]
    assert results([shared_link.server.echo.submit(tree) for tree in trees]) == trees


@pytest.mark.parametrize("make", [torch.zeros, np.zeros])
def test_only_the_elements_of_a_view_travel(shared_link, make):
    whole = make((1000, 1000))
    before = shared_link.client.stats()["bytes_sent"]
    shared_link.server.echo([whole[5], whole[:, 5]])
    payload = 2 * whole[5].nbytes
    assert payload <= shared_link.client.stats()["bytes_sent"] - before < payload + 4096


@pytest.mark.parametrize("make", [torch.ones, np.ones])
@pytest.mark.parametrize("size", [16, 1 << 18, 1 << 23])
def test_the_sender_may_overwrite_what_it_has_submitted(link, make, size):
    x = make(size)
    futures = [link.server.keep.submit(half) for half in (x[: size // 2], x[size // 2 :])]
    x[:] = 0
    results(futures)
    assert_same(link.server.kept(), [make(size // 2)] * 2)


@SIZES
def test_sending_leaves_a_tensor_where_it_was(shared_link, size):
    x = torch.ones(size)
    pointer = x.data_ptr()
    shared_link.server.echo.submit(x.chunk(2)).result(PATIENCE)
    assert x.data_ptr() == pointer
    assert not x.is_shared()


def test_small_tensors_are_aligned_and_own_their_memory(shared_link):
    sent = [torch.arange(size, dtype=torch.uint8) for size in range(1, 200)]
    received = shared_link.server.echo(sent)
    assert {tensor.data_ptr() % 64 for tensor in received} == {0}
    assert [tensor.untyped_storage().nbytes() for tensor in received] == list(range(1, 200))
    for tensor in received[::2]:
        tensor.zero_()
    assert_same(received[1::2], sent[1::2])


def test_containers_are_captured_on_submission(link):
    link.occupy()
    tag = {"items": [1, 2]}
    future = link.server.hold.submit(tag)
    tag["items"].clear()
    link.server.release()
    assert future.result(PATIENCE) == {"items": [1, 2]}


@SIZES
def test_writing_to_a_result_changes_nobody_elses_copy(link, size):
    link.server.keep(torch.ones(size))
    [first], [second] = link.server.kept(), link.server.kept()
    first.zero_()
    assert_same([second, *link.server.kept()], [torch.ones(size)] * 2)


@SIZES
def test_received_tensors_are_ordinary_tensors(shared_link, size):
    x = shared_link.server.echo(torch.ones(size))
    weight = torch.ones(size, requires_grad=True)
    (weight * x).sum().backward()
    assert_same(weight.grad, x)
    assert x.data_ptr() % x.element_size() == 0


@SIZES
def test_received_tensors_outlive_both_peers(link, size):
    received = [link.server.full(size, value) for value in range(4)]
    array = link.server.echo(np.arange(size))
    link.process.kill()
    link.client.close()
    for value, tensor in enumerate(received):
        assert_same(tensor.add_(1), torch.full((size,), value + 1, dtype=torch.uint8))
    assert_same(array, np.arange(size))


@pytest.mark.parametrize("enabled", [True, False])
def test_a_wide_tree_leaves_the_collector_as_it_was(server, client, enabled):
    server.define("is_collecting", lambda tree: gc.isenabled())
    (gc.enable if enabled else gc.disable)()
    try:
        assert client.call("server", "is_collecting", [torch.ones(1)] * 5000) is enabled
    finally:
        gc.enable()


def test_a_wide_tree_is_built_without_collecting_again_and_again(server, client):
    def collections():
        return sum(generation["collections"] for generation in gc.get_stats())

    server.define("collections", lambda tree: collections())
    tree = [torch.ones(1)] * (20 * gc.get_threshold()[0])
    before = collections()
    assert client.call("server", "collections", tree) - before <= 3
