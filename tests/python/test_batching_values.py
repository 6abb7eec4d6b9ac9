"""How plain leaves reach a batched function."""

import math
import warnings

import numpy as np
import pytest
import torch
from support.compare import assert_same
from support.waiting import results
from torch.utils.data import default_collate

import oxcart
from oxcart import Each

t = torch.tensor
TIME = 1800000060.25  # In float32 it is 1800000000.


def test_equal_values_share_a_batch_and_arrive_as_they_are(serve_model):
    model = serve_model()
    settings = {"mode": "greedy", "top_k": 5, "seed": 2**80, "limit": None, "cut": math.nan}
    calls = [{"obs": t(index), **settings} for index in range(2)]
    assert_same(results(model.submit_together(*calls)), calls)
    assert_same(model.batches, [{"obs": t([0, 1]), **settings}])


@pytest.mark.parametrize(("usual", "odd"), [(1, 2), (1, 1.0), (1, True), ("a", b"a"), (0, None)])
def test_unequal_values_are_kept_apart(serve_model, usual, odd):
    model = serve_model()
    calls = [[t(0), usual], [t(1), odd], [t(2), usual]]
    assert_same(results(model.submit_together(*calls)), calls)
    assert_same(model.batches, [[t([0, 2]), usual], [t([1]), odd]])


def test_each_gives_a_list_with_one_item_per_call(serve_model):
    model = serve_model(values="each")
    calls = [[t(0), "text"], [t(1), None], [t(2), 2**80]]
    assert_same(results(model.submit_together(*calls)), calls)
    assert_same(model.batches, [[t([0, 1, 2]), Each(["text", None, 2**80])]])
    assert isinstance(model.batches[0][1], list)


def test_calls_without_any_array_can_be_batched(serve_model):
    model = serve_model(lambda texts: Each(text.upper() for text in texts), values="each")
    assert results(model.submit_together("a", "b")) == ["A", "B"]
    assert model.contexts[0].rows == 2


@pytest.mark.parametrize("numbers", [[1, -(2**63)], [TIME, 1e300], [True, False]])
def test_stack_turns_numbers_into_a_tensor(serve_model, numbers):
    model = serve_model(values="stack")
    assert_same(results(model.submit_together(*numbers)), list(default_collate(numbers)))
    assert_same(model.batches, [default_collate(numbers)])


@pytest.mark.parametrize("mode", ["stack", "cat"])
def test_numpys_scalars_keep_their_dtype(serve_model, mode):
    columns = [np.array([np.iinfo(code).min, np.iinfo(code).max], code) for code in "bBhHiIlL"]
    columns += [np.array([0.1, -math.inf], code) for code in "ef"]
    columns += [np.array([TIME + 1j, 0.1], code) for code in "FD"]
    columns += [np.array([TIME, 0.1]), np.array([True, False])]
    items = [[torch.zeros(1), *row] for row in zip(*columns, strict=True)]
    model, batcher = serve_model(values="stack", mode=mode), oxcart.Batcher(2, values="stack")
    results(model.submit_together(*items))
    for item in items:
        getattr(batcher, mode)(item)
    for batch in (*model.batches, batcher.get(0)):
        assert_same(batch[1:], list(map(torch.from_numpy, columns)))


def test_no_callers_dtype_depends_on_anothers(serve_model):
    model = serve_model(values="stack")
    replies = results(model.submit_together(np.float32(1), TIME, np.float32(2), np.float64(3)))
    assert_same(replies, [t(1.0), t(TIME, dtype=torch.float64), t(2.0), t(3.0).double()])
    assert len(model.batches) == 2


@pytest.mark.parametrize(
    ("numbers", "dtype"),
    [
        ([0, 2.75], torch.float64),
        ([True, 2], torch.int64),
        ([True, np.float16(2)], torch.float16),
        ([np.float32(0.5), 2**24 + 1], torch.float64),
        ([np.float32(0.5), TIME], torch.float64),
        ([np.float16(0.5), np.float32(2**20)], torch.float32),
        ([np.uint8(255), np.int8(-1)], torch.int16),
        ([np.uint64(2**63 - 1), -1], torch.int64),
        ([2**60, 0.5], torch.float64),
        ([np.complex64(1j), TIME], torch.complex128),
    ],
)
def test_a_batcher_widens_mixed_numbers_and_changes_none(numbers, dtype):
    for order in (numbers, numbers[::-1]):
        batcher = oxcart.Batcher(2, values="stack")
        for number in order:
            batcher.stack(number)
        batch = batcher.get(0)
        assert (batch.dtype, batch.tolist()) == (dtype, [np.asarray(n).item() for n in order])


@pytest.mark.parametrize("numbers", [(2**53 + 1, 0.5), (np.uint64(2**63), -1)])
def test_a_number_that_no_dtype_holds_beside_the_others_is_refused(numbers):
    for first, second in (numbers, numbers[::-1]):
        batcher = oxcart.Batcher(2, values="stack")
        batcher.stack({"id": first})
        with pytest.raises(oxcart.BatchError, match=r"'id'.*exactly"):
            batcher.stack({"id": second})
        batcher.stack({"id": first})
        assert batcher.get(0)["id"].tolist() == [first, first]


def test_a_misspelt_path_is_named_with_the_leaves_that_there_are(serve_model):
    message = r"values names '(x\.)?nmae'.* has '(x\.)?obs', '(x\.)?name'"
    model, batcher = (
        serve_model(values={"x.nmae": "each"}),
        oxcart.Batcher(1, values={"nmae": "each"}),
    )
    for add in (model.remote, batcher.stack):
        with pytest.raises(oxcart.BatchError, match=message):
            add({"obs": t(1), "name": "a"})


def test_stack_casts_nothing(serve_model):
    model = serve_model(values="stack")
    results(model.submit_together(1, 0.5, 2, True))
    assert_same(model.batches, [t([1, 2]), t([0.5]).double(), t([True])])


def test_stack_leaves_what_is_not_a_number_to_be_matched(serve_model):
    model = serve_model(values="stack")
    results(model.submit_together([1, "a", None], [2, "b", None], [3, "a", None]))
    assert_same(model.batches, [[t([1, 3]), "a", None], [t([2]), "b", None]])


def test_an_int_too_large_to_stack_is_named(serve_model):
    with pytest.raises(oxcart.BatchError, match=r"x\.id"):
        serve_model(values="stack").remote({"id": 2**63})


def test_with_joined_calls_numbers_go_by_row_and_an_each_by_call(serve_model):
    model = serve_model(mode="cat", values={"x.1": "stack", "x.2": "each"})
    results(model.submit_together([torch.zeros(2), 7, "a"], [torch.zeros(1), 8, "b"]))
    assert_same(model.batches, [[torch.zeros(3), t([7, 7, 8]), Each(["a", "b"])]])


def test_a_dict_chooses_by_a_path_that_starts_with_the_parameter(server, remote):
    batches = []
    values = {"actor_id": "stack", "obs.text": "each"}

    @server.define("act", batch=oxcart.Batching(2, max_wait=math.inf, values=values))
    def act(obs, actor_id):
        batches.append((obs, actor_id))

    first = remote.act.submit({"text": "a", "game": "pong"}, 1)
    second = remote.act.submit(actor_id=2, obs={"text": "b", "game": "pong"})
    results([first, second])
    assert_same(batches, [({"text": Each(["a", "b"]), "game": "pong"}, t([1, 2]))])


def test_values_that_keep_splitting_batches_give_one_warning(serve_model):
    model = serve_model()
    calls = [{"obs": t(0), "game": "pong", "actor_id": index} for index in range(30)]
    with pytest.warns(UserWarning, match=r"x\.actor_id") as caught:
        for _ in range(2):
            results(model.submit_together(*calls))
    assert len(caught) == 1
    assert "values" in str(caught[0].message)


def test_values_that_split_no_batch_give_no_warning(serve_model):
    model = serve_model()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for step in range(30):
            model.remote({"obs": t(0), "step": step})
        results(model.submit_together(*(torch.zeros(size) for size in range(30))))
    assert caught == []


def test_numpys_scalars_are_stacked_with_plain_numbers(serve_model):
    items = [[1.0, False, np.int64(1)], [np.float64(1.5), np.True_, 2]]
    expected = [t([1.0, 1.5]).double(), t([False, True]), t([1, 2])]
    model, batcher = serve_model(values="stack"), oxcart.Batcher(2, values="stack")
    results(model.submit_together(*items))
    for item in items:
        batcher.stack(item)
    assert_same([*model.batches, batcher.get(0)], [expected] * 2)
