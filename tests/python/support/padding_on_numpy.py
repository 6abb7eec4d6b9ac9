"""Pads, batches and chunks in a process that cannot import torch."""

import pickle
import sys

sys.modules["torch"] = None

import numpy as np  # noqa: E402

import oxcart  # noqa: E402


def check(actual, expected, dtype):
    assert type(actual) is np.ndarray, type(actual)
    assert (actual.tolist(), actual.dtype) == (expected, np.dtype(dtype)), actual


def refusal(error, action):
    try:
        action()
    except error as raised:
        return str(raised)
    raise AssertionError("nothing was raised")


def pad_and_unpad():
    padded = oxcart.pad([np.array([8, 7], ">i2")[::-1], [1, 2, 3], []], value=-1, device="cpu")
    check(padded.data, [[7, 8, -1], [1, 2, 3], [-1, -1, -1]], "i2")
    check(padded.mask, [[1, 1, 0], [1, 1, 1], [0, 0, 0]], bool)
    check(padded.lengths, [2, 3, 0], "i8")
    check(pickle.loads(pickle.dumps(padded)).unpad("packed"), [7, 8, 1, 2, 3], "i2")
    check(padded.like(padded.data * 0.5).unpad()[0], [3.5, 4], "f8")
    check(oxcart.unpad(padded.data.T, [1, 0, 2], batch_first=False, side="left")[2], [-1, -1], "i2")
    check(oxcart.pad([]).data, [], "f8")

    grids = oxcart.pad([np.ones((1, 2), "f2"), np.ones((1, 1), "f2")], dims=1)
    check(grids.like(np.ones((2, 2, 2))).mask, [[[1, 1], [1, 1]], [[1, 0], [1, 0]]], bool)
    check(grids.unpad()[1], [[1]], "f2")
    data, mask = oxcart.to_tensor_mask([[[1, 2]], [[3], [4]]])
    check(data, [[[1, 2], [0, 0]], [[3, 0], [4, 0]]], "i8")
    check(mask, (data > 0).tolist(), bool)


def bad_input():
    def pad(*items):
        return lambda: oxcart.pad(items)

    assert "dtypes" in refusal(oxcart.BatchError, pad(np.ones(1), np.ones(1, "f4")))
    assert "cannot hold" in refusal(oxcart.BatchError, pad(np.ones(1, "u1"), [-1]))
    assert "cannot hold" in refusal(oxcart.BatchError, pad([0.5, 2**53 + 1]))
    for odd in ("text", np.array(["a"]), np.array([None]), [[1], [2, 3]], [2**70], None):
        assert "item 1" in refusal(TypeError, pad([1], odd))


def collate():
    samples = [{"x": np.ones(1, "u1"), "y": 1, "z": "a"}, {"x": [-1, 2], "y": 0.5, "z": "b"}]
    batch = oxcart.PadCollate()(samples)
    check(batch["x"], [[1, 0], [-1, 2]], "i8")
    check(batch["y"], [1, 0.5], "f8")
    assert batch["z"] == ["a", "b"]


def batcher():
    batcher = oxcart.Batcher(2, pad={"tokens": oxcart.Pad()}, values="stack")
    batcher.stack({"tokens": [1], "id": 7, "state": np.zeros(1, "f4")})
    batcher.stack({"tokens": np.array([2, 3], "i4"), "id": 8, "state": np.ones(1, "f4")})
    batch = batcher.get()
    check(batch["tokens"].unpad("packed"), [1, 2, 3], "i4")
    check(batch["id"], [7, 8], "i8")
    check(batch["state"], [[0], [1]], "f4")


def chunks():
    def tighten(rows, padded):
        return rows * 2, oxcart.pad(padded.unpad(), value=9)

    rows, padded = oxcart.chunked(tighten, 2)(np.arange(3), oxcart.pad([[1], [2], [3, 4]]))
    check(rows, [0, 2, 4], "i8")
    check(padded.data, [[1, 9], [2, 9], [3, 4]], "i8")
    check(padded.mask, [[1, 0], [1, 0], [1, 1]], bool)


for part in (pad_and_unpad, bad_input, collate, batcher, chunks):
    part()
assert "oxcart[torch]" in refusal(ImportError, lambda: oxcart.pad([[1]]).unpad("nested"))
print("passed")
