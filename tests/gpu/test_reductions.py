"""Reductions of tensors on the device, with one member for each GPU."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import fake_cuda
import pytest
import torch

import oxcart


@pytest.fixture(params=["nccl", "gloo", "oxcart"])
def members(request, device):
    """Each member's group and device. NCCL allows a GPU only one."""
    if request.param == "nccl":
        request.getfixturevalue("cuda")
    if request.param == "gloo":
        request.getfixturevalue("not_fake")
    devices = [torch.device("cuda", index) for index in range(torch.cuda.device_count())]
    if request.param != "nccl" and len(devices) < 2:
        devices = [device] * 2
    with ExitStack() as stack:
        broker = stack.enter_context(oxcart.Peer("broker"))
        oxcart.Broker(broker)
        address, groups = broker.listen(), []
        for _ in devices:
            peer = stack.enter_context(oxcart.Peer())
            peer.connect(address)
            groups.append(oxcart.Group(peer, "g", min_size=len(devices), backend=request.param))
        yield list(zip(groups, devices, strict=True))


@pytest.mark.unsanitized
def test_a_tree_is_reduced_where_it_is(members, keep_busy):
    futures = []
    for rank, (group, device) in enumerate(members):
        keep_busy()
        tree = {"device": torch.full((1 << 20,), rank + 1.0, device=device), "host": torch.ones(2)}
        futures.append(group.all_reduce(tree, op="mean"))
    for future, (_, device) in zip(futures, members, strict=True):
        result = future.result()
        assert result["device"].device == device
        assert result["device"].unique().tolist() == [(len(members) + 1) / 2]
        assert result["host"].tolist() == [1, 1]


@pytest.mark.unsanitized
def test_learners_on_the_device_keep_the_same_weights(members):
    def train(member):
        group, device = member
        model = torch.nn.Linear(8, 8, device=device)
        accumulator = oxcart.Accumulator(group, model, torch.optim.Adam(model.parameters()), clip=1)
        while accumulator.version < 5:
            if fake_cuda.IS_WANTED:  # Autograd cannot run there.
                for parameter in model.parameters():
                    parameter.grad = torch.randn_like(parameter)
            else:
                model(torch.randn(4, 8, device=device)).square().mean().backward()
            accumulator.step(4)
        return model.weight.tolist(), accumulator.samples

    with ThreadPoolExecutor(len(members)) as pool:
        first, *others = pool.map(train, members)
    assert first[1] == 4 * len(members)
    assert others == [first] * len(others)
