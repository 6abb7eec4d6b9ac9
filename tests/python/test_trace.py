"""Traces, read by the rules that Perfetto reads them by."""

import json
import logging
import math
import signal
import time
from collections import defaultdict
from decimal import Decimal

import pytest
import torch
from support.commands import ODD_NAME, run
from support.waiting import eventually, in_background, results

import oxcart


class Trace:
    """Each slice gets its `process` and its `end`, and `next`: where its arrows lead."""

    def __init__(self, path):
        events = defaultdict(list)
        for event in json.loads(path.read_bytes(), parse_float=Decimal)["traceEvents"]:
            events[event["ph"]].append(event)
        self.processes = {e["pid"]: e["args"]["name"] for e in events["M"] if "tid" not in e}
        self.slices = sorted(events["X"], key=lambda event: event["ts"])
        self._lanes = defaultdict(list)
        for each in self.slices:
            each |= {"end": each["ts"] + each["dur"], "process": self.processes[each["pid"]]}
            each["next"] = []
            if around := self._slice_at(each):
                assert each["end"] <= around["end"], "slices of one thread must nest"
            self._lanes[each["tid"]].append(each)
        finishes = {event["id"]: event for event in events["f"]}
        for start in events["s"]:
            assert start["ts"] <= finishes[start["id"]]["ts"]
            self._slice_at(start)["next"].append(self._slice_at(finishes[start["id"]]))

    def _slice_at(self, event):
        lane = reversed(self._lanes[event["tid"]])
        return next((each for each in lane if each["ts"] <= event["ts"] < each["end"]), None)

    def named(self, name):
        return [each for each in self.slices if each["name"] == name]

    def journey(self, call):
        """The slices that the arrows lead a call through."""
        steps, own = [call], call["args"]["call"]
        while onward := [s for s in steps[-1]["next"] if s["args"].get("call", own) == own]:
            steps.append(onward[0])
        return steps


@pytest.fixture
def path(tmp_path):
    return tmp_path / "trace.json"


def define_models(peer):
    peer.define("echo", lambda: None)
    peer.define("double", lambda x: 2 * x, batch=oxcart.Batching(4, max_wait=math.inf))


def test_arrows_follow_each_call_across_processes(open_link, path):
    link = open_link(define=define_models)
    link.server.echo()
    with oxcart.trace(link.client, path, others="server"):
        results([link.server.double.submit(torch.ones(1)) for _ in range(8)])
        link.server.echo()
    link.server.echo()

    trace = Trace(path)
    assert [call["args"]["function"] for call in trace.named("call")] == ["double"] * 8 + ["echo"]
    for call in trace.named("call"):
        steps = trace.journey(call)
        joining = "batch" if call["args"]["function"] == "double" else "decode"
        assert [s["name"] for s in steps] == [
            "call",
            "queue",
            joining,
            "handler",
            "reply",
            "result",
        ]
        assert [s["process"] for s in steps] == [
            link.client.name,
            *["server"] * 4,
            link.client.name,
        ]
        assert [s["ts"] for s in steps] == sorted(s["ts"] for s in steps)
    full = {"function": "double", "calls": 4, "rows": 4, "closed_by": "full"}
    assert [batch["args"] for batch in trace.named("batch")] == [full, full]


def test_calls_of_callers_that_began_alike_are_told_apart(server, address, make_peer, path):
    server.define("echo", lambda: None)
    callers = [make_peer(name) for name in ("a", ODD_NAME)]
    for caller in callers:
        caller.connect(address)
    with oxcart.trace(server, path, others=["a", ODD_NAME, "a", "server"]):
        for caller in callers:
            caller.call("server", "echo")
    trace = Trace(path)
    assert list(trace.processes.values()) == ["server", "a", ODD_NAME]
    sources = [[wait["args"]["from"] for wait in call["next"]] for call in trace.named("call")]
    assert sources == [["a"], [ODD_NAME]]


def test_a_split_call_waits_for_each_of_its_batches(serve_model, client, path):
    model = serve_model(max_size=4, mode="cat")
    with oxcart.trace(client, path, others=["server"]):
        model.remote(torch.zeros(6))
    (call,) = Trace(path).named("call")
    assert sorted(wait["args"]["rows"] for wait in call["next"]) == [2, 4]


def test_errors_and_retries_are_shown(serve_model, client, path):
    def refuse_ones(x):
        if x.any():
            raise ValueError('a "one"\n\x1b' + "漢" * 500)
        return x

    model = serve_model(refuse_ones, max_size=2, max_wait=math.inf, isolate_errors=True)
    with oxcart.trace(client, path, others=["server"]):
        for future in [model.remote.submit(torch.full((1,), x)) for x in (0, 1)]:
            future.exception()
    trace = Trace(path)
    assert [b["args"]["closed_by"] for b in trace.named("batch")] == ["full", "retry", "retry"]
    assert ["error" in each["args"] for each in trace.named("handler")] == [True, False, True]
    good, bad = trace.named("call")
    assert "error" not in good["args"]
    assert bad["args"]["error"].startswith('ValueError: a "one"\n\x1b漢')


def test_a_stuck_handler_is_shown_even_if_the_block_raises(server, remote, gate, path):
    with pytest.raises(KeyError), oxcart.trace(server, path):
        remote.hold.submit()
        eventually(lambda: gate.started)
        raise KeyError
    (handler,) = Trace(path).named("handler")
    assert handler["args"] == {"function": "hold", "unfinished": True}


def test_past_max_bytes_the_newest_calls_are_kept(server, client, remote, path):
    for name in ("first", "many", "last"):
        server.define(name, lambda: None)
    with oxcart.trace(client, path, others=["server"], max_bytes=1 << 16):
        remote.first()
        results([remote.many.submit() for _ in range(3000)])
        remote.last()
    trace = Trace(path)
    assert all(name.endswith("(oldest calls dropped)") for name in trace.processes.values())
    for name in ("call", "handler"):
        functions = [each["args"]["function"] for each in trace.named(name)]
        assert set(functions) == {"many", "last"}
        assert 500 < len(functions) < (1 << 16) / 30


def test_a_peer_is_in_one_trace_at_a_time(server, client, path):
    with oxcart.trace(server, path):
        refusal = pytest.raises(oxcart.Error, match="being traced already, by 'server'")
        with refusal, oxcart.trace(client, path, others=["server"]):
            pass
    with oxcart.trace(client, path, others=["server"]):
        pass
    assert list(Trace(path).processes.values()) == ["client", "server"]


def trace_for_good(parent, address, path):
    peer = oxcart.Peer()
    peer.connect(address)
    with oxcart.trace(peer, path, others=["server"]):
        parent.send("tracing")
        parent.recv()


def test_a_tracer_that_is_killed_leaves_nothing_on(server, address, start_child, path):
    tracer = start_child(trace_for_good, address, path)
    assert tracer.receive() == "tracing"
    tracer.signal(signal.SIGKILL)

    def can_trace():
        with oxcart.trace(server, path):
            pass

    eventually(lambda: in_background(can_trace).exception() is None)


def test_a_peer_that_closes_is_left_out_with_a_message(server, client, remote, path, caplog):
    server.define("echo", lambda: None)
    with caplog.at_level(logging.ERROR), oxcart.trace(client, path, others=["server"]):
        remote.echo()
        server.close()
        eventually(lambda: "server" not in client.stats()["links"])
    assert [each["name"] for each in Trace(path).slices] == ["call", "result"]
    eventually(lambda: "the trace lacks 'server'" in caplog.text)


@pytest.mark.parametrize(
    ("options", "error", "cause"),
    [
        ({"others": ["model-*"]}, ValueError, "globs"),
        ({"others": [1]}, TypeError, "a name in others"),
        ({"max_bytes": 10}, ValueError, "max_bytes must be 65536 to"),
        ({"path": "absent/trace.json"}, ValueError, "a folder that exists"),
    ],
)
def test_bad_arguments_are_refused_before_the_block(server, path, options, error, cause):
    with pytest.raises(error, match=cause), oxcart.trace(server, **{"path": path, **options}):
        pytest.fail("the block ran")
    assert not path.exists()


def test_the_command_records_a_running_peer_and_its_neighbours(
    server, address, remote, path, capsys
):
    server.define("echo", lambda: None)
    remote.echo()

    def has_recorded_a_whole_call():
        options = "--seconds=0.05", f"--output={path}"
        command = in_background(run, capsys, "trace", address, "cl*", *options)
        while not command.done():
            remote.echo()
            time.sleep(0.001)
        assert command.result().status == 0
        trace = Trace(path)
        return any(len(trace.journey(call)) == 6 for call in trace.named("call"))

    eventually(has_recorded_a_whole_call)
    assert "no link to a peer 'actor-*'" in run(capsys, "trace", address, "actor-*").err
