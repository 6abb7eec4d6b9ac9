"""to_tensor_mask and from_padded_tensor."""

import random

import pytest
import torch
from support.compare import assert_same
from support.ragged import random_items

from oxcart import BatchError, from_padded_tensor, to_tensor_mask

t = torch.tensor


def ones(*shapes):
    return [torch.ones(shape) for shape in shapes]


def spread(mask, data):
    return mask.view(*mask.shape, *[1] * (data.dim() - mask.dim())).expand(data.shape)


@pytest.mark.parametrize(
    ("shapes", "fewest"),
    [
        ([(2, 3), (2, 3)], 0),
        ([(), ()], 0),
        ([(0, 3), (0, 3)], 0),
        ([(2, 3), (0, 3)], 1),
        ([(2, 3), (2, 0)], 1),
        ([(2, 3), (1, 3)], 2),
        ([(2, 3), (1, 3), (2, 0)], 2),
        ([(2, 3), (2, 1)], 3),
        ([(2, 3, 4), (2, 1, 4)], 3),
    ],
)
def test_the_mask_has_the_fewest_dims_or_those_asked_for(shapes, fewest):
    items = ones(*shapes)
    data, mask = to_tensor_mask(items)
    assert mask.dim() == fewest
    for mask_dim in range(fewest, data.dim() + 1):
        _, mask = to_tensor_mask(items, mask_dim)
        assert mask.shape == data.shape[:mask_dim]
        assert_same(spread(mask, data), data.bool())
    for mask_dim in (*range(fewest), data.dim() + 1):
        with pytest.raises(BatchError, match=f"mask_dim is {mask_dim}"):
            to_tensor_mask(items, mask_dim)


@pytest.mark.parametrize("seed", range(100))
def test_the_two_are_inverses_and_agree_with_torch_nested(seed):
    items, _ = random_items(random.Random(seed))
    data, mask = to_tensor_mask(items)
    assert_same(data[spread(mask, data)], torch.cat([item.flatten() for item in items]))
    assert not data[~spread(mask, data)].any()

    nested = from_padded_tensor(data, [item.shape for item in items])
    assert nested.layout == torch.strided
    assert_same(list(nested.unbind()), items)
    assert_same(to_tensor_mask(nested), (data, mask))
    if all(item.numel() for item in items):
        assert_same(torch.nested.to_padded_tensor(nested, 0), data)


@pytest.mark.parametrize("shapes", [[(1, 2), (3, 2)], [(2, 1), (2, 0), (2, 3)], [(2, 2), (2, 2)]])
def test_the_jagged_layout_finds_its_ragged_dim(shapes):
    data = torch.arange(len(shapes) * 12.0).view(-1, 3, 4)
    items = [row[:height, :width] for row, (height, width) in zip(data, shapes, strict=True)]
    nested = from_padded_tensor(data, t(shapes), layout=torch.jagged)
    assert nested.layout == torch.jagged
    assert_same(list(nested.unbind()), items)
    assert_same(to_tensor_mask(nested), to_tensor_mask(items))


@pytest.mark.parametrize("layout", [torch.strided, torch.jagged])
@pytest.mark.parametrize(
    ("sizes", "message"),
    [
        ([[1, 4], [1, 5]], "item 1 has size 5 on dim 1"),
        ([[1, -4], [1, -4]], "item 0 has size -4 on dim 1"),
        ([1, 2], r"\(2,\).*\(2, 2\)"),
    ],
)
def test_wrong_sizes_are_named(sizes, message, layout):
    with pytest.raises(BatchError, match=message):
        from_padded_tensor(torch.zeros(2, 3, 4), sizes, layout=layout)


def test_the_jagged_layout_refuses_two_ragged_dims():
    with pytest.raises(BatchError, match=r"dims \[0, 1\]"):
        from_padded_tensor(torch.zeros(2, 3, 4), [[1, 1], [2, 2]], layout=torch.jagged)
