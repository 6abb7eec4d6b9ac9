"""The comparer that the other tests rely on does tell trees apart."""

from collections import OrderedDict
from itertools import pairwise

import numpy as np
import pytest
import torch
from support.compare import assert_same
from support.corpus import CORPUS, Point, Sample
from tensordict import TensorDict

LOOK_ALIKES = [
    (1, True),
    (0.0, -0.0),
    (1.0, np.float64(1)),
    ([1], (1,)),
    ([1], [1, 1]),
    ((1, 2), Point(1, 2)),
    ({}, OrderedDict()),
    ({1: 0}, {1.0: 0}),
    ({"a": 1, "b": 1}, {"b": 1, "a": 1}),
    (Sample([1]), Sample([2])),
    (torch.zeros(2), torch.zeros(2, dtype=torch.int32)),
    (torch.zeros(0, 3), torch.zeros(3, 0)),
    (torch.zeros(2), -torch.zeros(2)),
    (torch.zeros(2, requires_grad=True), torch.zeros(2)),
    (torch.arange(4).view(2, 2), torch.arange(4).view(2, 2).t()),
    (torch.tensor([1j]), torch.tensor([1j]).conj()),
    (torch.eye(2).to_sparse(), torch.eye(2).flip(0).to_sparse()),
    (np.zeros(2, "<i4"), np.zeros(2, ">i4")),
    (np.frombuffer(b"a", np.uint8), np.array([97], np.uint8)),
    (TensorDict({}, [2]), TensorDict({}, [3])),
]


@pytest.mark.parametrize(("actual", "expected"), LOOK_ALIKES)
def test_look_alikes_differ(actual, expected):
    with pytest.raises(AssertionError):
        assert_same(actual, expected)


def test_neighbours_in_the_corpus_differ():
    trees = [make() for make in CORPUS.values()]
    for actual, expected in pairwise(trees):
        with pytest.raises(AssertionError):
            assert_same(actual, expected)
