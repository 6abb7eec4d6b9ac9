"""Copy plans on the device give what they give on the CPU."""

import os
import random

import pytest
import torch
from torch.autograd import gradcheck

import oxcart
from oxcart._core import build_info

DTYPES = [torch.bool, torch.uint8, torch.bfloat16, torch.float32, torch.int64, torch.complex128]


def random_item(rng, shape, dtype, device):
    """The same values on the CPU and on the device, there with odd strides and an odd offset."""
    values = torch.randint(2 if dtype == torch.bool else 100, shape).to(dtype)
    order = rng.sample(range(len(shape)), len(shape)) if rng.random() < 0.3 else range(len(shape))
    stored = [shape[dim] for dim in order]
    stored[-1] += (skip := rng.choice([0, 0, 1]))
    view = torch.empty(stored, dtype=dtype, device=device)[..., skip:]
    return values, view.permute([list(order).index(dim) for dim in range(len(shape))]).copy_(values)


def assert_equal(actual, expected, device):
    assert actual.device == device
    torch.testing.assert_close(actual.cpu(), expected, rtol=0, atol=0)


@pytest.mark.skipif(os.environ.get("OXCART_KERNELS") != "REQUIRED", reason="kernels are optional")
def test_the_kernels_were_compiled_and_linked():
    assert build_info()["cuda_kernels"]


@pytest.mark.parametrize("seed", range(60))
def test_pad_mask_and_unpad(device, seed):
    rng = random.Random(seed)
    rank, dtype = rng.randrange(1, 5), DTYPES[seed % len(DTYPES)]
    dims = rng.sample(range(rank), rng.randrange(1, rank + 1))
    largest = [3000, 60, 12, 6][rank - 1]
    common = [rng.randrange(1, largest) for _ in range(rank)]
    shapes = [
        [rng.randrange(largest) if dim in dims else common[dim] for dim in range(rank)]
        for _ in range(rng.choice([1, 4, 150]))  # Tables that fit the parameters, and larger ones.
    ]
    host, items = zip(*(random_item(rng, shape, dtype, device) for shape in shapes), strict=True)
    place = {"dims": dims, "side": rng.choice(["left", "right"]), "batch_first": seed % 3 > 0}
    expected = oxcart.pad(host, value=1, **place)

    for padded in (
        oxcart.pad(items, value=1, **place),
        oxcart.pad(host, value=1, device=device, **place),
    ):
        assert_equal(padded.data, expected.data, device)
        assert_equal(padded.mask, expected.mask, device)
    for unpadded in (
        padded.unpad(),
        padded.unpad("nested").unbind(),
        oxcart.unpad(padded.data, padded.sizes.to(device), **place),
    ):
        for actual, item in zip(unpadded, host, strict=True):
            assert_equal(actual, item, device)


@pytest.mark.parametrize("seed", range(24))
def test_stack_and_cat_from_either_side_of_the_bus(device, seed):
    rng = random.Random(seed)
    dim, dtype, join = rng.randrange(3), rng.choice(DTYPES), rng.choice(["stack", "cat"])
    pairs = [random_item(rng, [3, 3, 37], dtype, device) for _ in range(5)]
    expected = getattr(torch, join)([host for host, _ in pairs], dim)
    for target in (device, torch.device("cpu")):
        batcher = oxcart.Batcher(4, dim=dim, device=target)
        for pair in pairs:
            getattr(batcher, join)({"device": pair[1], "host": pair[0], "either": rng.choice(pair)})
        batcher.flush()
        batcher.close()
        for batch, part in zip(batcher, expected.split(4, dim), strict=True):
            for leaf in batch.values():
                assert_equal(leaf, part, target)


def test_gradients(device, not_fake):
    def fn(*items):
        return tuple(oxcart.pad(items, dims="all", side="left").unpad())

    shapes = (2, 1), (1, 3)
    assert gradcheck(
        fn, [torch.randn(s, dtype=torch.double, device=device).requires_grad_() for s in shapes]
    )


def test_sparse_samples_stay_on_their_device(device, not_fake):
    dense = [torch.eye(3)[:2], torch.eye(3)]
    batch = oxcart.PadCollate()([sample.to(device).to_sparse() for sample in dense])
    assert_equal(batch.to_dense(), oxcart.PadCollate()(dense), device)


def test_mixed_devices_are_named(cuda):
    with pytest.raises(oxcart.BatchError, match=r"item 1 .*cuda:0.*cpu"):
        oxcart.pad([torch.ones(1), torch.ones(1, device=cuda)])


@pytest.mark.unsanitized
def test_offsets_past_32_bits(cuda, not_fake):
    item = torch.arange(251, dtype=torch.uint8, device=cuda).repeat(2**32 // 251 + 9)
    padded = oxcart.pad([item[:5], item[1:]], value=7)
    assert padded.data[1].equal(item[1:])
    assert (padded.data[0, 5:] == 7).all()
    assert padded.mask[1].all() and not padded.mask[0, 5:].any()


@pytest.mark.unsanitized
@pytest.mark.parametrize("count", [3, 500])
def test_it_runs_on_the_current_stream_and_never_waits_for_it(cuda, not_fake, keep_busy, count):
    items = [torch.zeros(n % 7 + 1, 4, device=cuda) for n in range(count)]
    with torch.cuda.stream(stream := torch.cuda.Stream()):
        stream.wait_stream(torch.cuda.default_stream())
        torch._foreach_add_(items, 0)
        oxcart.pad(items).unpad("packed")  # Loading a kernel or growing a cache may wait.
        stream.synchronize()
        keep_busy()
        torch._foreach_add_(items, 1)
        packed = oxcart.pad(items).unpad("packed")
        assert not stream.query()
        assert packed.all()


@pytest.mark.unsanitized
def test_a_plan_is_one_launch(cuda, not_fake):
    items = [torch.ones(n + 1, 4, device=cuda) for n in range(200)]
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        oxcart.pad(items)
        torch.cuda.synchronize()
    on_gpu = [e.name for e in profile.events() if e.device_type == torch.autograd.DeviceType.CUDA]
    [kernel] = [name for name in on_gpu if not name.startswith("Memcpy")]
    assert "copy_by_table" in kernel


def test_chunks_keep_the_devices_peak_near_one_chunk(cuda, not_fake):
    rows = torch.arange(64.0 * 256, device=cuda)[:, None]
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    result = oxcart.chunked(lambda x: x.expand(-1, 1024) + 1, 256, out_device="cpu")(rows)
    assert torch.cuda.max_memory_allocated() - before < 3 << 20  # A chunk is 1 MiB, and all are 64.
    assert_equal(result, rows.cpu().expand(-1, 1024) + 1, torch.device("cpu"))


def test_chunks_are_joined_on_their_device(device):
    rows = torch.arange(70.0).view(10, 7)
    assert_equal(oxcart.chunked(lambda x: x.flip(1), 3)(rows.to(device)), rows.flip(1), device)
