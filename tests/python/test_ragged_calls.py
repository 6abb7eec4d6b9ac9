"""Padding in batched functions and in the Batcher."""

import itertools
import math
import random

import numpy as np
import pytest
import torch
from support.compare import assert_same
from support.ragged import padded_plainly, parts, random_items
from support.waiting import PROMPT, in_threads, results

import oxcart
from oxcart import Batcher, BatchError, Pad, Padded

t = torch.tensor


def tokens(*lengths):
    return [torch.arange(1, n + 1) for n in lengths]


def shapes(model):
    return [tuple(batch.data.shape) for batch in model.batches]


def test_calls_of_different_lengths_share_a_batch_and_get_their_own_back(serve_model):
    model = serve_model(pad={"x": Pad()})
    calls = [torch.ones(3, 2), torch.full((5, 2), 2.0)]
    assert_same(results(model.submit_together(*calls)), calls)
    [batch] = model.batches
    assert_same(batch, oxcart.pad(calls))


@pytest.mark.parametrize("seed", range(30))
def test_random_calls_come_back_whole(serve_model, seed):
    rng = random.Random(seed)
    calls, dims = random_items(rng)
    side, step = rng.choice(["left", "right"]), rng.choice([1, 4])
    model = serve_model(pad={"x": Pad(dims, 1, step, side=side)})
    assert_same(results(model.submit_together(*calls)), calls)
    assert_same(parts(model.batches[0]), padded_plainly(calls, dims, 1, side, 0, step))


def test_each_leaf_has_its_own_value_and_the_answer_ignores_the_company(server, remote):
    batches = []
    pads = {"obs.tokens": Pad(), "labels": Pad(value=-100)}

    @server.define("total", batch=oxcart.Batching(2, max_wait=math.inf, pad=pads))
    def total(obs, labels):
        batches.append((obs["tokens"].data, labels.data))
        return (obs["tokens"].data * obs["tokens"].mask).sum(1)

    short = remote.total.submit({"tokens": t([7, 8])}, t([1]))
    assert remote.total(labels=t([1, 2]), obs={"tokens": t([1, 2, 3, 4])}) == 10
    assert short.result() == 15
    assert_same(batches, [(t([[7, 8, 0, 0], [1, 2, 3, 4]]), t([[1, -100], [1, 2]]))])


def test_only_a_padded_is_trimmed_and_only_on_its_ragged_dims(serve_model):
    def embed(x):
        wide = x.data[..., None].expand(-1, -1, 3)
        return {"own": x.like(wide), "whole": x.data, "each": oxcart.Each(x.unpad())}

    replies = results(serve_model(embed, pad=Pad()).submit_together(*tokens(1, 3)))
    assert_same(replies[0], {"own": t([[1, 1, 1]]), "whole": t([1, 0, 0]), "each": t([1])})


def test_a_handler_may_return_lengths_of_its_own(serve_model):
    model = serve_model(lambda x: oxcart.pad(tokens(*x.tolist()), batch_first=False))
    assert_same(results(model.submit_together(t(2), t(0), t(3))), tokens(2, 0, 3))


def test_lists_and_arrays_are_padded_like_tensors(serve_model):
    model = serve_model(pad={"x": Pad()})
    calls = [[1, 2], np.array([1]), t([1, 2, 3]), [], (1,)]
    assert_same(results(model.submit_together(*calls)), tokens(2, 1, 3, 0, 1))
    assert shapes(model) == [(5, 3)]


def test_calls_that_differ_in_more_than_their_ragged_dims_are_kept_apart(serve_model):
    model = serve_model(pad=Pad())
    calls = [torch.ones(1, 2), torch.ones(2, 3), torch.ones(3, 2), torch.ones(1, 2).long()]
    assert_same(results(model.submit_together(*calls)), calls)
    assert shapes(model) == [(2, 3, 2), (1, 2, 3), (1, 1, 2)]


def test_joined_calls_are_padded_by_row_and_split_by_cost(serve_model):
    model = serve_model(max_size=4, mode="cat", pad=Pad(), max_cost=12)
    calls = [torch.rand(2, 2), torch.rand(1, 3), torch.rand(5, 6)]
    assert_same(results(model.submit_together(*calls)), calls)
    assert shapes(model) == [(3, 3), (2, 6), (2, 6), (1, 6)]
    assert_same(model.remote(torch.zeros(0, 2)), torch.zeros(0, 2))


def test_fillers_repeat_the_last_row_and_its_mask(serve_model):
    model = serve_model(max_size=4, pad=Pad(multiple_of=4), sizes=(4,))
    assert_same(results(model.submit_together(*tokens(3, 1))), tokens(3, 1))
    assert_same(model.batches, [oxcart.pad(tokens(3, 1, 1, 1), multiple_of=4)])


def test_similar_lengths_go_together(serve_model):
    model = serve_model(max_size=3, pad=Pad())
    calls = tokens(50, 2, 20, 51, 3, 21, 52, 1, 19)
    assert_same(results(model.submit_together(*calls)), calls)
    assert [batch.lengths.tolist() for batch in model.batches] == [
        [50, 51, 52],
        [2, 3, 1],
        [20, 21, 19],
    ]


def test_an_odd_length_is_not_starved(serve_model):
    model = serve_model(max_size=2, pad=Pad())
    results(model.submit_together(*tokens(1, 1, 500, *[1] * 20)))
    assert shapes(model)[1] == (2, 500)


def test_max_cost_closes_a_batch_that_max_size_would_not(serve_model):
    model = serve_model(max_size=100, max_wait=math.inf, pad=Pad(), max_cost=30)
    futures = [model.remote.submit(call) for call in tokens(10, 9, 8)]
    assert_same(results(futures), tokens(10, 9, 8))
    assert model.stats["closed_by"]["max_cost"] == 1


@pytest.mark.parametrize("sizes", [None, (1, 2, 8)])
def test_no_batch_of_many_callers_passes_max_cost(serve_model, sizes):
    model = serve_model(pad=Pad(multiple_of=2), max_cost=40, sizes=sizes)

    def converse(thread):
        rng = random.Random(thread)
        for call in tokens(*(rng.randrange(41) for _ in range(60))):
            assert_same(model.remote(call), call)

    in_threads(8, converse)
    assert max(math.prod(shape) for shape in shapes(model)) == 40


@pytest.mark.parametrize(
    ("options", "call", "message"),
    [
        ({"max_cost": 8}, torch.ones(9), "9 padded positions.*max_cost is 8"),
        ({"max_cost": 20, "sizes": (4, 8)}, torch.ones(6), "6 padded.*4 rows.*max_cost is 20"),
        ({"pad": {"x": Pad(length=4)}}, torch.ones(5), "'x'.*size 5.*length is only 4"),
        ({"pad": {"x": Pad(value=-1)}}, torch.ones(1).byte(), "'x'.*-1.*uint8"),
        ({}, t(1.0), r"'x'.*lacks the dims \(0,\)"),
        ({}, torch.ones(2).to_sparse(), "'x'.*dense"),
    ],
)
def test_a_call_that_cannot_be_padded_fails_alone(serve_model, options, call, message):
    model = serve_model(**{"pad": {"x": Pad()}, **options})
    with pytest.raises(BatchError, match=message) as error:
        model.remote(call)
    assert error.value.may_have_run is False
    assert_same(model.remote(torch.ones(2)), torch.ones(2))


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda x: Padded(x.data, x.mask, x.sizes + 1), "item 1 has size 4"),
        (lambda x: Padded(x.data[:1], x.mask[:1], x.sizes[:1]), "2 rows, but got 1"),
        (lambda x: Padded(x.data, x.mask, x.sizes, dims=(1,)), "dims has 1"),
    ],
)
def test_a_padded_result_that_does_not_add_up_is_named(serve_model, spoil, message):
    model = serve_model(lambda x: {"out": spoil(x)}, pad=Pad())
    for future in model.submit_together(*tokens(1, 3)):
        with pytest.raises(BatchError, match=f"'out'.*{message}"):
            future.result(PROMPT)


def test_stats_show_the_share_of_padding(serve_model):
    model = serve_model(max_size=2, max_wait=math.inf, pad=Pad())
    assert model.stats["padding_share"] == 0
    results([model.remote.submit(call) for call in tokens(1, 5, 3, 3)])
    assert model.stats["padding_share"] == 4 / 16


@pytest.mark.parametrize(
    ("options", "error", "cause"),
    [
        ({"max_cost": 8}, ValueError, "needs pad"),
        ({"pad": Pad(), "max_cost": 0}, ValueError, "max_cost"),
        ({"pad": {"typo": Pad()}}, ValueError, "typo"),
        ({"pad": {"x": 0}}, TypeError, "Pad"),
    ],
)
def test_bad_options_are_reported_at_setup(server, options, error, cause):
    with pytest.raises(error, match=cause):
        server.define("f", lambda x: x, batch=oxcart.Batching(8, **options))


@pytest.mark.parametrize("seed", range(40))
def test_a_batcher_pads_what_it_stacks(seed):
    rng = random.Random(seed)
    items, dims = random_items(rng)
    dim = rng.randrange(items[0].dim() + 1)
    batcher = Batcher(len(items) + seed % 2, dim=dim, pad={"x": Pad(dims, 1)})
    for index, item in enumerate(items):
        batcher.stack({"x": (copy := item.clone()), "id": t(index).expand(item.dim() * [1])})
        copy.zero_()
    batcher.flush()
    assert_same(parts(batcher.get(0)["x"]), padded_plainly(items, dims, 1, batch_dim=dim))


def test_a_batcher_pads_joined_rows_for_each_batch_anew():
    batcher = Batcher(3, pad=Pad())
    first, second, third = torch.rand(2, 4), torch.rand(2, 1), torch.rand(2, 2)
    for item in (first, second, third):
        batcher.cat(item)
    assert_same(batcher.get(0), oxcart.pad([*first, second[0]]))
    assert_same(batcher.get(0), oxcart.pad([second[1], *third]))


@pytest.mark.parametrize(
    ("odd", "message"),
    [
        ({"x": torch.ones(2, 4)}, r"item 1 .*'x'.*\(1, 3\).*\(2, 4\)"),
        ({"x": torch.ones(2, 3).long()}, "'x'.*float32.*int64"),
        ({"x": torch.ones(5, 3)}, "'x'.*size 5.*length is only 4"),
        ({"y": torch.ones(2, 3)}, "pad names 'x'"),
    ],
)
def test_a_misfit_leaves_a_batchers_batch_as_it_was(odd, message):
    batcher, items = Batcher(2, pad={"x": Pad(length=4)}), [torch.ones(1, 3), torch.ones(2, 3)]
    batcher.stack({"x": items[0]})
    with pytest.raises(BatchError, match=message):
        batcher.stack(odd)
    batcher.stack({"x": items[1]})
    assert_same(batcher.get(0), {"x": oxcart.pad(items, length=4)})


def test_collected_items_are_padded(server, remote):
    batcher = Batcher(2, capacity=1, pad={"ids": Pad()})
    server.collect("add", batcher)
    remote.add({"ids": [1, 2]})
    remote.add({"ids": t([1])})
    assert_same(batcher.get(0), {"ids": oxcart.pad(tokens(2, 1))})


@pytest.mark.parametrize("pad", [Pad(), {"x": Pad()}], ids=["lone", "above"])
def test_lists_below_a_path_are_padded_too(serve_model, pad):
    model = serve_model(pad=pad)
    replies = results(
        model.submit_together({"ids": [1, 2], "at": (0, 0)}, {"ids": [3], "at": (0, 0)})
    )
    assert_same(replies, [{"ids": t([1, 2]), "at": (0, 0)}, {"ids": t([3]), "at": (0, 0)}])
    assert len(model.batches) == 1


def test_a_misspelt_path_is_named_with_the_leaves_that_there_are(server, remote):
    def define(name, path):
        batching = oxcart.Batching(2, pad={path: Pad()})
        server.define(name, lambda obs=None, **others: 1, batch=batching)

    define("nested", "obs.tokns")
    define("keyword", "tokns")
    obs = {"tokens": list(range(100)), "mask": t([1])}
    with pytest.raises(
        BatchError, match=r"'obs\.tokns'.* has 'obs\.tokens', 'obs\.mask'$"
    ) as error:
        remote.nested(obs)
    assert error.value.may_have_run is False
    with pytest.raises(BatchError, match=r"'tokns'.* has 'tokens', 'mask', 'obs'$"):
        remote.keyword(**obs)
    with pytest.raises(BatchError, match=r"'tokns'.* has 'tokens', 'mask'$"):
        Batcher(2, pad={"tokns": Pad()}).stack(obs)


def test_a_path_may_lead_into_none_or_a_parameter_that_is_left_out(server, remote):
    pads = {"obs.tokens": Pad(), "extra.ids": Pad(), "rest.0": Pad(), "obs.a.b": Pad()}
    server.define("f", lambda obs, extra=(), *rest: 1, batch=oxcart.Batching(2, pad=pads))
    assert remote.f(None) == remote.f({"tokens": None, "a.b": t([1])}) == 1


@pytest.mark.parametrize("pad", [Pad(dims=1), {"x": Pad(dims=1)}])
def test_dims_that_no_covered_array_has_are_refused(serve_model, pad):
    model = serve_model(mode="cat", pad=pad)
    with pytest.raises(BatchError, match=r"'x\.ids'.*lacks the dims.*without the joined dim"):
        model.remote({"ids": torch.ones(2, 5), "label": torch.ones(2)})
    assert model.remote({"ids": torch.ones(2, 5), "image": torch.ones(2, 3, 4)})


def test_lists_keep_their_numbers(serve_model):
    model = serve_model(pad=Pad())
    assert model.remote([1800000060.25, 1]).tolist() == [1800000060.25, 1]
    assert_same(model.remote(list(np.arange(2, dtype="f4"))), t([0.0, 1.0]))
    for numbers in ([2**53 + 1, 0.5], [1, 2**64]):
        with pytest.raises(BatchError, match=r"'x'.*exactly"):
            model.remote(numbers)


@pytest.mark.parametrize(
    "items",
    [
        ([], [1, 2], [1800000060.25]),
        ([], [True], [True, False]),
        ([True], [2, 3], [1j]),
        (torch.tensor([0.5]), [0.1, 1], []),
        (np.ones(2, np.int32), [7], []),
    ],
)
def test_a_batcher_gives_lists_the_dtype_that_pad_does(items):
    for ordered in itertools.permutations(items):
        batcher = Batcher(len(items), pad=Pad())
        for item in ordered:
            batcher.stack(item)
        assert_same(batcher.get(0), oxcart.pad(ordered))


@pytest.mark.parametrize(
    "items",
    [
        ([2**53 + 1], [0.5]),
        (torch.tensor([0.5]), [1800000060.25]),
        (torch.tensor([1]), [0.5]),
        (np.ones(1, np.uint64), [-1]),
    ],
)
def test_a_batcher_changes_no_number_of_a_list(items):
    for first, second in itertools.permutations(items):
        batcher = Batcher(2, pad=Pad())
        batcher.stack(first)
        with pytest.raises(BatchError, match="item 1 does not fit"):
            batcher.stack(second)
        batcher.stack(first)
        assert_same(batcher.get(0), oxcart.pad([first, first]))


def test_lists_that_are_padded_with_a_float_share_a_batch_as_floats(serve_model):
    model = serve_model(pad=Pad(value=-math.inf))
    calls = [], [1, 2], [0.5]
    assert [reply.tolist() for reply in results(model.submit_together(*calls))] == list(calls)
    assert shapes(model) == [(3, 2)]


def test_a_handler_may_return_its_unpadded_items(serve_model):
    calls = [t([1, 2]), t([3, 4])]  # As many as each is long.
    model = serve_model(lambda x: oxcart.Each(x.unpad()), pad=Pad())
    assert_same(results(model.submit_together(*calls)), calls)


def skewed(place):
    return tokens(*[10] * place, 100_000, *[10] * (31 - place))


def assert_mostly_real(batches):
    assert sum(len(batch.data) for batch in batches) == 32
    assert len(batches) <= 3
    for batch in batches:
        assert batch.data.numel() <= 8 * batch.lengths.sum()


@pytest.mark.parametrize("place", [0, 12, 31])
@pytest.mark.parametrize("max_wait", [None, math.inf])
def test_one_long_call_does_not_blow_up_a_batch(serve_model, place, max_wait):
    model, calls = serve_model(max_size=32, max_wait=max_wait, pad=Pad()), skewed(place)
    futures = list(map(model.remote.submit, calls)) if max_wait else model.submit_together(*calls)
    assert_same(results(futures), calls)
    assert_mostly_real(model.batches)


@pytest.mark.parametrize("place", [0, 12, 31])
def test_one_long_item_does_not_blow_up_a_batchers_batch(place):
    batcher = Batcher(32, pad=Pad())
    for item in skewed(place):
        batcher.stack(item)
    batcher.close()
    batches = list(batcher)
    assert_same([item for batch in batches for item in batch.unpad()], skewed(place))
    assert_mostly_real(batches)


def test_max_cost_takes_the_place_of_that_bound(serve_model):
    options = {"pad": Pad(), "max_cost": 32 * 100_000}
    model, batcher = serve_model(max_size=32, **options), Batcher(32, **options)
    results(model.submit_together(*skewed(0)))
    for item in skewed(0):
        batcher.stack(item)
    assert shapes(model) == [batcher.get(0).data.shape] == [(32, 100_000)]


def test_max_cost_ends_a_batchers_batch_early():
    batcher = Batcher(4, pad=Pad(), max_cost=12)
    for shape in (3, 2), (3, 6), (1, 3):
        batcher.cat(torch.ones(shape))
    with pytest.raises(BatchError, match=r"13 padded positions.*max_cost is 12"):
        batcher.cat(torch.ones(1, 13))
    assert [batcher.get(0).lengths.tolist() for _ in range(3)] == [[2, 2, 2], [6, 6], [6, 3]]
    with pytest.raises(ValueError, match="needs pad"):
        Batcher(4, max_cost=12)
