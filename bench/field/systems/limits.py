"""What the machine allows in `bulk`, with no library in the way."""

import socket
from multiprocessing.connection import Connection

import torch

from bench import functions, workloads
from bench.field.roster import Runner
from bench.field.service import fork_server
from bench.timing import typical_seconds

_ANSWER_BYTES = 8


def memcpy() -> Runner:
    return lambda _, budget: workloads.bulk_limit(budget)


def _serve_bytes(parent: Connection) -> None:
    target = torch.zeros(workloads.BULK_BYTES, dtype=torch.uint8)
    listener = socket.create_server(("127.0.0.1", 0))
    parent.send(listener.getsockname())
    link, _ = listener.accept()
    while link.recv_into(target.numpy().data, 0, socket.MSG_WAITALL) == len(target):
        link.sendall(functions.touch_pages(target).to_bytes(_ANSWER_BYTES))


def raw_tcp() -> Runner:
    link = socket.create_connection(fork_server(_serve_bytes))
    link.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
    data = torch.ones(workloads.BULK_BYTES, dtype=torch.uint8)

    def transfer() -> int:
        link.sendall(data.numpy().data)
        return int.from_bytes(link.recv(_ANSWER_BYTES, socket.MSG_WAITALL))

    assert transfer() == functions.touch_pages(data)
    return lambda _, budget: typical_seconds(transfer, budget)
