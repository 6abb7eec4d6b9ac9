"""Torch is optional: it may be missing, unwanted, or imported late."""

import subprocess
import sys

import numpy as np
import pytest
import torch
from support.programs import make_bare_site, run_program

import oxcart


@pytest.fixture(scope="module")
def bare_site(tmp_path_factory):
    return make_bare_site(tmp_path_factory.mktemp("site"))


@pytest.mark.parametrize(
    "program", ["calls", "batching", "topics", "replay", "actors", "missing_extras", "commands"]
)
def test_numpy_and_cloudpickle_are_enough(bare_site, program):
    run_program("numpy_programs", program, site=bare_site)


@pytest.mark.parametrize(("missing", "extra"), [("gymnasium", "envs"), ("torch", "torch")])
def test_a_rollout_names_the_extra_that_it_lacks(missing, extra):
    program = f"import sys; sys.modules[{missing!r}] = None; import oxcart; oxcart.Rollout"
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert f"pip install 'oxcart[{extra}]'" in done.stderr


def test_a_process_without_torch_talks_to_one_with_it(bare_site, server, address):
    remote = server.remote("numpy")
    server.define("ones", lambda dtype: torch.ones(2, dtype=getattr(torch, dtype)))
    server.publish("weights", torch.arange(3))

    @server.define("run")
    def run():
        matrix = torch.arange(6.0).view(2, 3)
        assert remote.types(matrix, matrix.shape, matrix.max(0)) == ["ndarray", "tuple", "tuple"]
        assert np.array_equal(remote.double(matrix.t()), 2 * matrix.t().numpy())
        assert remote.is_array(matrix)
        for leaf in matrix.bfloat16(), matrix.to_sparse(), torch.float32:
            with pytest.raises(oxcart.EncodeError, match=r"'0\.odd'.*pip install 'oxcart\[torch"):
                remote.types({"odd": leaf})

    run_program("numpy_programs", "serve_torch_peer", address, site=bare_site)


def test_a_program_that_needs_no_torch_does_not_import_it(server, address):
    server.define("ones", lambda: torch.ones(2))
    run_program("late_torch_programs", "never", address)


@pytest.mark.parametrize("program", ["in_handlers", "while_it_is_being_found", "in_async_handler"])
def test_a_handler_that_imports_torch_has_gradients_off(program):
    run_program("late_torch_programs", program)


def test_an_import_statement_in_a_handler_leaves_its_gradients_on():
    run_program("late_torch_programs", "before_handlers")


@pytest.mark.parametrize("program", ["by_an_argument", "before_a_fork"])
def test_a_tensor_that_arrives_imports_torch(server, address, program):
    server.define("send_tensor", lambda: server.call("late", "look", torch.ones(1)))
    run_program("late_torch_programs", program, address)


def test_an_actor_takes_its_parents_settings_when_it_imports_torch(cleanup):
    class Actor:
        def has_torch(self):
            return "torch" in sys.modules

        def default_dtype(self):
            import torch

            return torch.get_default_dtype()

    cleanup.callback(torch.set_default_dtype, torch.get_default_dtype())
    torch.set_default_dtype(torch.float64)
    with oxcart.spawn(Actor) as actor:
        assert not actor.has_torch()
        assert actor.default_dtype() == torch.float64


@pytest.fixture
def numpy_peer(make_peer, address):
    peer = make_peer("numpy", arrays="numpy")
    peer.connect(address)
    return peer


def test_a_numpy_peer_gets_arrays_in_every_way(server, numpy_peer):
    async def on_loop(x):
        return type(x).__name__

    numpy_peer.define("plain", lambda x: type(x).__name__)
    numpy_peer.define("on_loop", on_loop)
    numpy_peer.define("batched", lambda x: type(x).__name__, batch=oxcart.Batching(2))
    for name in "plain", "on_loop", "batched":
        assert server.call("numpy", name, torch.ones(2)) == "ndarray"

    server.define("count", lambda: torch.arange(100_000))
    server.publish("count", torch.arange(100_000))
    topic = numpy_peer.subscribe("server", "count")
    for array in (
        numpy_peer.call("server", "count"),
        numpy_peer.submit("server", "count").result(),
        topic.wait()[1],
        topic.latest()[1],
    ):
        assert type(array) is np.ndarray and np.array_equal(array, np.arange(100_000))
        array[0] = 1
    assert type(server.call("server", "count")) is torch.Tensor


@pytest.mark.parametrize(
    ("leaf", "lacking"),
    [
        (torch.ones(2, dtype=torch.bfloat16), "dtype like bfloat16"),
        (torch.ones(2).to_sparse(), "sparse COO arrays"),
    ],
)
def test_what_numpy_lacks_is_refused_by_its_path(server, numpy_peer, leaf, lacking):
    server.define("get", lambda: {"obs": [leaf]})
    with pytest.raises(oxcart.EncodeError, match=rf"'obs\.0': NumPy has no {lacking}.*arrays="):
        numpy_peer.call("server", "get")


def test_arrays_must_be_a_known_choice():
    with pytest.raises(ValueError, match="arrays must be one of 'auto', 'numpy'"):
        oxcart.Peer(arrays="jax")
