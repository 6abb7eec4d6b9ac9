"""These tests need only torch and pytest. With no GPU, those that can run on the CPU instead."""

import pytest
import torch

import oxcart


@pytest.fixture
def device():
    return torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("cpu")


@pytest.fixture
def cuda(device):
    if device.type != "cuda":
        pytest.skip("needs a GPU")
    return device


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
