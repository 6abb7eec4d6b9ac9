"""The error types."""

import pickle

import pytest

import oxcart

NAMES = "RemoteError Timeout PeerLost NoSuchFunction Overloaded Cancelled EncodeError BatchError"


@pytest.mark.parametrize("name", NAMES.split())
def test_every_error_is_an_oxcart_error(name):
    assert issubclass(getattr(oxcart, name), oxcart.Error)


def test_errors_are_caught_as_their_builtin_kinds():
    assert issubclass(oxcart.Error, RuntimeError)
    assert issubclass(oxcart.Timeout, TimeoutError)


def test_errors_keep_their_details_when_pickled(server, client, remote):
    server.define("divide", lambda: 1 / 0)
    with pytest.raises(oxcart.RemoteError) as raised:
        remote.divide()
    with pytest.raises(oxcart.Timeout) as expired:
        client.remote("nobody", timeout=0.01).f()

    raised_copy, expired_copy = pickle.loads(pickle.dumps([raised.value, expired.value]))
    assert raised_copy.type_name == "ZeroDivisionError"
    assert str(raised_copy) == str(raised.value)
    assert expired_copy.may_have_run is False
    assert str(expired_copy) == str(expired.value)
