"""PadCollate."""

import copy
import random
from collections import OrderedDict, UserDict, defaultdict
from enum import IntEnum
from pathlib import Path
from types import MappingProxyType

import numpy as np
import pytest
import torch
from support.compare import assert_same
from support.corpus import Point, Sample
from support.processes import FRESH
from tensordict import TensorDict
from tonic.collation import PadTensors
from torch.utils.data import DataLoader, default_collate

from oxcart import BatchError, PadCollate

t = torch.tensor


def test_any_tree_is_collated_by_key():
    samples = [
        {"x": Point(t([1, 2], dtype=torch.uint8), 1), "y": Sample(np.float16(1), 0.5)},
        {"y": Sample(np.float16(2), 2), "x": Point(np.array([3], "u1"), 2)},
    ]
    x = Point(t([[1, 2], [3, 0]], dtype=torch.uint8), t([1, 2]))
    assert_same(
        PadCollate()(samples), {"x": x, "y": Sample(t([1, 2]).half(), t([0.5, 2]).double())}
    )


Label = IntEnum("Label", ["CAT", "DOG"])
TIME = 1800000060.25  # In float32 it is 1800000000.

COLUMNS = {
    "ints": [1, 2**62 + 1],
    "floats": [TIME, 0.1],
    "bools": [True, False],
    "bool-and-int": [True, 2],
    "float-and-int": [TIME, 2**24 + 1],
    "float-and-float32": [TIME, np.float32(1)],
    "int-enums": list(Label),
    "strings": ["a", "bc"],
    "bytes": [b"a", b"bc"],
    **{f"numpy-{code}": list(np.array([1, 0], code)) for code in "?bBhilefdFD"},
    "float64-scalars": [np.float64(TIME), np.float64(0.1)],
    "mixed-scalars": [np.float16(1), np.float32(0.1)],
    "arrays": [np.full((2, 3), TIME), np.zeros((2, 3))],
    "arrays-without-dims": [np.array(1, "i2"), np.array(2, "i2")],
    "tensor-and-array": [t([1, 2]), t([3, 4]).numpy()][::-1],
    "mixed-floats": [t([0.1]), t([TIME], dtype=torch.float64)],
    "mixed-ints": [t([255], dtype=torch.uint8), t([-1], dtype=torch.int8)],
    "int-and-float": [t([1]), t([0.5])],
    "halves": [t([0.1]).half(), t([0.1]).bfloat16()],
    "namedtuples": [Point(TIME, t(1)), Point(0.5, t(2))],
}


@pytest.mark.parametrize("column", COLUMNS.values(), ids=COLUMNS)
def test_samples_that_need_no_padding_are_collated_as_by_torch(column):
    samples = [{"x": leaf} for leaf in column]
    assert_same(PadCollate()(samples), default_collate(samples))


class Record(UserDict):
    def __init__(self, source, **fields):
        super().__init__(fields)
        self.source = source


@pytest.mark.parametrize(
    "make",
    [OrderedDict, MappingProxyType, lambda x: defaultdict(list, x), lambda x: Record("disk", **x)],
)
def test_mappings_are_rebuilt_as_by_torch(make):
    samples = [make({"x": n, "y": t([n])}) for n in (1, 2)]
    ours, torchs = PadCollate()(samples), default_collate(samples)
    assert type(ours) is type(torchs)
    assert_same(dict(ours), dict(torchs))
    for name in ("source", "default_factory"):
        assert getattr(ours, name, None) == getattr(torchs, name, None)


@pytest.mark.parametrize(
    ("column", "dtype"),
    [
        ([0, TIME], torch.float64),
        ([np.float32(1), TIME], torch.float64),
        ([np.uint8(1), 300], torch.int64),
        ([[1, 2], [TIME, 0.1]], torch.float64),
        ([range(2), [3, 4]], torch.int64),
    ],
)
def test_no_number_is_narrowed_to_suit_the_first_sample(column, dtype):
    assert_same(PadCollate()(column), t(column, dtype=dtype))


@pytest.mark.parametrize("count", [1, 2])
def test_shapes_are_collated_as_by_torch(count):
    shapes = [torch.Size([n, 3]) for n in range(count)]
    assert_same(PadCollate()(shapes), tuple(default_collate(shapes)))


def test_an_empty_sample_does_not_decide_the_dtype():
    assert_same(PadCollate()([t([]), t([1, 2])]), t([[0, 0], [1, 2]]))


@pytest.mark.parametrize(
    "labels",
    [("one", "two"), (b"a", b"b"), (None, None), (1, None), (len, {1}), (Path("a"), Path("b"))],
)
def test_other_leaves_come_back_as_lists(labels):
    events, kept = PadCollate()([(torch.zeros(2, 1), labels[0]), (torch.zeros(3, 1), labels[1])])
    assert (events.shape, kept) == ((2, 3, 1), list(labels))


def test_a_tokenizers_output_is_padded_with_a_value_for_each_leaf():
    samples = [UserDict(ids=[5, 6], labels=[1, 1]), UserDict(ids=[7], labels=[0])]
    batch = PadCollate(value={"labels": -100})(samples)
    assert type(batch) is UserDict
    assert_same(batch.data, {"ids": t([[5, 6], [7, 0]]), "labels": t([[1, 1], [0, -100]])})


def test_the_ragged_dims_and_the_batch_dim_can_be_chosen():
    samples = [(torch.ones(2, n, 4, 4), torch.ones(7), 1) for n in (3, 5, 1)]

    def shapes(**options):
        return [leaf.shape for leaf in PadCollate(**options)(samples)]

    assert shapes(dims=1) == shapes(dims={"0": 1}) == [(3, 2, 5, 4, 4), (3, 7), (3,)]
    assert shapes(dims="all", batch_first=False) == [(2, 3, 5, 4, 4), (7, 3), (3,)]
    assert shapes(dims=1, batch_dims={"0": -1}) == [(2, 5, 4, 4, 3), (3, 7), (3,)]


def test_a_value_need_not_suit_leaves_that_need_no_padding():
    samples = [(t([1]), t([True])), (t([1, 2]), t([False]))]
    assert_same(PadCollate(value=-1)(samples), (t([[1, -1], [1, 2]]), t([[True], [False]])))


def test_tensordicts_gain_a_batch_dim():
    batch = PadCollate()([TensorDict({"x": torch.ones(n, 2)}, [n]) for n in (1, 3)])
    assert (batch.batch_size, batch["x"].sum()) == ((2, 3), 8)


def coo(indices, values, shape):
    return torch.sparse_coo_tensor(indices, values, shape, check_invariants=True)


@pytest.mark.parametrize("batch_first", [True, False])
def test_sparse_samples_stay_sparse_and_untouched(batch_first):
    samples = [
        coo([[1, 1], [2, 2], [0, 0]], [1, 2], (2, 3, 4)),
        torch.zeros(3, 3, 4, dtype=torch.int64).to_sparse(),
        torch.arange(12).view(1, 3, 4).to_sparse(),
    ]

    def state():
        return [
            (s.shape, s.is_coalesced(), s._indices().tolist(), s._values().tolist())
            for s in samples
        ]

    before, collate = state(), PadCollate(batch_first=batch_first)
    batch = collate(samples)
    assert batch.is_sparse
    assert_same(batch.to_dense(), collate([sample.to_dense() for sample in samples]))
    batch._values().zero_()
    assert state() == before


def test_sparse_samples_are_never_densified():
    batch = PadCollate()([coo([[n - 1], [5]], [1.0], (n, 2**30)) for n in (2**28, 7)])
    assert (batch.shape, batch._nnz()) == ((2, 2**28, 2**30), 2)
    assert batch._indices().tolist() == [[0, 1], [2**28 - 1, 6], [5, 5]]


def test_compressed_samples_become_coo():
    dense = [torch.eye(3)[:2], torch.eye(3)]
    assert_same(PadCollate()([x.to_sparse_csr() for x in dense]), PadCollate()(dense).to_sparse())


@pytest.mark.parametrize("seed", range(40))
def test_it_agrees_with_tonic(seed):
    rng = random.Random(seed)
    generator, batch_first = torch.Generator().manual_seed(seed), rng.random() < 0.5
    frame = [rng.randrange(1, 4) for _ in range(rng.randrange(4))]
    form = rng.choice([torch.Tensor.numpy, torch.Tensor.to_sparse, torch.clone])
    is_grid = rng.random() < 0.4
    label = rng.choice([int, np.float32, np.int32, t])

    def sample():
        events = torch.randint(2, (rng.randrange(1, 6), *frame), generator=generator).float()
        return form(events), torch.rand(2, 3, generator=generator) if is_grid else label(
            rng.randrange(9)
        )

    samples = [sample() for _ in range(rng.randrange(1, 6))]
    batch_dims = {"1": -1} if is_grid and not batch_first else None
    ours = PadCollate(batch_first=batch_first, batch_dims=batch_dims)(samples)
    assert_same(ours, PadTensors(batch_first)(copy.deepcopy(samples)))  # It resizes sparse samples.


def load(parent, start_method):
    torch.ones(700, 700).add(1)  # Starts OpenMP's threads, which a forked worker would wait for.
    samples = [
        (torch.ones(n, 400_000), torch.eye(5)[:n].to_sparse(), n, "name") for n in range(1, 5)
    ]
    collate = PadCollate(value={"0": -1})
    loader = DataLoader(
        samples, 2, collate_fn=collate, num_workers=1, multiprocessing_context=start_method
    )
    assert_same(list(loader), [collate(samples[:2]), collate(samples[2:])])
    return "loaded"


@pytest.mark.parametrize("start_method", ["fork", "spawn"])
def test_it_works_in_a_data_loaders_workers(start_child, start_method):
    assert start_child(load, start_method, context=FRESH).receive(120) == "loaded"


@pytest.mark.parametrize(
    ("odd", "message"),
    [
        ({"obs": {"x": torch.zeros(3, 4)}}, r"'obs.x'.*item 1.*\(3, 4\).*\(3, 2\)"),
        ({"obs": {"x": torch.full((3, 2), 2**24 + 1)}}, r"'obs.x'.*item 1 .*float32, cannot hold"),
        ({"obs": {"x": None}}, r"'obs.x'.*item 1, a NoneType"),
        ({"obs": {"y": torch.zeros(3, 2)}}, r"item 1 .*'obs.x'"),
        ({"obs": {"x": [torch.zeros(3, 2)]}}, r"item 1 .*'obs.x'"),
    ],
)
def test_a_misfit_is_named_by_path_and_index(odd, message):
    with pytest.raises(BatchError, match=message):
        PadCollate()([{"obs": {"x": torch.zeros(3, 2)}}, odd])


def test_lists_of_tensors_are_never_cut_to_one_length():
    for samples in ([[t(1)], [t(1), t(2)]], [[t(1), t(2)], [t(1)]]):
        with pytest.raises(BatchError, match="length"):
            PadCollate()([{"k": sample} for sample in samples])


@pytest.mark.parametrize(
    ("collate", "samples", "message"),
    [
        (PadCollate(), [], "no samples"),
        (PadCollate(batch_dims={"lable": 0}), [{"label": 1}], "lable"),
        (PadCollate(batch_dims={"0": 3}), [(t([1]),)], "batch dim cannot be 3"),
        (PadCollate(value=1), [torch.ones(n).to_sparse() for n in (1, 2)], "only with 0"),
    ],
)
def test_what_cannot_be_done_is_refused(collate, samples, message):
    with pytest.raises(BatchError, match=message):
        collate(samples)


def test_lists_of_numbers_are_arrays_and_lists_of_strings_are_kept():
    assert_same(PadCollate()([[1, 2], [np.int64(3)]]), t([[1, 2], [3, 0]]))
    samples = [{"spans": [(0, 1)], "words": ["a"]}, {"spans": [], "words": []}]
    assert_same(PadCollate()(samples), {"spans": t([[[0, 1]], [[0, 0]]]), "words": [["a"], []]})
