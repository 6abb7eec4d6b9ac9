"""chunked."""

import random
import weakref
from collections import OrderedDict
from dataclasses import dataclass
from functools import partial

import numpy as np
import pytest
import torch
from support.compare import assert_same
from support.corpus import Point
from support.random_trees import map_leaves, random_tensor, random_tree
from tensordict import TensorDict

import oxcart
from oxcart import BatchError, chunked

t = torch.tensor
ROWS = torch.arange(14.0).view(7, 2)


# Seed 23 gives `[[]]` for chunks of one row, which could be a list of per-row items.
@pytest.mark.parametrize("seed", [*range(23), *range(24, 61)])
def test_any_tree_goes_in_and_comes_out(seed):
    rng = random.Random(seed)
    rows, size, dim = rng.randrange(9), rng.randrange(1, 5), rng.choice([0, 1, -1])

    def make_leaf(rng):
        shape = [rng.randrange(1, 3) for _ in range(rng.randrange(2, 4))]
        shape[dim] = rows
        tensor = random_tensor(rng, shape, rng.choice([torch.int16, torch.complex64]))
        return rng.choice([tensor, tensor, tensor.resolve_conj().numpy(), None, "text"])

    def double(tree, witness):
        seen.append(witness.shape[dim])
        return map_leaves(lambda leaf: None if leaf is None else leaf + leaf, tree)

    seen, tree, witness = [], random_tree(rng, make_leaf), torch.zeros(rows, rows)
    result = chunked(double, size, dim=dim)((tree,), witness=witness)
    assert seen == [len(part) for part in torch.zeros(rows).split(size)]
    assert_same(result, double((tree,), witness))


@pytest.mark.parametrize("size", [0, -1, 7, 100])
def test_a_size_that_needs_no_cutting_means_one_call(size):
    calls = []
    assert chunked(lambda x: calls.append(x) or x.sum(), size)(ROWS) == 91
    assert len(calls) == 1


def test_no_rows_mean_one_call_on_the_empty_input():
    assert chunked(torch.nn.Linear(3, 2), 4)(torch.zeros(0, 3)).shape == (0, 2)


@pytest.mark.parametrize(
    "keep", [[1, 1, 0, 0, 1, 1, 1], [0, 1, 1, 1, 1, 1, 1], [1] * 6 + [0], [0] * 7]
)
def test_results_of_any_length_are_joined(keep):
    keep = t(keep).bool()
    result = chunked(lambda x, keep: (x[keep], x.repeat_interleave(2, 0)), 2)(ROWS, keep)
    assert_same(result, (ROWS[keep], ROWS.repeat_interleave(2, 0)))


def test_chunks_that_return_none_are_skipped():
    assert_same(chunked(lambda x: None if x[0, 0] in (0, 8) else x, 2)(ROWS), ROWS[[2, 3, 6]])
    assert chunked(lambda x: None, 2)(ROWS) is None


def test_other_objects_and_static_arguments_pass_whole():
    log, weight = [], torch.ones(2, 3)

    def fn(x, weight, log, scale, generator):
        log.append(generator)
        return x @ weight * scale

    for static in ("weight", 1, ["weight"]):
        run = chunked(fn, 4, static=static)
        assert_same(run(ROWS, weight, log, t(2.0), torch.default_generator), ROWS @ weight * 2)
        assert_same(run(ROWS, weight=weight, log=log, scale=2, generator=None), ROWS @ weight * 2)
    assert len(log) == 12


@pytest.mark.parametrize("rows_out", [2, 1], ids=["row-for-row", "fewer"])
@pytest.mark.parametrize("convert", [lambda x: x, torch.Tensor.numpy], ids=["tensor", "numpy"])
def test_the_function_may_reuse_its_output_buffer(rows_out, convert):
    buffer = torch.empty(rows_out, 2)
    result = chunked(lambda x: convert(buffer.copy_(x[:rows_out])), 2)(ROWS[:6])
    assert_same(result, convert(ROWS[: 6 : 3 - rows_out]))


def test_without_gradients_no_chunks_output_is_kept_or_joined_at_the_end():
    outputs = []

    def fn(x):
        assert not any(output() is not None for output in outputs)
        outputs.append(weakref.ref((result := x * 2).untyped_storage()))
        return result

    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        assert_same(chunked(fn, 2, out_device="cpu")(ROWS), ROWS * 2)
    assert "aten::cat" not in {event.name for event in profile.events()}


@dataclass
class ModelOutput(OrderedDict):
    logits: torch.Tensor

    def __post_init__(self):
        self["logits"] = self.logits


def test_mappings_tensordicts_padded_and_sparse_tensors_keep_their_types():
    assert_same(chunked(ModelOutput, 3)(ROWS), ModelOutput(ROWS))
    padded = oxcart.pad([torch.ones(n) for n in (1, 3, 2, 4)])
    for tree in (TensorDict({"x": ROWS}, [7]), padded, ROWS.to_sparse()):
        assert_same(chunked(lambda x: x, 3)(tree), tree)


def test_inputs_of_unequal_rows_are_named():
    with pytest.raises(BatchError, match=r"'rays.y' has 6 rows.*'0' has 7"):
        chunked(print, 2)(ROWS, rays=Point(ROWS, ROWS[:6]))


@pytest.mark.parametrize(
    ("fn", "message"),
    [
        (lambda x: {"loss": x.sum()}, r"'loss'.*no dim 0"),
        (lambda x: {"y": x.t()}, r"'y'.*\(2, 4\).*\(2, 3\)"),
        (lambda x: {"y": x if len(x) == 4 else x.long()}, r"'y'.*float32.*int64"),
        (lambda x: {"y": x.numpy() if len(x) == 4 else x.long().numpy()}, r"'y'.*float32.*int64"),
        (lambda x: {"y": x if len(x) == 4 else None}, r"'y'.*NoneType"),
        (lambda x: {"y": None if len(x) == 4 else x}, r"'y'.*None"),
        (lambda x: {"count": len(x)}, r"'count'.*4.*3"),
        (lambda x: {"box": partial(print, x[:2])}, r"'box'.*partial"),
        (lambda x: {len(x): x}, "structure"),
    ],
)
def test_results_that_cannot_be_joined_are_named(fn, message):
    with pytest.raises(BatchError, match=message):
        chunked(fn, 4)(ROWS)


def test_an_error_in_the_function_is_left_as_it_is():
    with pytest.raises(np.linalg.LinAlgError):
        chunked(np.linalg.inv, 3)(ROWS.numpy())


def test_a_static_name_that_is_no_parameter_is_refused():
    with pytest.raises(ValueError, match="wieght"):
        chunked(lambda x, weight: x, 2, static="wieght")


def test_per_row_values_are_joined_as_an_each():
    result = chunked(lambda x: oxcart.Each(x.tolist()), 2)(t([0, 1, 0, 1, 2]))
    assert_same(result, oxcart.Each([0, 1, 0, 1, 2]))


def test_a_padded_is_cut_by_item_and_padded_anew():
    padded = oxcart.pad([torch.ones(n) for n in (2, 3, 1)], batch_first=False, side="left")

    def tighten(x):
        return oxcart.pad(x.unpad(), batch_first=False, side="left")

    assert_same(chunked(tighten, 2, dim=1, out_device="cpu")(padded), padded)
    with pytest.raises(BatchError, match="batch dim, 1"):
        chunked(tighten, 2)(padded)


@pytest.mark.parametrize(
    "options", [{"layout": torch.sparse_csr}, {"layout": torch.sparse_bsr, "blocksize": (2, 2)}]
)
@pytest.mark.filterwarnings("ignore:Sparse BSR")
def test_compressed_tensors_are_cut_in_their_layout_and_joined_as_coo(options):
    def fn(x):
        assert x.layout == options["layout"]
        return x

    assert_same(chunked(fn, 2)(ROWS[:6].to_sparse(**options)).to_dense(), ROWS[:6])


def test_masks_and_nans_survive():
    masked, nan = chunked(lambda x: (np.ma.array(x, mask=x > 1), float("nan")), 2)(np.arange(4))
    assert masked.tolist() == [0, 1, None, None]
    assert np.isnan(nan)


def test_the_gradient_of_many_chunks_has_no_node_with_many_outputs():
    x = torch.arange(2001.0, requires_grad=True)
    splits = []
    y = oxcart.chunked(lambda rows: splits.append(rows.grad_fn) or rows * rows, 2)(x)
    y.sum().backward()
    assert torch.equal(x.grad, 2 * x.detach())
    assert max(map(splits.count, set(splits))) == 256


def test_a_static_key_that_names_no_argument_is_refused():
    with pytest.raises(ValueError, match=r"2.*\['x', 'weight'\]"):
        chunked(lambda x, weight: x, 2, static=2)
    with pytest.raises(ValueError, match=r"'wieght'.*\[0, 'weight'\]"):
        chunked(lambda x, **options: x, 2, static="wieght")(ROWS, weight=ROWS)
    run = chunked(
        lambda x, *, unused=None, **options: x + len(options["w"]), 2, static=["w", "unused"]
    )
    assert_same(run(ROWS, w=ROWS), ROWS + 7)


@pytest.mark.parametrize(
    "per_row",
    [
        torch.Tensor.tolist,
        lambda x: [[] for _ in x],
        lambda x: [{"ok": True} for _ in x],
        lambda x: [r.repeat(3) for r in x],
    ],
)
def test_a_list_of_per_row_items_is_never_taken_for_a_container(per_row):
    with pytest.raises(BatchError, match="Each"):
        chunked(lambda x: {"labels": per_row(x)}, 2)(torch.zeros(6))
    assert chunked(lambda x: ["a", "b", "c"], 2)(torch.zeros(6)) == ["a", "b", "c"]
    assert_same(chunked(lambda x: [x, -x], 2)(ROWS[:6]), [ROWS[:6], -ROWS[:6]])


def test_a_dim_that_no_array_has_is_refused():
    with pytest.raises(BatchError, match=r"none .* has a dim 2"):
        chunked(torch.neg, 2, dim=2)(ROWS)
    assert chunked(torch.neg, 2)(t(1)) == -1


def test_a_same_comes_back_once():
    constant = oxcart.Same([ROWS, "name"])
    assert chunked(lambda x: (x, constant), 2)(torch.zeros(6))[1] is constant


def test_an_each_is_sliced_with_the_rows():
    run = chunked(lambda x, names: oxcart.Each(zip(x.tolist(), names, strict=True)), 2)
    assert run(torch.arange(3), oxcart.Each("abc")) == [(0, "a"), (1, "b"), (2, "c")]


@pytest.mark.parametrize("options", [{}, {"length": 9}, {"multiple_of": 4}, {"side": "left"}])
def test_padded_results_keep_their_padding(options):
    def labels(lengths):
        return oxcart.pad([torch.arange(n) for n in lengths], value=-100, **options)

    lengths = t([2, 2, 1, 5, 3])
    for size in 1, 2:
        assert_same(chunked(labels, size)(lengths), labels(lengths))


def test_a_static_keyword_may_be_left_out():
    def shift(x, **options):
        return x * options.get("scale", 1) + options.get("bias", 0)

    run, x = oxcart.chunked(shift, 2, static="bias"), torch.rand(4, 4)
    assert run(x, scale=2).equal(2 * x)
    assert run(x, bias=x[0]).equal(x + x[0])
    with pytest.raises(ValueError, match="static names 'bias'"):
        run(x, bais=x[0])
