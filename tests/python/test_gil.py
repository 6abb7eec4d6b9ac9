"""Requests are read, queued and batched without Python."""

import ctypes
import math
import os
import sys
import threading

import pytest
import torch
from support.links import listen_address, transport_option
from support.waiting import PATIENCE, results

import oxcart


def serve_with_the_gil_held(parent, address):
    with oxcart.Peer("server") as peer:
        batcher = oxcart.Batcher(4, capacity=1)
        peer.collect("collect", batcher)
        peer.define("echo", lambda x: x)
        peer.define("size", lambda x: len(x), batch=oxcart.Batching(8, max_wait=math.inf))
        parent.send(peer.listen(address))
        parent.recv()

        sys.setswitchinterval(10 * PATIENCE)
        libc = ctypes.PyDLL(None)  # Unlike CDLL, it keeps the GIL during a call.
        libc.write(parent.fileno(), b"!", 1)
        libc.read(parent.fileno(), ctypes.create_string_buffer(1), 1)

        parent.send(batcher.get(0).tolist())
        parent.recv()


def test_a_server_links_queues_and_collects_while_its_gil_is_held(
    start_child, make_peer, transport, socket_dir
):
    server = start_child(serve_with_the_gil_held, listen_address(transport, socket_dir))
    address = server.receive()
    server.send("take the GIL")
    assert os.read(server.pipe.fileno(), 1) == b"!"

    client = make_peer(transport=transport_option(transport))
    client.connect(address)
    remote = client.remote("server")
    queued = [remote.size.submit(torch.zeros(10_000)) for _ in range(8)]
    queued += [remote.echo.submit(index) for index in range(3)]
    # These travel behind the calls above, so their answers show that those were read too.
    for index in range(4):
        remote.collect(torch.tensor(index))
    with pytest.raises(oxcart.NoSuchFunction):
        remote.missing()
    assert not any(future.done() for future in queued)

    os.write(server.pipe.fileno(), b"!")
    assert server.receive() == [0, 1, 2, 3]
    assert results(queued) == [8] * 8 + [0, 1, 2]


def test_a_worker_runs_no_python_for_the_single_calls_of_a_batch(server, remote):
    entered = []

    def record(frame, event, argument):
        if event == "call":
            entered.append(frame.f_code.co_name)

    @server.define("model", batch=oxcart.Batching(64, max_wait=math.inf))
    def model(obs):
        sys.setprofile(record)
        return {"action": obs["frame"]}

    results([remote.model.submit({"frame": torch.zeros(4)}) for _ in range(3 * 64)])
    assert entered.count("model") == 2
    assert len(entered) < 64


def send_and_pad_beside_a_busy_thread(parent):
    def spin():
        while busy:
            pass

    items = list(torch.ones(20_000, 2))
    with oxcart.Peer("peer") as peer:
        peer.define("count", len)
        sys.setswitchinterval(0.05)
        busy = True
        threading.Thread(target=spin, daemon=True).start()
        counts = peer.call("peer", "count", items), len(oxcart.pad(items).data)
        busy = False
    return counts


def test_the_gil_is_not_given_up_for_each_tensor(start_child):
    """If it were, this would wait 50 ms for each of them, which is over half an hour."""
    assert start_child(send_and_pad_beside_a_busy_thread).receive() == (20_000, 20_000)
