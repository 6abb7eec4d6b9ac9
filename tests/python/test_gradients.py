"""Gradients through padding and chunks."""

import pytest
import torch
from torch.autograd import forward_ad, gradcheck, gradgradcheck

import oxcart


def inputs(*shapes, dtype=torch.float64):
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(s, dtype=dtype, generator=generator, requires_grad=True) for s in shapes]


def check(fn, arguments):
    assert gradcheck(fn, arguments)
    assert gradgradcheck(fn, arguments)


@pytest.mark.parametrize("dtype", [torch.float64, torch.complex128])
@pytest.mark.parametrize(
    ("shapes", "options"),
    [
        ([(2, 2), (0, 2), (3, 2)], {"value": 5.0}),
        ([(2, 1), (2, 3)], {"dims": 1, "side": "left", "multiple_of": 4}),
        ([(2, 1), (1, 3)], {"dims": "all", "batch_first": False}),
    ],
)
def test_pad(shapes, options, dtype):
    check(lambda *items: oxcart.pad(items, **options).data, inputs(*shapes, dtype=dtype))


def test_pad_with_items_that_need_no_gradient_or_appear_twice():
    constant = torch.ones(3, dtype=torch.float64)
    check(lambda x: oxcart.pad([x, constant, x]).data, inputs((2,)))


@pytest.mark.parametrize("layout", [torch.strided, torch.jagged])
def test_pad_of_a_nested_tensor(layout):
    def fn(*items):
        return oxcart.pad(torch.nested.as_nested_tensor(list(items), layout=layout)).data

    assert gradcheck(fn, inputs((2, 2), (3, 2)))


def test_pad_of_sparse_items():
    def fn(*items):
        return oxcart.pad([item.to_sparse() for item in items], side="left").data.to_dense()

    assert gradcheck(fn, inputs((2, 2), (3, 2)))


@pytest.mark.parametrize("layout", ["list", "packed"])
@pytest.mark.parametrize("options", [{}, {"dims": 1, "side": "left", "batch_first": False}])
def test_unpad(layout, options):
    def fn(data):
        result = oxcart.unpad(data, [1, 0, 3], layout=layout, **options)
        return tuple(result) if layout == "list" else result

    check(fn, inputs((3, 3, 3)))


@pytest.mark.parametrize("layout", [torch.strided, torch.jagged])
def test_from_padded_tensor(layout):
    def fn(data):
        return oxcart.from_padded_tensor(data, [[1, 2], [3, 2]], layout=layout).unbind()

    assert gradcheck(fn, inputs((2, 3, 3)))


def test_to_tensor_mask():
    check(lambda *items: oxcart.to_tensor_mask(items)[0], inputs((2, 1), (1, 3)))


def test_chunked():
    def fn(x, weight):
        return oxcart.chunked(lambda rows, w: (rows @ w).sin(), 2, static="w")(x, weight)

    check(fn, inputs((5, 2), (2, 3)))


def test_results_may_be_changed_in_place():
    def fn(*items):
        first, second = oxcart.pad(items).like(oxcart.pad(items).data.mul_(2)).unpad()
        return first.mul_(3), second.sin()

    assert gradcheck(fn, inputs((2,), (3,)))


def test_nothing_is_recorded_without_gradients():
    with torch.no_grad():
        padded = oxcart.pad(inputs((2,), (3,)))
    assert not padded.data.requires_grad
    assert not oxcart.pad(inputs((2,))).mask.requires_grad


def test_a_forward_mode_tangent_is_refused_rather_than_dropped():
    with forward_ad.dual_level(), pytest.raises(RuntimeError, match="jvp"):
        oxcart.pad([forward_ad.make_dual(torch.ones(2), torch.ones(2))])


def test_gradients_reach_each_of_many_items():
    items = inputs(*[(index % 4,) for index in range(700)])
    loss = sum(index * item.sum() for index, item in enumerate(oxcart.pad(items).unpad()))
    for index, gradient in enumerate(torch.autograd.grad(loss, items)):
        assert gradient.tolist() == [index] * (index % 4)


def test_a_tangent_is_refused_on_any_item_and_only_there():
    with forward_ad.dual_level():
        assert oxcart.pad([torch.ones(1), torch.ones(2)]).data.shape == (2, 2)
        dual = forward_ad.make_dual(torch.ones(1, 2), torch.ones(1, 2))
        for use in (lambda: oxcart.pad([torch.ones(2, 2), dual]), lambda: oxcart.unpad(dual, [1])):
            with pytest.raises(RuntimeError, match="jvp"):
                use()


def test_gradients_do_not_depend_on_sizes_that_change_later():
    items = inputs((1,), (2,))
    padded = oxcart.pad(items)
    total = padded.unpad("packed").sum()
    padded.sizes.zero_()
    assert [gradient.tolist() for gradient in torch.autograd.grad(total, items)] == [[1], [1, 1]]


@pytest.mark.parametrize("transform", [torch.func.grad, torch.func.vmap, torch.func.functionalize])
def test_torch_func_is_refused(transform):
    with pytest.raises((RuntimeError, oxcart.EncodeError), match=r"storage|no data"):
        transform(lambda x: oxcart.pad([torch.ones_like(x), x], dims="all").data.sum())(
            torch.ones(2)
        )


def test_chunks_pass_tangents_and_can_be_mapped():
    square, x = oxcart.chunked(lambda rows: rows * rows, 2), torch.arange(5.0)
    assert torch.func.jvp(square, (x,), (torch.ones(5),))[1].equal(2 * x)
    assert torch.func.vmap(square)(x.expand(3, 5)).equal((x * x).expand(3, 5))
