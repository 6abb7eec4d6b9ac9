"""Tensors that are allocated for a peer, and given to it."""

import gc
import os
import threading

import numpy as np
import pytest
import torch
from support.waiting import PATIENCE, eventually

import oxcart

LARGE = 1 << 18


def where(tensor):
    """The inode that holds its memory, which is 0 for private memory, and the offset in it."""
    with open("/proc/self/maps") as maps:
        for line in maps:
            span, _, offset, _, inode, *_ = line.split()
            start, end = (int(edge, 16) for edge in span.split("-"))
            if start <= tensor.data_ptr() < end:
                return int(inode), int(offset, 16) + tensor.data_ptr() - start
    raise AssertionError("the tensor is not mapped")


def make_server(**options):
    server = oxcart.Peer("server", timeout=PATIENCE, **options)
    server.define("echo", lambda x: x)
    server.define("look", lambda x: (x.clone(), where(x)))
    server.define("double", lambda x: 2 * x, batch=oxcart.Batching(4))
    return server


@pytest.fixture
def server():
    with make_server() as server:
        yield server


@pytest.fixture
def client(server, request):
    transport = getattr(request, "param", "auto")
    with oxcart.Peer("client", timeout=PATIENCE, transport=transport) as client:
        client.connect(server.listen())
        yield client


on_both = pytest.mark.parametrize("client", ["auto", "tcp"], indirect=True)


def counting(peer, to="server", size=LARGE):
    return peer.allocate(to, size).copy_(torch.arange(size))


def is_counting(tensor, size=LARGE):
    return tensor.equal(torch.arange(size).float())


def test_the_receiver_gets_the_very_memory(client):
    tensor = counting(client)
    place = where(tensor)
    copy, seen = client.call("server", "look", oxcart.give(tensor))
    assert is_counting(copy)
    assert seen == place and place[0] != 0


def test_a_handler_gives_its_result_likewise(server, client):
    places = []

    @server.define("make")
    def make():
        tensor = counting(server, oxcart.context().callers[0])
        places.append(where(tensor))
        return {"made": oxcart.give(tensor)}

    made = client.call("server", "make")["made"]
    assert is_counting(made)
    assert [where(made)] == places


@on_both
@pytest.mark.parametrize(
    "shape", [(), 0, np.array(3), [2, 0], torch.Size([300, 400]), np.array([9000, 2])]
)
@pytest.mark.parametrize("dtype", [None, torch.bfloat16, torch.bool, torch.complex64])
def test_any_shape_and_dtype_arrives(client, shape, dtype):
    tensor = client.allocate("server", shape, dtype=dtype)
    assert tensor.dtype == (dtype or torch.float32)
    expected = tensor.copy_(torch.rand(tensor.shape).round()).clone()
    ordinary = torch.ones(LARGE)
    tree = [ordinary, oxcart.give(tensor), ordinary]
    before, given, after = client.submit("server", "echo", tree).result()
    assert given.equal(expected) and before.equal(ordinary) and after.equal(ordinary)


def test_a_dtype_that_dlpack_lacks_can_be_given_too(client):
    tensor = client.allocate("server", LARGE, dtype=torch.bits16)
    tensor.view(torch.int16).fill_(7)
    echoed = client.call("server", "echo", oxcart.give(tensor))
    assert echoed.dtype == torch.bits16 and (echoed.view(torch.int16) == 7).all()


@on_both
def test_a_batched_function_and_the_peer_itself_take_gifts(server, client):
    assert is_counting(client.call("server", "double", oxcart.give(counting(client))) / 2)
    assert is_counting(server.call("server", "echo", oxcart.give(counting(server))))


def test_without_give_it_is_captured_like_any_tensor(client):
    tensor = counting(client)
    future = client.submit("server", "look", tensor)
    tensor.zero_()
    copy, seen = future.result()
    assert is_counting(copy) and seen != where(tensor)


@on_both
@pytest.mark.parametrize("size", [4, LARGE])
@pytest.mark.parametrize("as_on_a_cpu_build", [False, True])
def test_a_tensor_that_was_given_cannot_be_used(client, size, as_on_a_cpu_build, monkeypatch):
    if as_on_a_cpu_build:
        monkeypatch.delattr(torch._C, "_set_storage_data_ptr_access_error_msg", raising=False)
    tensor = counting(client, size=size)
    storage = tensor.untyped_storage()
    gift = oxcart.give(tensor)
    for use in (tensor.sum, tensor.zero_, tensor.numpy, lambda: storage.fill_(0)):
        with pytest.raises(RuntimeError, match="has been given to 'server'"):
            use()
    with pytest.raises(RuntimeError):
        torch.empty(0).set_(storage).zero_()
    with pytest.raises(ValueError, match="has been given"):
        oxcart.give(tensor)
    with pytest.raises(oxcart.EncodeError, match="has been given"):
        client.call("server", "echo", tensor)
    assert is_counting(client.call("server", "echo", gift), size)
    with pytest.raises(oxcart.EncodeError, match="only once"):
        client.call("server", "echo", gift)


@on_both
@pytest.mark.parametrize(
    "alias", [lambda x: x[1:], torch.Tensor.numpy, np.from_dlpack, torch.from_dlpack]
)
def test_it_is_refused_while_it_has_a_view(client, alias):
    tensor = counting(client)
    view = alias(tensor)
    with pytest.raises(ValueError, match="still alive"):
        oxcart.give(tensor)
    del view
    assert is_counting(client.call("server", "echo", oxcart.give(tensor)))


def test_only_a_whole_allocated_tensor_can_be_given(client):
    moved = counting(client).set_(torch.ones(LARGE)), counting(client).share_memory_()
    for other in (torch.ones(3), torch.ones(3).to_sparse(), *moved):
        with pytest.raises(ValueError, match="only a tensor from"):
            oxcart.give(other)
    for view in (counting(client)[:5], counting(client).view(2, -1)):
        with pytest.raises(ValueError, match="whole tensor"):
            oxcart.give(view)
    with pytest.raises(TypeError, match="cannot create"):
        oxcart.Gift()
    with pytest.raises(TypeError):
        oxcart.Gift.__new__(oxcart.Gift)
    with pytest.raises(TypeError, match="expected a tensor"):
        oxcart.give([1.0])


@on_both
def test_a_gift_that_is_refused_can_still_be_sent(server, client):
    gift = oxcart.give(counting(client))
    server.define("in_batch", lambda x: gift, batch=oxcart.Batching(1))
    for misuse, message in [
        (lambda: client.call("other", "echo", gift), "allocated for 'server', not 'other'"),
        (lambda: client.call("server", "echo", [gift, gift]), "only once"),
        (lambda: client.call("server", "echo", [gift, object()]), "neither a container"),
        (lambda: client.publish("topic", gift), "only go in a call"),
        (lambda: oxcart.Batcher(2).stack(gift), "only go in a call"),
        (lambda: client.call("server", "in_batch", torch.ones(1)), "unbatched result"),
    ]:
        with pytest.raises(oxcart.EncodeError, match=message):
            misuse()
    with pytest.raises(ValueError, match="name"):
        client.call("server", "", gift)
    with oxcart.Peer() as closed:
        pass
    with pytest.raises(oxcart.Error, match="closed"):
        closed.submit("server", "echo", gift)
    assert is_counting(client.call("server", "echo", gift))


def test_of_two_threads_one_sends_it(client):
    for _ in range(50):
        gift, outcomes = oxcart.give(counting(client, size=8192)), []

        def send(gift=gift, outcomes=outcomes):
            try:
                outcomes.append(is_counting(client.call("server", "echo", gift), 8192))
            except oxcart.EncodeError:
                outcomes.append("refused")

        threads = [threading.Thread(target=send) for _ in range(2)]
        for step in (threading.Thread.start, threading.Thread.join):
            for thread in threads:
                step(thread)
        assert set(outcomes) == {True, "refused"}


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        (("server", -1), ValueError, "a size in shape"),
        (("server", [1.5]), TypeError, "a size in shape"),
        (("server", b"ab"), TypeError, "a size in shape"),
        (("server", 1 << 40), oxcart.EncodeError, "past max_message_bytes"),
        (("server", [1 << 40] * 2), oxcart.EncodeError, "no array can have"),
        (("serv*", 1), ValueError, "name"),
    ],
)
def test_a_bad_allocation_is_refused(client, arguments, error, message):
    with pytest.raises(error, match=message):
        client.allocate(*arguments)


def test_allocating_waits_for_the_peer_as_a_call_does():
    with oxcart.Peer(timeout=0.05) as alone, pytest.raises(oxcart.Timeout, match="nobody"):
        alone.allocate("nobody", 1)


@pytest.mark.parametrize("dtype", [np.float32, "float32", 0])
def test_a_dtype_must_be_torchs(client, dtype):
    with pytest.raises(TypeError, match=r"must be a torch\.dtype"):
        client.allocate("server", 1, dtype=dtype)


def test_a_handler_does_not_wait_for_a_caller_that_has_left(server, client):
    server.define("plain", lambda: is_counting(counting(server, "gone")))

    @server.define("async")
    async def in_a_task():
        return is_counting(counting(server, "gone"))

    assert client.call("server", "plain") and client.call("server", "async")


def test_memory_is_reused_and_a_full_arena_only_costs_a_copy(server):
    with oxcart.Peer(limits=oxcart.Limits(max_shared_bytes=5 * LARGE)) as client:
        client.connect(server.listen())
        first, second = counting(client), counting(client)
        place = where(first)
        assert place[0] != where(second)[0]
        assert is_counting(client.call("server", "echo", oxcart.give(second)))
        del first
        for _ in range(3):
            # The server lets go of a call's arguments just after it has replied.
            eventually(lambda: where(client.allocate("server", LARGE)) == place)
            oxcart.give(counting(client))  # Never sent.
            assert client.call("server", "look", oxcart.give(counting(client)))[1] == place


def test_it_outlives_its_link_and_goes_to_the_next_peer_of_that_name():
    with oxcart.Peer(timeout=PATIENCE) as client:
        kept = []
        with make_server() as first:
            first.define("keep", kept.append)
            first.connect(address := client.listen())
            client.call("server", "keep", oxcart.give(counting(client)))
            tensor = counting(client)
        eventually(lambda: not client.stats()["links"])
        assert is_counting(kept.pop())
        gc.collect()
        assert is_counting(tensor)
        with make_server() as second:
            second.connect(address)
            client.call("server", "echo", 0)
            assert is_counting(client.call("server", "echo", oxcart.give(tensor)))


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_that_drops_it_leaves_it_to_the_parent(client):
    tensors = [counting(client)]
    if (child := os.fork()) == 0:
        tensors.clear()
        os._exit(0)
    assert os.waitpid(child, 0)[1] == 0
    assert is_counting(client.call("server", "echo", oxcart.give(tensors.pop())))


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_that_writes_to_it_has_its_own(client):
    tensor = counting(client)
    if (child := os.fork()) == 0:
        was_second = tensor.view(-1)[1].item()
        tensor.view(-1)[1] = 0
        os._exit(int(was_second))
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 1
    assert is_counting(client.call("server", "echo", oxcart.give(tensor)))


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_can_neither_give_nor_send_it(client):
    tensor, gift = counting(client), oxcart.give(counting(client))
    if (child := os.fork()) == 0:
        status = 1
        try:
            with pytest.raises(ValueError, match="before a fork"):
                oxcart.give(tensor)
            with oxcart.Peer() as own, pytest.raises(oxcart.EncodeError, match="before a fork"):
                own.submit("server", "echo", gift)
            status = 0
        finally:
            os._exit(status)
    assert os.waitpid(child, 0)[1] == 0
