"""pad, unpad and Padded."""

import math
import pickle
import random
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from support.compare import assert_same
from support.corpus import DTYPES, patterned
from support.ragged import padded_plainly, parts, random_items
from torch.nn.utils.rnn import pad_sequence

import oxcart
from oxcart import BatchError, pad, unpad

t = torch.tensor


def sequences(*lengths, width=3):
    return [torch.arange(float(n * width)).view(n, width) + 100 * n for n in lengths]


def test_a_padded_batch_has_data_a_mask_and_sizes():
    padded = pad([t([7, 8]), t([1, 2, 3])], value=-100)
    assert_same(padded.data, t([[7, 8, -100], [1, 2, 3]]))
    assert_same(padded.mask, t([[True, True, False], [True, True, True]]))
    assert_same([padded.sizes, padded.lengths], [t([[2], [3]]), t([2, 3])])


@pytest.mark.parametrize("seed", range(300))
def test_random_items_are_padded_and_come_back(seed):
    rng = random.Random(seed)
    items, dims = random_items(rng)
    value, side, step = rng.randrange(2), rng.choice(["left", "right"]), rng.choice([1, 1, 4])
    place = {"dims": dims, "side": side, "batch_first": rng.random() < 0.5}
    padded = pad(items, value=value, multiple_of=step, **place)
    expected = padded_plainly(items, dims, value, side, int(not place["batch_first"]), step)
    assert_same(parts(padded), expected)
    assert padded.data.is_contiguous()

    assert_same(padded.unpad(), items)
    assert_same(unpad(expected[0], expected[2], **place), items)  # From data that is strided.
    assert_same(list(padded.unpad("nested").unbind()), items)
    if len(dims) == 1:
        assert_same(padded.unpad("packed"), torch.cat(items, dims[0]))


@pytest.mark.parametrize("seed", range(20))
def test_it_agrees_with_pad_sequence_and_torch_nested(seed):
    rng = random.Random(seed)
    items = sequences(*(rng.randrange(9) for _ in range(rng.randrange(1, 9))), 4)
    first, side, value = rng.random() < 0.5, rng.choice(["left", "right"]), rng.uniform(-9, 9)
    ours = pad(items, batch_first=first, side=side, value=value)
    assert_same(ours.data, pad_sequence(items, first, value, side))
    for layout in (torch.strided, torch.jagged):
        nested = torch.nested.nested_tensor(items, layout=layout)
        assert_same(pad(nested, value=value).data, torch.nested.to_padded_tensor(nested, value))


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_every_dtype_keeps_its_bits(dtype):
    items = [patterned((n, 2), dtype) for n in (3, 1)]
    padded = pad(items)
    assert_same(padded.unpad(), items)
    assert not padded.data.view(torch.uint8)[1, 1:].any()


@pytest.mark.parametrize(
    ("dtype", "value"),
    [
        (torch.float16, -math.inf),
        (torch.bfloat16, math.nan),
        (torch.float32, -0.0),
        (torch.float8_e5m2, 2.0),
        (torch.complex128, 1 - 2j),
        (torch.int64, 2**62 + 1),
        (torch.int16, -2.0),
        (torch.uint8, np.int64(255)),
        (torch.bool, True),
        (torch.int32, t(7)),
    ],
)
def test_the_padding_is_the_value(dtype, value):
    padded = pad([torch.zeros(0, dtype=dtype)], length=37, value=value)
    assert_same(padded.data[0], torch.as_tensor(value, dtype=dtype).expand(37))


def test_a_large_batch_is_padded_on_several_threads(cleanup):
    cleanup.callback(torch.set_num_threads, torch.get_num_threads())
    torch.set_num_threads(3)
    items = [torch.arange(n, dtype=torch.int32) for n in (1_000_003, 5, 2_000_001)]
    padded = pad(items, value=0x01020304)
    assert_same(parts(padded), padded_plainly(items, value=0x01020304))
    assert_same(padded.unpad("packed"), torch.cat(items))


@pytest.mark.parametrize(
    ("options", "shape"),
    [
        ({"length": 9}, (2, 9, 5)),
        ({"length": 9, "multiple_of": 4}, (2, 12, 5)),
        ({"dims": "all", "multiple_of": 4}, (2, 4, 8)),
        ({"dims": (-1, 0), "length": (7, None), "multiple_of": (1, 2)}, (2, 4, 7)),
    ],
)
def test_the_padded_size_can_be_chosen(options, shape):
    assert pad(sequences(2, 3, width=5), **options).data.shape == shape


def test_empty_items_keep_their_place_and_shape():
    for lengths in ((0, 2), (0, 0)):
        padded = pad(sequences(*lengths))
        assert padded.data.shape == (2, max(lengths), 3)
        assert not padded.mask[0].any()
        assert_same(padded.unpad(), sequences(*lengths))


def test_no_items_give_an_empty_batch():
    padded = pad([])
    empty = torch.zeros(0, 0)
    assert_same(parts(padded), (empty, empty.bool(), torch.zeros(0, 1).long()))
    assert padded.unpad() == unpad(padded.data, []) == []
    assert padded.unpad("packed").shape == (0,)
    assert padded.unpad("nested").size(0) == 0


def test_channels_may_come_before_time():
    items = [torch.ones(2, 3, 4, 4), torch.ones(2, 5, 4, 4)]
    first, second = pad(items, dims=1), pad(items, dims=1, batch_first=False)
    assert (first.data.shape, first.mask.shape) == ((2, 2, 5, 4, 4), (2, 2, 5))
    assert_same(second.data, first.data.transpose(0, 1))


def test_items_without_dims_are_stacked():
    padded = pad([t(1), t(2)], dims="all")
    assert_same(
        [padded.data, padded.mask, padded.unpad()], [t([1, 2]), t([True] * 2), [t(1), t(2)]]
    )


@pytest.mark.parametrize(
    "items",
    [
        [[1, 2], [3], []],
        (t([1, 2]), np.array([3], ">i8"), np.zeros(0, "i8")),
        [np.array([2, 1])[::-1], np.array([3])[::-1], []],
        [np.broadcast_to(np.array([1, 2]), (2,)), (3,), range(0)],
        iter([t([1, 2]), t([3]), t([]).long()]),
    ],
    ids=["lists", "arrays", "mixed", "odd", "iterator"],
)
@pytest.mark.filterwarnings("error")
def test_lists_and_arrays_work_like_tensors(items):
    padded = pad(items, device=torch.device("cpu"))
    assert_same(padded.data, t([[1, 2], [3, 0], [0, 0]]))
    assert_same(
        unpad(padded.data.numpy(), np.array([2, 1, 0], "u1"), layout="packed"), t([1, 2, 3])
    )


def test_lists_of_ints_and_floats_go_together():
    assert_same(pad([[1], [0.5, 2]]).data, t([[1, 0], [0.5, 2]]).double())


def test_pythons_floats_are_not_narrowed():
    assert pad([[1800000060.25, 1e300], [2**24 + 1]]).data.tolist() == [
        [1800000060.25, 1e300],
        [2**24 + 1, 0],
    ]
    assert_same(pad([[np.float32(1)]]).data, t([[1.0]]))


def test_results_share_no_memory_with_their_inputs():
    item = torch.ones(2)
    padded = pad([item])
    padded.unpad()[0].zero_()
    padded.unpad("packed").zero_()
    assert padded.data.all()
    padded.data.zero_()
    assert item.all()


def test_like_puts_the_same_raggedness_on_other_data():
    padded = pad([torch.ones(2, 3), torch.ones(2, 1)], dims=1, side="left")
    output = padded.like(torch.arange(30).view(2, 5, 3))
    assert_same(output.unpad(), [output.data[0], output.data[1, :, 2:]])
    assert_same(output.mask, padded.mask[:, :1].expand(2, 5, 3))
    with pytest.raises(BatchError, match=r"\(2, 2, 4\).*\(2, 2, 3\)"):
        padded.like(torch.ones(2, 2, 4))


def test_a_padded_can_be_pickled_and_sent(server, remote):
    padded = pad(sequences(1, 2), side="left", batch_first=False)
    server.define("echo", lambda x: x)
    for copy in (pickle.loads(pickle.dumps(padded)), remote.echo(padded)):
        assert_same(copy, padded)


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("sparse_dims", [1, 2])
def test_sparse_items_give_sparse_data(side, sparse_dims):
    dense = [torch.arange(6.0).view(2, 3) % 2, torch.zeros(3, 1)]
    padded = pad([item.to_sparse(sparse_dims) for item in dense], dims="all", side=side)
    data, mask, _ = padded_plainly(dense, (0, 1), side=side)
    assert padded.data.is_sparse
    assert_same([padded.data.to_dense(), padded.mask], [data, mask])


SEQUENCE = torch.zeros(2, 3)


@pytest.mark.parametrize(
    ("odd", "options", "message"),
    [
        (torch.zeros(2), {}, r"item 2 .*\(2,\).*\(2, 3\).*ranks"),
        (SEQUENCE.double(), {}, "item 2 is float64.*float32.*dtypes"),
        (np.zeros((2, 3)), {}, "item 2 is float64.*float32.*dtypes"),
        (SEQUENCE.to("meta"), {}, "item 2 is neither on the CPU"),
        (SEQUENCE.to_sparse(), {}, "item 2 is sparse.*layouts"),
        (torch.zeros(2, 4), {}, r"item 2 .*\(2, 4\).*\(2, 3\).*dim 1"),
        (torch.zeros(5, 3), {"length": 4}, "item 2 has size 5 .*length is only 4"),
        (SEQUENCE, {"dims": 2}, "dims has 2"),
        (SEQUENCE, {"dims": (0, -2)}, "twice"),
        (SEQUENCE, {"length": (4, 4)}, "length"),
        (SEQUENCE, {"value": 1j}, "float32"),
        (SEQUENCE, {"value": 1e300}, "float32"),
    ],
)
def test_a_misfit_is_named_with_its_values(odd, options, message):
    with pytest.raises(BatchError, match=message):
        pad([SEQUENCE, SEQUENCE, odd], **options)


@pytest.mark.parametrize(
    ("dtype", "value"),
    [
        (torch.uint8, -100),
        (torch.uint8, 256),
        (torch.int64, 0.5),
        (torch.bool, 2),
        (torch.int32, math.nan),
        (torch.float8_e4m3fn, -math.inf),
        (torch.float16, 50257),
        (torch.float64, 2**53 + 1),
        (torch.float32, 1e-60),
    ],
)
def test_a_value_is_never_cast_to_something_else(dtype, value):
    with pytest.raises(BatchError, match="padding value"):
        pad([torch.zeros(1, dtype=dtype)], value=value)


@pytest.mark.parametrize(
    ("options", "error"),
    [
        ({"side": "top"}, ValueError),
        ({"dims": "some"}, ValueError),
        ({"dims": 0.5}, TypeError),
        ({"multiple_of": 0}, ValueError),
        ({"length": -1}, ValueError),
        ({"length": 2**62}, ValueError),
        ({"value": "0"}, TypeError),
        ({"value": 2**70}, ValueError),
        ({"batch_first": "no"}, TypeError),
        ({"device": "gpu"}, ValueError),
    ],
)
def test_a_bad_option_is_named(options, error):
    with pytest.raises(error, match=next(iter(options))):
        pad([SEQUENCE], **options)


def test_an_item_that_is_no_array_is_named():
    with pytest.raises(TypeError, match="item 1, a str"):
        pad([t([1]), "text"])


@pytest.mark.parametrize("layout", ["list", "nested", "packed"])
@pytest.mark.parametrize(
    ("sizes", "message"),
    [
        ([1, -1], "item 1 has size -1.*0 to 3"),
        ([1, 4], "item 1 has size 4.*0 to 3"),
        ([1, 2, 3], r"\(3,\).*\(2, 1\)"),
        ([[1, 2], [1, 2]], r"\(2, 2\).*\(2, 1\)"),
        ([1.0, 2.5], "integers, not float64"),
        ([True, False], "integers, not bool"),
    ],
)
def test_wrong_sizes_are_named(sizes, message, layout):
    with pytest.raises(BatchError, match=message):
        unpad(torch.zeros(2, 3, 2), sizes, layout=layout)


def test_only_one_ragged_dim_can_be_packed():
    with pytest.raises(BatchError, match="one ragged dim"):
        pad([SEQUENCE], dims="all").unpad("packed")


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without CUDA")
@pytest.mark.parametrize("device", ["cuda", torch.device("cuda:1"), ["cuda:0", "cuda:1"]], ids=str)
def test_asking_for_cuda_where_there_is_none_fails_at_once(server, device):
    uses = [
        lambda: oxcart.Batching(4, device=device),
        lambda: server.define("f", print, device=device, workers=2),
    ]
    if not isinstance(device, list):
        uses += [
            lambda: oxcart.Batcher(4, device=device),
            lambda: pad([SEQUENCE], device=device),
            lambda: oxcart.chunked(print, 4, out_device=device),
        ]
    for use in uses:
        with pytest.raises(ValueError, match=r"cuda.*no CUDA"):
            use()


def test_plain_numbers_take_the_dtype_of_the_arrays_beside_them():
    assert_same(pad([np.zeros(1), [0.1]]).data, t([[0], [0.1]], dtype=torch.float64))
    assert_same(pad([t([1.0]), [0.1]]).data, t([[1], [0.1]]))
    assert_same(pad([[255], np.zeros(1, "u1")]).data, t([[255], [0]], dtype=torch.uint8))


@pytest.mark.parametrize(
    "items",
    [
        [[0.5], [2**53 + 1]],
        [[0.5], [0.5, 2**53 + 1]],
        [t([0.5]), [2**24 + 1]],
        [t([0.5]), [1e300]],
        [t([0.5]), [1800000060.25]],
        [t([1]), [0.5]],
        [np.zeros(1, "u1"), [-1]],
        [np.zeros(1, "u8"), [-1]],
    ],
)
def test_plain_numbers_that_the_dtype_would_change_are_refused(items):
    with pytest.raises(BatchError, match=r"item 1 .*cannot hold"):
        pad(items)


def test_a_masked_array_is_refused():
    with pytest.raises(TypeError, match="masked"):
        pad([np.ma.array([1, 2], mask=[0, 1])])


def test_where_torch_is_not_installed_results_are_numpy_arrays():
    script = Path(__file__).parent / "support" / "padding_on_numpy.py"
    # Without -P, modules beside the script would hide those of the standard library.
    run = subprocess.run([sys.executable, "-P", script], capture_output=True, text=True)
    assert (run.stdout, run.stderr) == ("passed\n", "")


IMPORTS_NO_TORCH = """
import sys, numpy, oxcart
batcher = oxcart.Batcher(1)
batcher.stack(oxcart.chunked(numpy.negative, 2)(numpy.ones(3)))
print(type(batcher.get()).__name__, "torch" in sys.modules, type(oxcart.pad([[1]]).data).__name__)
"""


def test_torch_is_imported_only_for_a_result_that_is_a_tensor():
    run = subprocess.run([sys.executable, "-c", IMPORTS_NO_TORCH], capture_output=True, text=True)
    assert (run.stdout, run.stderr) == ("ndarray False Tensor\n", "")


def test_a_padded_of_numpy_arrays_stays_so_beside_torch():
    padded = oxcart.Padded(*(part.numpy() for part in parts(pad([[1], [2, 3]]))))
    assert_same(padded.like(padded.data * 2).unpad(), [np.array([2]), np.array([4, 6])])
    assert_same(parts(padded.like(torch.ones(2, 2)))[1], t([[True, False], [True, True]]))


@pytest.mark.parametrize("position", [0, 1])
def test_each_item_is_checked_for_what_its_memory_does_not_show(position):
    def beside_plain(odd):
        items = [torch.ones(2, dtype=odd.dtype)]
        items.insert(position, odd)
        return pad(items).data[position]

    for lazy in (t([1.0, 2.0])._neg_view(), t([1j, 2]).conj(), torch._efficientzerotensor(2)):
        assert_same(beside_plain(lazy), lazy.clone())
    for nbytes in (0, 8):
        shrunk = torch.ones(3)[1:]
        shrunk.untyped_storage().resize_(nbytes)
        with pytest.raises(oxcart.EncodeError, match="freed or shrunk"):
            beside_plain(shrunk)
    with pytest.raises(BatchError, match=f"item {position} is a nested tensor"):
        beside_plain(torch.nested.nested_tensor([torch.ones(1)]))


def test_dtypes_that_dlpack_does_not_tell_apart_still_differ():
    with pytest.raises(BatchError, match=r"item 1 is uint4.*dtypes"):
        pad([torch.zeros(1, dtype=dtype) for dtype in (torch.uint8, torch.uint4)])
