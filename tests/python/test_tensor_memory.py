"""Who holds a tensor's memory, and when it goes."""

import threading
import weakref
from contextlib import suppress
from pathlib import Path

import pytest
import torch
from support.waiting import PATIENCE, eventually

import oxcart


def thread_names():
    for path in Path("/proc/self/task").iterdir():
        with suppress(OSError):  # It has ended.
            yield (path / "comm").read_text().strip()


def test_a_result_is_freed_while_its_worker_is_idle(server, remote):
    storages = []

    @server.define("make")
    def make():
        tensor = torch.ones(100_000)
        storages.append(weakref.ref(tensor.untyped_storage()))
        return tensor

    assert remote.make().sum() == 100_000
    eventually(lambda: storages[0]() is None)


def test_a_tensor_that_the_core_drops_without_the_gil_is_freed(club):
    storages = []

    def add(left, right):
        total = left + right
        storages.append(weakref.ref(total.untyped_storage()))
        return total

    ones = torch.ones(1000)  # A small one would be copied, and not held.
    futures = [group.all_reduce(ones, op=add) for group in club.found(3)]
    assert [future.result().tolist() for future in futures] == [[3] * 1000] * 3
    eventually(lambda: storages[0]() is None)  # It held only a partial sum.
    assert "oxcart-release" in thread_names()


def test_memory_that_a_tensor_lets_go_of_while_it_is_sent_stays_valid(server, remote):
    tensor = torch.ones(1 << 22)

    # The registration outlasts the test and goes to later actors, so it must not refer to torch.
    class Swapper:
        def __init__(self, tensor):
            self.tensor = tensor

    def flatten(swapper):
        swapper.tensor.data = swapper.tensor.new_zeros(1)
        return [], None

    oxcart.register(Swapper, flatten, lambda *_: None)
    server.define("total", lambda x, _: int(x.sum()))
    assert remote.total(tensor, Swapper(tensor)) == 1 << 22
    assert tensor.numel() == 1


def test_a_subclass_has_no_say_in_how_its_data_travels(server, remote):
    class Touchy(torch.Tensor):
        @classmethod
        def __torch_function__(cls, *arguments, **options):
            raise AssertionError("it was asked")

    server.define("echo", lambda x: x)
    echoed = remote.echo(torch.tensor([1 + 2j]).conj().as_subclass(Touchy))
    assert (type(echoed), echoed.tolist()) == (torch.Tensor, [1 - 2j])


def test_a_default_device_does_not_reach_what_arrives(server, remote):
    server.define("echo", lambda x: x)
    dense = torch.eye(3)
    sent = [dense, dense.to_sparse(), dense.to_sparse_csr()]
    with torch.device("meta"):
        echoed = remote.echo(sent)
    assert all(tensor.to_dense().equal(dense) for tensor in echoed)


def test_a_received_tensor_can_go_on_any_thread_after_its_peers(make_peer):
    server, client = make_peer("server"), make_peer()
    server.define("ones", lambda: torch.ones(100_000))
    client.connect(server.listen())
    held = [client.call("server", "ones")]
    client.close()
    server.close()
    assert held[0].sum() == 100_000
    thread = threading.Thread(target=held.clear)
    thread.start()
    thread.join(PATIENCE)
    assert not held


def test_a_received_tensor_cannot_grow_in_place(server, remote):
    server.define("ones", lambda: torch.ones(2))
    with pytest.raises(RuntimeError, match="not resizable"):
        remote.ones().resize_(3)
    assert remote.ones().clone().resize_(3).shape == (3,)


def test_freed_memory_is_not_sent_if_a_tensors_data_is_replaced(server, remote):
    tensor = torch.ones(1 << 12)

    class Replace(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            if function is torch.Tensor.untyped_storage and args[0] is tensor:
                tensor.data = torch.full_like(tensor, 2)
                self.in_its_place = torch.full_like(tensor, 3)
            return function(*args, **(kwargs or {}))

    server.define("values", lambda x: x.unique().tolist())
    with Replace():
        assert remote.values(tensor) == [2]
