"""`oxcart top`."""

import ctypes
import io
import json
import os
import pty
import re
import secrets
import select
import subprocess
import sys
import termios

import pytest
import torch
from rich.cells import cell_len
from support.commands import ODD_NAME, is_plain_text, run
from support.service import serve
from support.waiting import PATIENCE, eventually, results, wait_until_queued

import oxcart
from oxcart._cli import text
from oxcart._cli.interval import Interval
from oxcart._cli.main import main
from oxcart._cli.view import draw


def sample(capsys, address):
    outcome = run(capsys, "top", address, "--json")
    assert (outcome.status, outcome.err) == (0, "")
    return json.loads(outcome.out)


def screen(before, now, width=80, height=24):
    """As if a second lay between the two."""
    before, now = before | {"uptime_seconds": 1}, now | {"uptime_seconds": 2}
    lines = draw(Interval.of_peer(before, now), "here:1", "", width, height)
    return [line.plain for line in lines]


def rows_of(lines, name):
    return [line.split()[1:] for line in lines[2:] if line.startswith(name + " ")]


def test_json_is_what_the_peer_itself_reports_without_the_onlooker(
    serve_model, server, address, capsys
):
    serve_model().remote(torch.zeros(1))
    theirs, own = sample(capsys, f"  {address}\n"), json.loads(json.dumps(server.stats()))
    assert theirs.keys() == own.keys()
    assert (theirs["name"], theirs["functions"]) == ("server", own["functions"])
    assert list(theirs["links"]) == ["client"]
    assert theirs["bytes_received"] == theirs["links"]["client"]["bytes_received"]


def test_it_answers_while_a_handler_is_stuck(server, address, remote, gate, capsys):
    for _ in range(3):
        remote.hold.submit()
    eventually(lambda: gate.started)
    wait_until_queued(server, "hold", 2)
    stats = sample(capsys, address)["functions"]["hold"]
    assert (stats["running"], stats["queued"]) == (1, 2)


def define_gil_hog(peer):
    peer.define("hog", lambda: ctypes.PyDLL(None).sleep(3600))  # PyDLL keeps the GIL.


def test_it_answers_while_the_gil_is_held(start_child, socket_dir, make_peer, capsys):
    address = start_child(serve, f"unix://{socket_dir}/socket", {}, define_gil_hog).receive()
    client = make_peer()
    client.connect(address)
    client.submit("server", "hog")
    eventually(lambda: sample(capsys, address)["functions"]["hog"]["running_seconds"] > 0.5)


@pytest.mark.parametrize("given", ["", "another token, long enough"])
@pytest.mark.parametrize("command", ["top", "trace"])
def test_it_needs_the_token(make_peer, monkeypatch, capsys, command, given):
    token = secrets.token_hex()
    address = make_peer("guarded", token=token).listen()
    monkeypatch.setenv("OXCART_TOKEN", given)
    refused = run(capsys, command, address)
    assert (refused.status, refused.out) == (1, "")
    assert "OXCART_TOKEN" in refused.err
    assert "guarded" not in refused.err
    monkeypatch.setenv("OXCART_TOKEN", token + "\n")
    assert sample(capsys, address)["name"] == "guarded"


def test_an_address_that_leads_nowhere_is_one_clear_error(dead_address, capsys):
    for address, cause in ((dead_address(), "refused"), ("model", "port is missing")):
        outcome = run(capsys, "top", address)
        assert (outcome.status, outcome.out, outcome.err.count("\n")) == (1, "", 1)
        assert address in outcome.err
        assert cause in outcome.err


def test_figures_are_those_of_the_interval(server, remote):
    server.define("invert", lambda x: 1 / x)
    server.define("model", lambda x: x, batch=oxcart.Batching(4, mode="cat"))
    remote.invert.submit(0).exception()
    remote.model(torch.zeros(3))
    before = server.stats()
    for x in (0, 0, 1, 2, 3):
        remote.invert.submit(x).exception()
    for rows in (4, 4, 4, 1):
        remote.model(torch.zeros(rows))
    lines = screen(before, server.stats())
    assert rows_of(lines, "invert")[0][:5] == ["5", "2", "3", "0", "0"]
    assert rows_of(lines, "model")[1] == ["4", "3.2", "4", "4", "full", "75%", "idle", "25%"]
    assert rows_of(lines, "client")[0][:3] == ["shm", "9", "0"]


def test_sessions_and_streams_have_tables_once_there_are_any(server, remote, make_peer, address):
    server.define("add", lambda total, x: (total + x, x), state=oxcart.State(torch.zeros(())))
    server.define("count", lambda n: (yield from range(n)))
    assert not any(" OF " in line for line in screen(server.stats(), server.stats()))

    list(remote.count.stream(4))
    before = server.stats()
    list(remote.count.stream(3))
    sessions = [remote.add.open() for _ in range(5)]
    for session in sessions[:2]:
        session.close()
    leaver = make_peer()
    leaver.connect(address)
    sessions.append(leaver.remote("server").add.open())
    leaver.close()

    def row(name):
        return rows_of(screen(before, server.stats()), name)[-1]

    eventually(lambda: row("add") == ["3", "2", "1", "0"])
    eventually(lambda: row("count") == ["0", "3", "7"])
    with remote.count.stream(1 << 40) as unread:
        next(unread)
        assert row("count")[0] == "1"


def test_a_topic_has_a_row_on_its_publisher_and_its_subscriber(server, client):
    subscription = client.subscribe("server", "weights")
    subscription.wait(newer_than=server.publish("weights", 0) - 1)
    before = server.stats(), client.stats()
    for value in range(3):
        subscription.wait(newer_than=server.publish("weights", value) - 1)
    assert rows_of(screen(before[0], server.stats()), "weights")[0][:2] == ["3", "0"]
    assert rows_of(screen(before[1], client.stats()), "weights")[0][:2] == ["0", "3"]


def test_a_peer_that_counts_no_sessions_or_streams_is_drawn_alike(server, remote):
    server.define("f", lambda: None)
    before = server.stats()
    remote.f()
    now = server.stats()
    expected = screen(before, now)
    for stats in before, now:
        for key in "sessions", "sessions_ended", "streams", "items":
            del stats["functions"]["f"][key]
    assert screen(before, now) == expected


def test_percentiles_are_those_of_the_interval_and_a_stuck_run_shows_its_age(server):
    server.define("f", lambda: None)
    before, now = server.stats(), server.stats()
    before["functions"]["f"]["run_seconds"] |= {"histogram": [[5.0, 1000]], "max": 5.0}
    histogram = [[0.001, 98], [0.25, 2], [5.0, 1000]]
    now["functions"]["f"]["run_seconds"] |= {"histogram": histogram, "max": 5.0}
    now["functions"]["f"] |= {"running": 2, "running_seconds": 42.0}
    assert rows_of(screen(before, now), "f") == [["0", "0", "0", "0", "2", "42s", "-", "1ms/250ms"]]


def test_functions_in_trouble_are_the_last_to_leave_a_full_screen(server):
    changes = {
        "a_idle": {},
        **{f"busy{index}": {"calls": 9} for index in range(30)},
        "failing": {"calls": 1, "errors": 1},
        "stuck": {"running": 1, "running_seconds": 42.0},
        "unfilled": {"queued": 3},
    }
    for name in changes:
        server.define(name, lambda: None)
    before, now = server.stats(), server.stats()
    for name, change in changes.items():
        now["functions"][name] |= change
    names = [line.split()[0] for line in screen(before, now)[4:]]
    assert names[:5] == ["stuck", "unfilled", "failing", "busy0", "busy1"]
    assert "a_idle" not in names


def test_a_name_that_the_outputs_encoding_lacks_is_escaped(make_peer, monkeypatch):
    output = io.TextIOWrapper(io.BytesIO(), "ascii", write_through=True)
    monkeypatch.setattr(sys, "stdout", output)
    assert main(["top", make_peer("漢").listen(), "--interval=0.01", f"--timeout={PATIENCE}"]) == 0
    assert output.buffer.getvalue().startswith(rb"\u6f22 at ")


def test_a_function_that_is_defined_anew_counts_from_its_start(server, remote):
    server.define("f", lambda: None)
    results([remote.f.submit() for _ in range(5)])
    before = server.stats()
    server.undefine("f")
    server.define("f", lambda: None)
    remote.f()
    assert rows_of(screen(before, server.stats()), "f")[0][0] == "1"


def test_many_and_odd_names_stay_text_within_the_screen(server, address, make_peer, capsys):
    server.define("[red]x[/]", lambda: None)
    server.define("函" * 80, lambda: None)
    for name in ("a" + ODD_NAME, *(f"worker-{index}" for index in range(20))):
        peer = make_peer(name, transport="tcp")
        peer.connect(address)
        peer.call("server", "[red]x[/]")
    lines = screen(server.stats(), server.stats())
    assert len(lines) == 24
    assert lines[-1] == "and 6 more"
    assert {cell_len(line) for line in lines[2:-1] if line} == {80}
    assert rows_of(lines, "[red]x[/]")

    drawn = run(capsys, "top", address, "--interval=0.01").out
    assert is_plain_text(drawn)
    assert r"a\x9b2J\x9d0;" in drawn
    assert drawn.count("worker-") == 20
    assert is_plain_text(run(capsys, "top", address, "--json").out)
    assert "a" + ODD_NAME in sample(capsys, address)["links"]


@pytest.mark.parametrize(
    ("show", "value", "shown"),
    [
        (text.count, 0, "0"),
        (text.count, 999.6, "1k"),
        (text.count, 12345, "12k"),
        (text.size, 2.5e9, "2.5GB"),
        (text.duration, 4.2e-6, "4.2us"),
        (text.duration, 0.9999, "1s"),
        (text.duration, 600, "10min"),
        (text.duration, 86400, "24h"),
    ],
)
def test_figures_are_short(show, value, shown):
    assert show(value) == shown


def test_in_a_terminal_it_outlives_a_restart_and_q_restores_the_terminal(
    make_peer, socket_dir, cleanup
):
    first = make_peer("first")
    address = first.listen(f"unix://{socket_dir}/socket")
    ours, theirs = pty.openpty()
    for end in (ours, theirs):
        cleanup.callback(os.close, end)
    settings = termios.tcgetattr(theirs)
    options = ["--interval=0.05", f"--timeout={PATIENCE}"]
    top = subprocess.Popen(
        [sys.executable, "-m", "oxcart", "top", address, *options],
        stdin=theirs,
        stdout=theirs,
        stderr=theirs,
        env=os.environ | {"TERM": "xterm", "COLUMNS": "80", "LINES": "24"},
    )
    cleanup.callback(top.kill)
    output = bytearray()

    def has_shown(pattern):
        if select.select([ours], [], [], 0)[0]:
            output.extend(os.read(ours, 1 << 16))
        return re.search(pattern, output)

    assert select.select([ours], [], [], 4 * PATIENCE)[0]  # It imports torch first.
    eventually(lambda: has_shown(rb"first.* at unix://"))
    first.close()
    eventually(lambda: has_shown(rb"stale: "))
    make_peer("second").listen(address)
    eventually(lambda: has_shown(rb"second.* at unix://"))
    os.write(ours, b"q")
    eventually(lambda: has_shown(rb"\x1b\[\?1049l"))  # It leaves the alternate screen.
    assert top.wait(PATIENCE) == 0
    assert termios.tcgetattr(theirs) == settings
