"""The hand-written ZeroMQ service, on TCP and on the transport that is meant for one host."""

from functools import partial

from bench.contenders import ZmqClient, serve_zmq
from bench.field.roster import Runner
from bench.field.service import Service, fork_server


def tcp() -> Runner:
    return Service(partial(ZmqClient, fork_server(serve_zmq)))


def ipc() -> Runner:
    return Service(partial(ZmqClient, fork_server(partial(serve_zmq, endpoint="ipc://*"))))
