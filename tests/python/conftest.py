import signal
import socket
import tempfile
from contextlib import ExitStack

import pytest

pytest.register_assert_rewrite("compat", "support")

from support.groups import Club  # noqa: E402
from support.links import TRANSPORTS, Link  # noqa: E402
from support.model import Model  # noqa: E402
from support.processes import Child  # noqa: E402
from support.service import Gate  # noqa: E402
from support.waiting import PATIENCE  # noqa: E402

import oxcart  # noqa: E402


def pytest_configure(config):
    # A background job ignores Ctrl-C, and so would every program that a test starts.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    # torch's notices about the corpus's beta and deprecated kinds of tensor.
    for notice in ("Sparse CSR tensor support", "The PyTorch API of nested", "torch.quantize_per"):
        config.addinivalue_line("filterwarnings", f"ignore:{notice}:UserWarning")


@pytest.fixture
def cleanup():
    with ExitStack() as stack:
        yield stack


@pytest.fixture
def socket_dir():
    """Short enough to hold a Unix socket, which tmp_path may not be."""
    with tempfile.TemporaryDirectory() as directory:
        yield directory


@pytest.fixture
def dead_address(cleanup):
    """Makes addresses that refuse connections, and that no other program can take."""

    def reserve():
        holder = cleanup.enter_context(socket.socket())
        holder.bind(("127.0.0.1", 0))
        return f"127.0.0.1:{holder.getsockname()[1]}"

    return reserve


# Across processes.


@pytest.fixture
def start_child(cleanup):
    def start(fn, *args, **options):
        child = Child(fn, *args, **options)
        cleanup.callback(child.kill)
        return child

    return start


@pytest.fixture(scope="module", params=TRANSPORTS)
def transport(request):
    return request.param


@pytest.fixture
def open_link(cleanup, transport, socket_dir):
    return lambda **options: Link.open(cleanup, transport, socket_dir, **options)


@pytest.fixture
def link(open_link):
    """A link to a server process of the test's own, over each transport."""
    return open_link()


@pytest.fixture(scope="module")
def shared_link(transport):
    """Like `link`, for tests that leave no state in the server."""
    with ExitStack() as stack:
        yield Link.open(stack, transport, stack.enter_context(tempfile.TemporaryDirectory()))


# Within this process, where a process boundary would add nothing.


@pytest.fixture
def make_peer(cleanup):
    def make(name=None, **options):
        return cleanup.enter_context(oxcart.Peer(name, **{"timeout": PATIENCE, **options}))

    return make


@pytest.fixture
def server(make_peer):
    return make_peer("server")


@pytest.fixture
def address(server):
    return server.listen()


@pytest.fixture
def client(make_peer, address):
    peer = make_peer("client")
    peer.connect(address)
    return peer


@pytest.fixture
def remote(client):
    return client.remote("server")


@pytest.fixture
def gate(server, client):
    """Serves "hold". It depends on both peers, so that it opens before they close."""
    gate = Gate()
    server.define("hold", gate.hold)
    yield gate
    gate.open()


@pytest.fixture
def serve_model(server, client):
    def serve(fn=lambda x: x, max_size=8, **options):
        return Model(server, client, fn, oxcart.Batching(max_size, **options))

    return serve


@pytest.fixture
def make_pool(cleanup):
    return lambda *args, **options: cleanup.enter_context(oxcart.EnvPool(*args, **options))


@pytest.fixture(scope="session")
def broker_address():
    """A new broker waits before it founds a group, so tests share one."""
    with oxcart.Peer("broker") as peer:
        oxcart.Broker(peer)
        yield peer.listen()


@pytest.fixture
def club(cleanup, broker_address):
    return Club(cleanup, broker_address)
