"""What a call does, whichever transport carries it."""

import pytest
import torch
from support.compare import assert_same
from support.links import transport_between
from support.processes import MIB
from support.waiting import PATIENCE, in_threads, results

import oxcart


def test_both_ends_report_the_transport(shared_link, transport):
    assert transport_between(shared_link.client, "server") == transport
    assert transport_between(shared_link.server, shared_link.client.name) == transport


def test_every_keyword_goes_to_the_function(shared_link):
    keywords = {"to": 1, "name": 2, "timeout": 3, "self": 4, "priority": 5, "not a name": 6}
    client, arguments = shared_link.client, shared_link.server.arguments
    for result in (
        client.call("server", "arguments", "a", None, **keywords),
        client.submit("server", "arguments", "a", None, **keywords).result(PATIENCE),
        arguments("a", None, **keywords),
        arguments.submit("a", None, **keywords).result(PATIENCE),
    ):
        assert_same(result, (("a", None), keywords))


def test_a_call_may_have_no_arguments(shared_link):
    assert shared_link.server.arguments() == ((), {})


def test_calls_start_in_the_order_sent_whatever_their_size(link):
    link.server.release()
    payloads = [None, torch.zeros(MIB), torch.zeros(10), bytes(100_000)]
    futures = [link.server.hold.submit(tag, payloads[tag % 4]) for tag in range(200)]
    assert results(futures) == list(range(200))
    assert link.server.started() == list(range(200))


def test_a_busy_function_delays_no_other(link):
    held = link.occupy()
    assert link.server.echo(1) == 1
    assert not held.done()


def test_threads_that_share_a_peer_each_get_their_own_results(shared_link):
    def converse(thread):
        for step in range(150):
            tree = (thread, torch.full((10_000 if step % 10 == 0 else 3,), step))
            assert_same(shared_link.server.echo(tree), tree)

    in_threads(8, converse)


def test_batched_callers_each_get_their_own_rows(shared_link):
    def converse(thread):
        for step in range(60):
            x = torch.arange(step * 3.0).view(step, 3) + 1000 * thread
            assert_same(shared_link.server.double_rows(x), x * 2)
            assert_same(shared_link.server.double(x.sum(0)), x.sum(0) * 2)

    in_threads(6, converse)


def test_a_server_can_call_a_client_that_does_not_listen(link):
    link.client.define("negate", lambda x: -x)
    assert_same(link.server.call_back("negate", torch.ones(MIB)), -torch.ones(MIB))


def test_large_messages_cross_in_both_directions_at_once(shared_link):
    tensors = [torch.full((4 * MIB,), value, dtype=torch.uint8) for value in range(16)]
    assert_same(results([shared_link.server.echo.submit(x) for x in tensors]), tensors)


def test_a_raising_handler_gives_its_type_message_and_traceback(shared_link):
    with pytest.raises(oxcart.RemoteError) as caught:
        shared_link.server.fail()
    error = caught.value
    assert error.type_name == "NodeError"
    assert error.message == "code 7 on node-3"
    assert "in fail_on_node" in error.remote_traceback
    assert all(part in str(error) for part in ("NodeError", error.message, "in fail_on_node"))
    assert shared_link.server.echo(1) == 1


def test_a_result_that_cannot_be_sent_is_named(shared_link):
    with pytest.raises(oxcart.EncodeError, match=r"guard.*lock|lock.*guard"):
        shared_link.server.lock()
    assert shared_link.server.echo(1) == 1


def test_wrong_arguments_are_the_handlers_type_error(shared_link):
    with pytest.raises(oxcart.RemoteError, match="surplus") as error:
        shared_link.server.echo(surplus=1)
    assert error.value.type_name == "TypeError"


def test_an_unknown_function_lists_the_nearest_names(shared_link):
    with pytest.raises(oxcart.NoSuchFunction, match=r"argumnets.*arguments"):
        shared_link.server.argumnets()


def test_failing_calls_leave_their_neighbours_alone(shared_link):
    server = shared_link.server
    rounds = [
        (server.fail.submit(), server.echo.submit(index), server.missing.submit())
        for index in range(50)
    ]
    for index, (failing, good, missing) in enumerate(rounds):
        assert type(failing.exception(PATIENCE)) is oxcart.RemoteError
        assert good.result(PATIENCE) == index
        assert type(missing.exception(PATIENCE)) is oxcart.NoSuchFunction
