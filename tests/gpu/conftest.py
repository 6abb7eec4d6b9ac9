"""These tests need only torch and pytest.

With no GPU, those that can run on the CPU instead, and `test_rehearsal.py` runs them once more on
the GPUs of `fake_cuda.py`.
"""

import fake_cuda
import fake_nccl
import pytest
import torch

import oxcart

if fake_cuda.IS_WANTED:
    fake_cuda.install()
    fake_nccl.install()


@pytest.fixture
def device():
    return torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("cpu")


@pytest.fixture
def cuda(device):
    if device.type != "cuda":
        pytest.skip("needs a GPU")
    return device


@pytest.fixture
def second_gpu(cuda):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    return torch.device("cuda", 1)


@pytest.fixture
def not_fake():
    if fake_cuda.IS_WANTED:
        pytest.skip("the fake GPUs cannot do this")


@pytest.fixture
def fake():
    if not fake_cuda.IS_WANTED:
        pytest.skip("looks inside the fake GPUs")
    return fake_cuda


@pytest.fixture
def keep_busy(device):
    """Queues about a fifth of a second of work on the current stream."""
    return lambda: device.type == "cuda" and torch.cuda._sleep(400_000_000)


@pytest.fixture
def server():
    with oxcart.Peer("server", timeout=60) as peer:
        yield peer


@pytest.fixture
def remote(server):
    with oxcart.Peer(timeout=60) as client:
        client.connect(server.listen())
        yield client.remote("server")
