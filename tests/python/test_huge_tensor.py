"""Sizes are 64-bit all the way."""

import pytest
import torch
from support.waiting import PATIENCE

SIZE = 2**31 + 1
MARKS = {0: 1, 2**30: 2, 2**31 - 1: 3, 2**31: 4}


def define_probe(peer):
    peer.define("echo", lambda: None)
    peer.define("probe", lambda x: (len(x), {at: x[at].item() for at in MARKS}))


@pytest.mark.parametrize("transport", ["tcp"])
def test_a_tensor_of_more_than_two_gibibytes_arrives_whole(open_link):
    x = torch.empty(SIZE, dtype=torch.uint8)  # Pages that are never written take no memory.
    for at, value in MARKS.items():
        x[at] = value
    link = open_link(define=define_probe)
    assert link.within(4 * PATIENCE).probe(x) == (SIZE, MARKS)
