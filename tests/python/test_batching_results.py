"""How a batch's result, or its failure, is dealt out to the callers."""

import numpy as np
import pytest
import torch
from support.compare import assert_same
from support.waiting import PATIENCE, results

import oxcart
from oxcart import Each

t = torch.tensor


def errors(futures):
    return [future.exception(PATIENCE) for future in futures]


def test_arrays_are_split_an_each_is_dealt_and_the_rest_goes_to_everyone(serve_model):
    def answer(x):
        return {"row": x, "array": np.eye(2), "each": Each("ab"), "all": 1, "none": None}

    assert_same(
        results(serve_model(answer).submit_together(t(0), t(1))),
        [
            {"row": t(row), "array": np.eye(2)[row], "each": each, "all": 1, "none": None}
            for row, each in enumerate("ab")
        ],
    )


def test_the_items_of_an_each_may_be_any_trees(serve_model):
    items = [{"boxes": torch.zeros(3, 4)}, None, [np.ones(2), "text"]]
    model = serve_model(lambda x: Each(items))
    assert_same(results(model.submit_together(t(0), t(1), t(2))), items)


@pytest.mark.parametrize(
    "result",
    [
        torch.arange(6).view(3, 2).t(),
        torch.arange(3).expand(2, 3),
        t([[1j], [2j]]).conj(),
        torch.zeros(2, 0),
        torch.arange(40_000).view(2, -1),
        np.arange(6).reshape(2, 3)[::-1, ::-1],
    ],
    ids=["transposed", "expanded", "conjugate", "empty", "large", "reversed"],
)
def test_a_result_is_split_whatever_its_strides(serve_model, result):
    model = serve_model(lambda x: result)
    assert_same(results(model.submit_together(t(0), t(1))), list(result))


def test_a_handler_may_reuse_its_output_buffer(serve_model):
    buffer = torch.empty(2, 100_000)
    model = serve_model(lambda x: buffer.copy_(x), max_size=2)
    calls = [t([float(index)]) for index in range(40)]
    assert_same(results(model.submit_together(*calls)), [x.expand(100_000) for x in calls])


@pytest.mark.parametrize(
    "leaf",
    [torch.zeros(3), torch.zeros(1, 2), t(0.0), np.zeros(3), Each([1]), Each([1, 2, 3])],
    ids=["long", "short", "no-dims", "numpy", "short-each", "long-each"],
)
def test_a_result_of_the_wrong_length_is_an_error_that_names_the_leaf(serve_model, leaf):
    model = serve_model(lambda x: {"good": x, "out": {"value": leaf}})
    for error in errors(model.submit_together(t(0), t(1))):
        assert type(error) is oxcart.BatchError
        assert "out.value" in str(error)


def test_a_result_that_cannot_be_sent_fails_every_call(serve_model):
    model = serve_model(lambda x: {"handle": object()})
    for error in errors(model.submit_together(t(0), t(1))):
        assert type(error) is oxcart.EncodeError
        assert "handle" in str(error)


@pytest.mark.parametrize("nest", [lambda each: each, lambda each: {"label": each}])
def test_an_exception_inside_an_each_fails_that_call_alone(serve_model, nest):
    model = serve_model(lambda x: nest(Each(["a", ValueError("bad item"), "c"])))
    first, rejected, last = model.submit_together(t(0), t(1), t(2))
    assert results([first, last]) == [nest("a"), nest("c")]
    error = rejected.exception()
    assert (type(error), error.type_name) == (oxcart.RemoteError, "ValueError")
    assert error.message == "bad item"
    assert model.stats["errors"] == 1


def reject_negatives(x):
    if (x < 0).any():
        raise ValueError(f"negative: {x[x < 0].unique().tolist()}")
    return x


def test_a_raising_handler_fails_its_whole_batch_and_is_not_rerun(serve_model):
    model = serve_model(reject_negatives, max_size=3)
    futures = model.submit_together(t(1), t(-2), t(3), t(4))
    assert [error.message for error in errors(futures[:3])] == ["negative: [-2]"] * 3
    assert futures[3].result() == 4
    assert_same(model.batches, [t([1, -2, 3]), t([4])])


@pytest.mark.parametrize("guilty", [{0}, {6}, {2, 3}, {0, 3, 6}, set(range(7))], ids=str)
@pytest.mark.parametrize("options", [{}, {"sizes": (4, 8)}, {"mode": "cat"}], ids=str)
def test_isolating_errors_fails_the_guilty_calls_alone(serve_model, guilty, options):
    model = serve_model(reject_negatives, isolate_errors=True, **options)
    calls = [t([-1 - index if index in guilty else index]) for index in range(7)]
    for index, future in enumerate(model.submit_together(*calls)):
        if index in guilty:
            assert future.exception().message == f"negative: [{-1 - index}]"
        else:
            assert_same(future.result(), calls[index])
    assert model.stats["errors"] == len(guilty)
    if "sizes" in options:
        assert set(map(len, model.batches)) == {4, 8}


def test_isolating_errors_halves_the_batch(serve_model):
    model = serve_model(reject_negatives, isolate_errors=True)
    errors(model.submit_together(*t([0, 1, 2, 3, 4, -5, 6, 7])))
    assert sorted(map(len, model.batches)) == [1, 1, 2, 2, 4, 4, 8]


def test_a_retry_gets_its_own_values_and_context(serve_model):
    def label(x):
        reject_negatives(x["n"])
        return Each([(tag, oxcart.context().rows == len(x["n"])) for tag in x["tag"]])

    model = serve_model(label, isolate_errors=True, values="each")
    futures = model.submit_together(*({"n": t(n), "tag": str(n)} for n in (1, 2, -3, 4)))
    assert futures.pop(2).exception().type_name == "ValueError"
    assert results(futures) == [("1", True), ("2", True), ("4", True)]


def test_errors_of_an_async_handler_are_isolated_too(server, remote):
    @server.define("f", batch=oxcart.Batching(4, max_wait=PATIENCE, isolate_errors=True))
    async def f(x):
        return reject_negatives(x)

    futures = [remote.f.submit(t(n)) for n in (1, -2, 3, 4)]
    assert futures.pop(1).exception().message == "negative: [-2]"
    assert results(futures) == [1, 3, 4]
