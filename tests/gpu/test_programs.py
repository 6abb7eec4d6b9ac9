"""Actors, weights, mixed precision and the moolib layer, with their models on the device."""

import os
import re
import signal
import time
from pathlib import Path

import pytest
import torch

import oxcart
from oxcart import moolib

pytestmark = pytest.mark.usefixtures("not_fake")


class Table:
    def __init__(self, device):
        rows = torch.arange(10.0, device=device)
        batching = oxcart.Batching(4, device=device)
        oxcart.current_peer().define("look_up", lambda index: rows[index], batch=batching)


def test_an_actor_uses_the_device_after_its_parent_has_and_again_after_a_kill(device):
    assert torch.ones(1, device=device).item() == 1
    with oxcart.spawn(Table, args=(device,), restarts=1, retries=1) as table:
        assert table.look_up(torch.tensor(3)) == 3
        os.kill(oxcart.processes(table)[0].pid, signal.SIGKILL)
        assert table.look_up(torch.tensor(4)) == 4


def test_a_failed_assertion_on_the_device_fails_calls_and_not_the_process(cuda):
    with oxcart.spawn(Table, args=(cuda,)) as table:
        assert table.look_up(torch.tensor(3)) == 3
        for future in [table.look_up.submit(torch.tensor(99)) for _ in range(20)]:
            with pytest.raises(oxcart.RemoteError, match="device-side assert"):
                future.result(60)
        with pytest.raises(oxcart.RemoteError, match="device-side assert"):
            table.look_up(torch.tensor(3))


def test_weights_go_from_one_model_to_another_behind_the_streams_work(server, device, keep_busy):
    model = torch.nn.Linear(512, 512, device=device).requires_grad_(False)
    policy = torch.nn.Linear(512, 512, device=device, dtype=torch.bfloat16)
    with oxcart.Peer() as actor:
        actor.connect(server.listen())
        weights = actor.subscribe("server", "weights")
        for version in 1, 2:
            keep_busy()
            model.weight.fill_(version)
            server.publish("weights", model.state_dict())
            model.weight.zero_()
            assert weights.load_into(policy, newer_than=version - 1, timeout=60) == version
            assert policy.weight.device == device
            assert policy.weight.unique().tolist() == [version]


def test_the_manuals_loop_in_mixed_precision(cuda, monkeypatch, tmp_path):
    monkeypatch.setenv("RUN_FOLDER", str(tmp_path))
    page = (Path(__file__).parents[2] / "docs/ddp.md").read_text()
    names = {}
    exec("\n".join(re.findall(r"^```python\n(.*?)^```", page, re.DOTALL | re.MULTILINE)), names)
    assert next(names["model"].parameters()).device == cuda
    assert names["accumulator"].version == 40
    names["accumulator"].load_state_dict(torch.load(names["path"], weights_only=True))
    names["peer"].close()
    names["broker"].close()


def linked_rpcs(count):
    address, rpcs = f"ipc://{moolib.create_uid()}", [moolib.Rpc() for _ in range(count)]
    rpcs[0].set_name("broker")
    rpcs[0].listen(address)
    for rpc in rpcs[1:]:
        rpc.connect(address)
    return rpcs


def test_moolib_batches_calls_on_the_device(device):
    host, client = linked_rpcs(2)
    host.define("double", lambda x: (2 * x, str(x.device)), batch_size=2, device=str(device))
    futures = [client.async_("broker", "double", torch.tensor(x, device=device)) for x in (1, 2)]
    assert [future.result() for future in futures] == [(2, str(device)), (4, str(device))]


def test_moolib_shares_a_model_and_its_gradients_on_the_device(device):
    host, *rpcs = linked_rpcs(3)
    groups = [moolib.Group(rpc, "g") for rpc in rpcs]
    weights = [torch.full((3,), n, device=device, requires_grad=True) for n in (1.0, 3.0)]
    members = [moolib.Accumulator("a", [w], [], g) for w, g in zip(weights, groups, strict=True)]
    polled = [moolib.Broker(host), *groups, *members]

    def poll_until(condition):
        deadline = time.monotonic() + 60
        while not all(map(condition, members)):
            assert time.monotonic() < deadline
            for each in polled:
                each.update()
            for member in members:
                if member.wants_state():
                    member.set_state({})
                if member.has_new_state():
                    member.state()

    poll_until(lambda each: each.wants_gradients() and all(len(g.members()) == 2 for g in groups))
    assert weights[0].equal(weights[1])
    for member, weight, gradient in zip(members, weights, (2.0, 4.0), strict=True):
        member.set_virtual_batch_size(2)
        weight.grad = torch.full_like(weight, gradient)
        member.reduce_gradients(1)
    poll_until(lambda member: member.has_gradients())
    assert [(w.grad.device, w.grad.tolist()) for w in weights] == [(device, [3] * 3)] * 2
