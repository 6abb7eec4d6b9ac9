"""Calls that bring several rows (mode="cat"), and filler rows (sizes)."""

import math
import random

import numpy as np
import pytest
import torch
from support.compare import assert_same
from support.waiting import results

import oxcart

t = torch.tensor


def numbered_rows(*counts):
    return list(torch.arange(sum(counts) * 2).view(-1, 2).split(counts))


def test_calls_are_joined_on_their_first_dim(serve_model):
    model = serve_model(lambda x: x.sum(1), mode="cat")
    calls = numbered_rows(3, 1, 2)
    assert_same(results(model.submit_together(*calls)), [x.sum(1) for x in calls])
    assert_same(model.batches, [torch.cat(calls)])
    [context] = model.contexts
    assert (context.callers, context.rows, context.rows_per_call) == (["client"] * 3, 6, [3, 1, 2])


def test_max_size_counts_rows(serve_model):
    model = serve_model(max_size=32, mode="cat")
    calls = numbered_rows(20, 20, 40)
    assert_same(results(model.submit_together(*calls)), calls)
    assert max(map(len, model.batches)) <= 32
    assert_same(torch.cat(model.batches), torch.cat(calls))


def test_a_call_that_fits_in_a_batch_is_not_split(serve_model):
    model = serve_model(mode="cat")
    results(model.submit_together(*numbered_rows(5, 5, 5)))
    assert [context.rows_per_call for context in model.contexts] == [[5], [5], [5]]


def test_calls_are_split_when_only_full_batches_may_run(serve_model):
    model = serve_model(mode="cat", max_wait=math.inf)
    calls = numbered_rows(5, 5, 6)
    assert_same(results([model.remote.submit(x) for x in calls]), calls)
    assert [context.rows_per_call for context in model.contexts] == [[5, 3], [2, 6]]


def test_the_reply_to_a_split_call_is_joined_leaf_by_leaf(serve_model):
    def describe(x):
        return {"x": x, "array": x.numpy(), "sparse": x.to_sparse(), "note": ("v1", None)}

    [x] = numbered_rows(30)
    assert_same(serve_model(describe, mode="cat").remote(x), describe(x))


def test_a_split_call_fails_if_any_part_does(serve_model):
    def reject_twenty(x):
        if (x == 20).any():
            raise ValueError("twenty")
        return x

    model = serve_model(reject_twenty, mode="cat")
    with pytest.raises(oxcart.RemoteError, match="twenty"):
        model.remote(torch.arange(40))
    assert_same(model.remote(torch.arange(20)), torch.arange(20))


def test_parts_of_a_reply_that_cannot_be_joined_are_an_error(serve_model):
    model = serve_model(lambda x: {"scores": torch.zeros(len(x), len(x))}, mode="cat")
    with pytest.raises(oxcart.BatchError, match="scores"):
        model.remote(torch.zeros(11))


def test_a_call_may_bring_no_rows(serve_model):
    model = serve_model(lambda x: x.sum(1), mode="cat")
    calls = numbered_rows(2, 0, 3)
    assert_same(results(model.submit_together(*calls)), [x.sum(1) for x in calls])
    assert_same(model.remote(calls[1]), calls[1].sum(1))


def test_calls_that_differ_past_the_first_dim_are_kept_apart(serve_model):
    model = serve_model(mode="cat")
    calls = [np.zeros((2, 3)), np.zeros((2, 4)), np.ones((1, 3))]
    assert_same(results(model.submit_together(*calls)), calls)
    assert [batch.shape for batch in model.batches] == [(3, 3), (2, 4)]


@pytest.mark.parametrize("odd", [torch.zeros(3), t(0.0)], ids=["other-rows", "no-dims"])
def test_a_call_whose_leaves_disagree_on_its_rows_is_refused(serve_model, odd):
    model = serve_model(mode="cat")
    with pytest.raises(oxcart.BatchError, match=r"x\.odd"):
        model.remote({"a": torch.zeros(2), "odd": odd})
    assert model.batches == []


@pytest.mark.parametrize("seed", range(5))
def test_random_row_counts_come_back_whole_and_in_order(server, remote, seed):
    rng = random.Random(seed)
    max_size = rng.randint(1, 16)
    batching = oxcart.Batching(max_size, mode="cat", max_wait=rng.choice([None, 0.001]))
    server.define("f", lambda x: (-x, torch.full((len(x),), len(x))), batch=batching, workers=3)
    calls = numbered_rows(*(rng.randint(1, 40) for _ in range(100)))
    negated, batch_sizes = zip(*results([remote.f.submit(x) for x in calls]), strict=True)
    assert_same(list(negated), [-x for x in calls])
    assert torch.cat(batch_sizes).max() <= max_size


@pytest.mark.parametrize(("calls", "size"), [(1, 2), (2, 2), (3, 4), (5, 8), (8, 8)])
def test_fillers_repeat_the_last_row_up_to_the_next_size(serve_model, calls, size):
    model = serve_model(sizes=(2, 4, 8))
    assert results(model.submit_together(*torch.arange(calls))) == list(range(calls))
    assert_same(model.batches, [torch.arange(size).clamp(max=calls - 1)])
    assert model.contexts[0].rows == calls


def test_fillers_follow_the_last_row_of_joined_calls(serve_model):
    model = serve_model(mode="cat", sizes=(8,))
    calls = [t([1, 2]), t([3, 4, 5])]
    assert_same(results(model.submit_together(*calls)), calls)
    assert_same(model.batches, [t([1, 2, 3, 4, 5, 5, 5, 5])])
    assert model.contexts[0].rows_per_call == [2, 3]


def test_fillers_reach_every_array_but_no_each(serve_model):
    model = serve_model(sizes=(4, 8), values={"x.tag": "each", "x.id": "stack"})
    calls = [{"sparse": t([0, i]).to_sparse(), "tag": str(i), "id": i} for i in (1, 2, 3)]
    assert [reply["tag"] for reply in results(model.submit_together(*calls))] == ["1", "2", "3"]
    sparse = t([[0, 1], [0, 2], [0, 3], [0, 3]]).to_sparse()
    expected = {"sparse": sparse, "tag": oxcart.Each(["1", "2", "3"]), "id": t([1, 2, 3, 3])}
    assert_same(model.batches, [expected])


def test_a_split_call_whose_parts_give_different_plain_values_fails(serve_model):
    model = serve_model(lambda x: {"total": int(x.sum())}, max_size=4, mode="cat")
    with pytest.raises(oxcart.BatchError, match=r"split over 2 batches.*'total'.*4.*2$"):
        model.remote(torch.ones(6))
