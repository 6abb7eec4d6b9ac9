"""Other libraries' arrays go as NumPy's."""

import numpy as np
import pytest

import oxcart


class Foreign:
    def __init__(self, array):
        self.array = array

    def __dlpack__(self, **options):
        return self.array.__dlpack__(**options)

    def __dlpack_device__(self):
        return self.array.__dlpack_device__()


class Unshareable:
    def __dlpack__(self, **options):
        raise BufferError("it is on a GPU")


def send_jax_arrays(parent):
    import jax.numpy as jnp  # Its threads would make the tests' forks unsafe.

    with oxcart.Peer("peer") as peer:
        peer.define("echo", lambda tree: tree)
        peer.define("double", lambda x: 2 * x, batch=oxcart.Batching(4))
        with pytest.raises(oxcart.EncodeError, match=r"'0\.half'.*one of NumPy's (dtypes|own)"):
            peer.call("peer", "echo", {"half": jnp.ones(2, jnp.bfloat16)})
        grid = jnp.arange(60_000).reshape(200, 300)
        return peer.call("peer", "echo", grid.T), peer.call("peer", "double", jnp.ones(2))


def test_jax_arrays_are_sent_and_batched(start_child):
    echoed, doubled = start_child(send_jax_arrays).receive()
    assert type(echoed) is np.ndarray
    assert np.array_equal(echoed, np.arange(60_000).reshape(200, 300).T)
    assert doubled.tolist() == [2, 2]


@pytest.mark.parametrize("allow_pickle", [False, True])
def test_anything_with_dlpack_goes_as_an_array(make_peer, allow_pickle):
    peer = make_peer("peer", allow_pickle=allow_pickle)
    peer.define("echo", lambda tree: tree)
    echoed = peer.call("peer", "echo", Foreign(np.arange(6)[::2]))
    assert (type(echoed), echoed.tolist()) == (np.ndarray, [0, 2, 4])


def test_one_that_cannot_is_refused_or_pickled(make_peer):
    strict, lenient = make_peer("strict"), make_peer("lenient", allow_pickle=True)
    with pytest.raises(oxcart.EncodeError, match=r"'0\.x'.*it is on a GPU"):
        strict.call("strict", "name", {"x": Unshareable()})
    lenient.define("name", lambda x: type(x).__name__)
    assert lenient.call("lenient", "name", Unshareable()) == "Unshareable"


def test_a_subclass_of_ndarray_never_loses_its_mask(server):
    with pytest.raises(oxcart.EncodeError, match="neither a container nor a leaf"):
        server.call("server", "any", np.ma.masked_equal([1, 2], 1))
