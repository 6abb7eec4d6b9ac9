"""Functions and batchers with a device."""

import math
import re
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import fake_cuda
import numpy as np
import pytest
import torch

import oxcart


@pytest.mark.parametrize("batch", [None, oxcart.Batching(4)], ids=["plain", "batched"])
def test_tensors_arrive_on_the_functions_device_and_return_to_the_cpu(
    server, remote, device, batch
):
    def negate(x, tag):
        return {
            "y": -x["dense"],
            "sparse": x["sparse"],
            "where": str(x["dense"].device),
            "tag": tag,
        }

    server.define("negate", negate, batch=batch, device=device)
    for source in (device, "cpu"):
        for size in (0, 3, 100_000):
            x = torch.arange(2.0 * size).to(source).view(2, size).t()
            eye = torch.eye(2).to(source)
            sparse = eye if fake_cuda.IS_WANTED else eye.to_sparse()  # It has no sparse ones.
            reply = remote.negate({"dense": x, "sparse": sparse}, "a")
            assert (reply["where"], reply["tag"]) == (str(device), "a")
            assert reply["y"].equal(-x.cpu())
            assert reply["sparse"].to_dense().equal(torch.eye(2))


@pytest.mark.filterwarnings("ignore:Sparse CSR tensor support")
def test_invalid_sparse_indices_leave_the_device_usable(server, remote, device, not_fake):
    server.define("echo", lambda x: x, device=device)
    csr = torch.eye(2).to_sparse_csr()
    assert remote.echo(csr).to_dense().equal(torch.eye(2))
    csr.col_indices()[0] = 99
    with pytest.raises(oxcart.EncodeError, match="invalid sparse CSR"):
        remote.echo(csr)
    assert remote.echo(torch.ones(1)) == 1


def test_a_sparse_result_is_downloaded(server, remote, device, not_fake):
    server.define("double", lambda x: 2 * x, batch=oxcart.Batching(2, device=device))
    assert remote.double(torch.eye(2).to_sparse()).to_dense().equal(2 * torch.eye(2))


def test_an_async_handler_gets_its_device(server, remote, device):
    @server.define("double", batch=oxcart.Batching(4, device=device))
    async def double(x):
        assert x.device == device
        return 2 * x

    futures = [remote.double.submit(torch.tensor(n)) for n in range(50)]
    assert [future.result() for future in futures] == list(range(0, 100, 2))


def test_a_handler_may_move_its_batch_itself(server, remote, device):
    server.define("double", lambda x: 2 * x.to(device), batch=oxcart.Batching(4))
    assert remote.double(torch.ones(3)).equal(torch.full((3,), 2.0))


def test_a_pinned_buffer_is_not_reused_while_the_stream_is_busy(device, keep_busy):
    batcher, sums = oxcart.Batcher(1, device=device), []
    keep_busy()
    for value in range(1, 9):
        batcher.stack(torch.full((1 << 22,), value))
        batch = batcher.get()
        sums.append((batch == value).sum())
    assert torch.stack(sums).tolist() == [1 << 22] * 8


def test_a_reply_is_sent_only_once_it_has_been_computed(server, remote, device, keep_busy):
    output = torch.zeros(1, 1 << 16, device=device)

    @server.define("copy", batch=oxcart.Batching(1, device=device))
    def copy(x):
        keep_busy()
        return output.copy_(x)

    futures = [remote.copy.submit(torch.full((1 << 16,), float(n))) for n in range(1, 5)]
    assert [future.result().unique().tolist() for future in futures] == [[1], [2], [3], [4]]


def test_an_argument_is_captured_behind_its_streams_work(server, remote, device, keep_busy):
    server.define("echo", lambda x: x)
    x = torch.zeros(1000, device=device)
    keep_busy()
    future = remote.echo.submit(x.add_(1))
    x.zero_()
    assert future.result().all()


def test_ragged_calls_from_many_callers(server, remote, device):
    batching = oxcart.Batching(8, pad={"x": oxcart.Pad(multiple_of=8)}, sizes=(4, 8), device=device)

    @server.define("scale", batch=batching, workers=2)
    def scale(x):
        assert (x.data.device, x.mask.device, x.sizes.device.type) == (device, device, "cpu")
        return x.like(x.data * x.mask.sum(1, keepdim=True))

    def ask(length):
        return remote.scale(torch.ones(length)).tolist()

    with ThreadPoolExecutor(16) as pool:
        assert list(pool.map(ask, range(100))) == [[length] * length for length in range(100)]


def test_each_worker_has_its_device(server, remote, device):
    devices = [device, torch.device("cpu")]
    devices += [torch.device("cuda", index) for index in range(1, torch.cuda.device_count())]
    everyone = threading.Barrier(len(devices), timeout=30)

    @server.define("where", batch=oxcart.Batching(1, device=devices), workers=len(devices))
    def where(x):
        everyone.wait()
        return str(x.device)

    futures = [remote.where.submit(torch.ones(1)) for _ in devices]
    assert sorted(future.result() for future in futures) == sorted(map(str, devices))
    with pytest.raises(ValueError, match="one for each worker"):
        server.define("other", print, device=devices)


def test_collected_arrays_and_numbers_reach_the_device(server, remote, cuda):
    batcher = oxcart.Batcher(
        2, device="cuda", capacity=1, values="stack", pad={"ids": oxcart.Pad()}
    )
    server.collect("add", batcher)
    for n in (1, 2):
        remote.add({"obs": np.full(3, n), "n": n, "ids": torch.ones(n)})
    batch = batcher.get(30)
    assert {batch["obs"].device, batch["n"].device, batch["ids"].data.device} == {cuda}
    assert (batch["obs"].sum(), batch["n"].sum(), batch["ids"].mask.sum()) == (9, 3, 3)


def test_threads_on_streams_of_their_own_fill_one_batch(cuda, keep_busy):
    batcher = oxcart.Batcher(4, device=cuda, pad={"ragged": oxcart.Pad()})

    def add(n):
        with torch.cuda.stream(torch.cuda.Stream()):
            keep_busy()
            batcher.stack(
                {
                    "dense": torch.full((9,), n, device=cuda),
                    "ragged": torch.full((n,), n, device=cuda),
                }
            )

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(add, range(1, 5)))
    with torch.cuda.stream(torch.cuda.Stream()):
        batch = batcher.get()
        assert (batch["dense"].sum(), batch["ragged"].data.sum()) == (90, 30)


def test_a_device_that_is_not_there_is_refused(cuda):
    with pytest.raises(ValueError, match="cuda:99"):
        oxcart.Batching(4, max_wait=math.inf, device="cuda:99")


@pytest.mark.unsanitized
def test_the_manuals_cuda_graph_example(cuda, not_fake):
    page = (Path(__file__).parents[2] / "docs/gpu.md").read_text()
    code = "\n".join(re.findall(r"^```python\n(.*?)^```", page, re.DOTALL | re.MULTILINE))
    names = {}
    exec(code, names)
    assert sorted(names["graphs"]) == [8, 32, 128]
    names["peer"].close()
