"""Work stays on the device and the stream that it was asked for."""

import asyncio
import logging
import os
import signal
import subprocess
import sys
import threading
from pathlib import Path

import pytest
import torch

import oxcart
from oxcart import _accelerator


def serve_on_the_second_gpu():
    with oxcart.Peer("peer", timeout=60) as peer:
        peer.define("negate", torch.neg, batch=oxcart.Batching(2, device="cuda:1"))
        peer.define("move", lambda x: x.to("cuda:1"))
        batcher = oxcart.Batcher(1, device="cuda:1")
        for value in range(3):
            assert peer.call("peer", "negate", torch.tensor(value)) == -value
            assert peer.call("peer", "move", torch.tensor(value)) == value
            batcher.stack(torch.ones(3))
            batcher.get()
        oxcart.Broker(peer)
        group = oxcart.Group(peer, "g", broker="peer", backend="oxcart")
        assert group.all_reduce(torch.ones(1, device="cuda:1")).result().tolist() == [1]


def test_no_context_is_made_on_another_fake_gpu(fake):
    fake.contexts.clear()
    serve_on_the_second_gpu()
    assert fake.contexts == {1}


@pytest.mark.unsanitized
def test_no_context_is_made_on_another_gpu(second_gpu, not_fake):
    program = f"""
import sys, torch
sys.path.insert(0, {str(Path(__file__).parent)!r})
from test_devices import serve_on_the_second_gpu
serve_on_the_second_gpu()
assert not torch._C._cuda_hasPrimaryContext(0)
"""
    subprocess.run([sys.executable, "-c", program], check=True, timeout=120)


def test_one_thread_sends_all_the_replies_of_a_worker(server, remote, cuda, monkeypatch):
    waiters, wait = set(), _accelerator.Event.wait

    def note_and_wait(event):
        waiters.add(threading.get_native_id())
        wait(event)

    monkeypatch.setattr(_accelerator.Event, "wait", note_and_wait)
    server.define("negate", torch.neg, batch=oxcart.Batching(1, device=cuda))
    assert [remote.negate(torch.tensor(n)) for n in range(5)] == [0, -1, -2, -3, -4]
    assert len(waiters) == 1


def test_a_batch_is_kept_from_reuse_on_the_stream_that_gets_it(fake, cuda):
    batcher = oxcart.Batcher(1, device=cuda)
    batcher.stack(torch.ones(3))
    fake.recorded.clear()
    with torch.cuda.stream(stream := torch.cuda.Stream()):
        batch = batcher.get()
        assert batch.tolist() == [[1, 1, 1]]
    batch.record_stream(other := torch.cuda.Stream())
    assert fake.recorded == [(stream, True), (other, True)]


@pytest.mark.parametrize("is_async", [False, True], ids=["sync", "async"])
def test_a_handler_starts_on_the_device_and_stream_of_define(
    server, remote, second_gpu, keep_busy, is_async
):
    def work(x):
        assert torch.cuda.current_stream() == stream
        x = x.to(torch.cuda.current_device())
        keep_busy()
        return x + 1, x.device.index

    async def work_later(x):
        await asyncio.sleep(0)
        return work(x)

    with torch.cuda.stream(stream := torch.cuda.Stream(second_gpu)):
        server.define("add", work_later if is_async else work)
        server.define("where", torch.cuda.current_device, device="cuda:0")
    assert remote.add(torch.tensor(1)) == (2, 1)
    assert remote.where() == 0


def test_an_async_handler_keeps_its_own_stream(server, remote, cuda):
    @server.define("hold")
    async def hold():
        with torch.cuda.stream(stream := torch.cuda.Stream()):
            for _ in range(20):
                await asyncio.sleep(0.001)
                assert torch.cuda.current_stream() == stream

    for future in [remote.hold.submit() for _ in range(3)]:
        future.result()


def test_a_signal_handler_may_close_a_batcher_in_the_middle_of_an_upload(cuda, monkeypatch):
    batcher, upload = oxcart.Batcher(2, device=cuda), _accelerator.upload

    def interrupted(*args):
        signal.raise_signal(signal.SIGUSR1)
        return upload(*args)

    monkeypatch.setattr(_accelerator, "upload", interrupted)
    before = signal.signal(signal.SIGUSR1, lambda *_: batcher.close())
    try:
        batcher.cat(torch.arange(3))
    finally:
        signal.signal(signal.SIGUSR1, before)
    assert [batch.tolist() for batch in batcher] == [[0, 1], [2]]


def test_an_error_of_the_device_reaches_the_caller(server, remote, cuda, monkeypatch):
    def fail(*_):
        raise torch.OutOfMemoryError("no room")

    server.define("negate", torch.neg, device=cuda)
    with monkeypatch.context() as patch:
        patch.setattr(_accelerator, "allocate", fail)
        with pytest.raises(oxcart.RemoteError, match="OutOfMemoryError: no room"):
            remote.negate(torch.ones(1))
        with pytest.raises(RuntimeError, match="OutOfMemoryError: no room"):
            oxcart.Batcher(1, device=cuda).stack(torch.ones(1))
    assert remote.negate(torch.ones(1)) == -1


def test_copies_go_through_operators_where_the_kernel_cannot_run(cuda, monkeypatch, caplog):
    monkeypatch.setattr(torch.version, "hip", "7.0")
    _accelerator._log_once.cache_clear()
    items = [torch.ones(n, dtype=torch.complex128, device=cuda) for n in (1, 2)]
    with caplog.at_level(logging.INFO, "oxcart"):
        assert oxcart.pad(items, value=3 - 4j).data.tolist() == [[1, 3 - 4j], [1, 1]]
    assert caplog.text.count("ROCm") == 1


@pytest.mark.unsanitized
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_may_drop_a_batcher(cuda):
    batcher = oxcart.Batcher(1, device=cuda)
    batcher.stack(torch.ones(3))
    if (child := os.fork()) == 0:
        del batcher
        os._exit(0)
    assert os.waitpid(child, 0)[1] == 0
    assert batcher.get().tolist() == [[1, 1, 1]]


_EXITS_WHILE_SERVING = """
import sys
sys.path.insert(0, sys.argv[1])
import conftest, oxcart, torch
peer = oxcart.Peer("peer")
peer.define("negate", torch.neg, batch=oxcart.Batching(1, device="cuda"))
futures = [peer.submit("peer", "negate", torch.ones(9)) for _ in range(500)]
futures[3].result()
batcher = oxcart.Batcher(1, device="cuda")
batcher.stack(torch.ones(3))
"""


@pytest.mark.unsanitized
def test_python_exits_cleanly_with_work_on_the_device(cuda):
    command = [sys.executable, "-c", _EXITS_WHILE_SERVING, Path(__file__).parent]
    ended = subprocess.run(command, capture_output=True, text=True, timeout=120, check=False)
    assert (ended.returncode, ended.stderr) == (0, "")
