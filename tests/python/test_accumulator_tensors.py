"""The core computes on a model's memory. These are the kinds of tensor that it must get right."""

import math

import pytest
import torch
from support.compare import assert_same
from support.waiting import in_threads
from torch import nn

import oxcart
from oxcart._learning import arithmetic


def step_all(club, make_model, prepare):
    """Two members take one step, of 1 and 3 samples. Returns their models and the gradients."""
    groups = club.found(2)

    def step(rank):
        model, seen = make_model(), {}

        def look():
            seen.update({name: each.grad for name, each in model.named_parameters()})

        optimizer = torch.optim.SGD([next(model.parameters())], lr=0)
        accumulator = oxcart.Accumulator(groups[rank], model, optimizer, clip=look)
        accumulator.step(0)  # The members compare their states before they differ.
        prepare(model, rank)
        assert accumulator.step(1 + 2 * rank)
        return model, seen

    return in_threads(2, step)


@pytest.mark.parametrize(
    "dtype", [torch.half, torch.bfloat16, torch.double, torch.cfloat, torch.cdouble]
)
def test_a_gradient_of_any_dtype_and_view(club, dtype):
    grid = (torch.arange(1.0, 71.0).view(7, 10) * (1 + 2j if dtype.is_complex else 1)).to(dtype)

    def prepare(model, rank):
        views = (grid * 4).t().contiguous().t().conj(), grid.new_zeros(()).expand(7, 10)
        model[0].grad = views[rank]

    for _, seen in step_all(club, lambda: nn.ParameterList([torch.zeros_like(grid)]), prepare):
        assert_same(seen["0"], grid.conj().resolve_conj())


def test_a_gradient_has_its_parameters_strides_and_grad_dtype(club):
    def make_model():
        model = nn.ParameterList([torch.zeros(2, 3).t(), torch.zeros(2).bfloat16()])
        model[1].grad_dtype = torch.float32
        return model

    def prepare(model, rank):
        model[0].grad, model[1].grad = torch.ones(3, 2), torch.full((2,), 4.0 * rank)

    for _, seen in step_all(club, make_model, prepare):
        assert seen["0"].stride() == (1, 3)
        assert_same(seen["1"], torch.full((2,), 3.0))


def test_a_gradient_that_the_program_keeps_is_not_changed(club):
    kept = [torch.ones(2), torch.ones(2)]

    def prepare(model, rank):
        model[0].grad = kept[rank]

    step_all(club, lambda: nn.ParameterList([torch.zeros(2)]), prepare)
    assert_same(kept, [torch.ones(2)] * 2)


def test_a_mean_that_the_program_keeps_outlasts_later_steps(club):
    model, means = nn.ParameterList([torch.zeros(1 << 16), torch.zeros(3).half()]), []
    accumulator = oxcart.Accumulator(
        club.join("alone"),
        model,
        torch.optim.SGD(model.parameters()),
        batch_size=2,
        clip=lambda: means.append([each.grad for each in model]),
    )
    for share in range(6):
        for each in model:
            each.grad = torch.full_like(each, share)
        accumulator.step(1)
    assert_same(means, [[torch.full_like(each, n) for each in model] for n in (0.5, 2.5, 4.5)])


def test_a_lazy_module_that_has_not_run_is_left_alone(club):
    def make_model():
        return nn.ModuleList([nn.ParameterList([torch.zeros(2)]), nn.LazyBatchNorm1d()])

    def prepare(model, rank):
        model[0][0].grad = torch.ones(2)

    for model, seen in step_all(club, make_model, prepare):
        assert seen["1.weight"] is None and model[1].has_uninitialized_params()


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.bfloat16, torch.cfloat])
def test_a_buffer_is_averaged_in_place_and_autograd_is_told(club, dtype):
    def make_model():
        model = nn.ParameterList([torch.zeros(2)])
        model.register_buffer("strided", torch.zeros(3, 2).to(dtype).t())
        with torch.inference_mode():
            model.register_buffer("inferred", torch.zeros(()))
        return model

    versions = {}

    def prepare(model, rank):
        model.strided.copy_(torch.full((2, 3), 4.0 * rank))
        with torch.inference_mode():
            model.inferred.fill_(8 * rank)
        versions[model] = model.strided._version

    for model, _ in step_all(club, make_model, prepare):
        assert model.strided.to(torch.cfloat).tolist() == [[3] * 3] * 2
        assert model.inferred == 6
        assert model.strided._version > versions[model] and model.strided.stride() == (1, 2)


def test_the_arithmetic_for_gpus_writes_into_its_targets():
    target, halves = torch.zeros(2), torch.tensor([60_000, 2]).half()
    arithmetic.assign(target, halves, 1)
    assert target.tolist() == [60_000, 2]
    arithmetic.assign(target, halves, 3)
    arithmetic.add(target, halves, 2)
    arithmetic.add(target, halves.to_sparse(), 3)
    arithmetic.divide(target, 4)
    assert target.tolist() == [120_000, 4]
    assert arithmetic.are_finite([target, torch.full((2,), 3e38), torch.tensor([1j])])
    assert not arithmetic.are_finite([target, torch.tensor([math.inf, -math.inf])])
    assert arithmetic.are_equal(target, target.clone()) and not arithmetic.are_equal(
        target, -target
    )
