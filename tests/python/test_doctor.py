"""`oxcart doctor`."""

import resource
import secrets
import socket

import pytest
import torch
from support.commands import ODD_NAME, is_plain_text, run
from support.waiting import PATIENCE, in_background

import oxcart
from oxcart._cli.host_checks import check_host

STEPS = ["resolve", "connect", "greet", "authenticate", "link"]


def findings_in(outcome):
    """A verdict and a text by subject."""
    lines = [line for line in outcome.out.splitlines() if not line.startswith(" ")]
    return {line[6:21].strip(): (line[:6].strip(), line[21:]) for line in lines}


def assert_fails_at(outcome, step, cause):
    findings = findings_in(outcome)
    passed = STEPS[: STEPS.index(step)]
    assert outcome.status == 1
    assert list(findings)[-len(passed) - 1 :] == [*passed, step]
    assert [findings[each][0] for each in (*passed, step)] == ["ok"] * len(passed) + ["FAIL"]
    assert cause in findings[step][1]


def test_without_an_address_it_describes_the_installation(capsys):
    outcome = run(capsys, "doctor")
    findings = findings_in(outcome)
    assert (outcome.status, outcome.err) == (0, "")
    assert oxcart.__version__ in findings["oxcart"][1]
    assert torch.__version__ in findings["torch"][1]
    are_built = oxcart._core.build_info()["cuda_kernels"]
    assert findings["CUDA kernels"][1].startswith("built" if are_built else "not built")
    assert findings["shared memory"][0] == "ok"
    assert "resolve" not in findings


def check_under_limits(parent):
    resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
    resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20, 1 << 20))
    return {finding.subject: (finding.verdict, finding.text) for finding in check_host(PATIENCE)}


def test_it_warns_of_limits_that_get_in_the_way(start_child):
    findings = start_child(check_under_limits).receive()
    for subject, cause in (
        ("descriptors", "256"),
        ("memory limits", "ulimit -f is 1 MiB"),
        ("shared memory", "File too large"),
    ):
        assert findings[subject][0] == "warn"
        assert cause in findings[subject][1]


@pytest.mark.parametrize(("option", "shown"), [("auto", "shm"), ("tcp", "tcp, under TLS")])
def test_it_passes_each_step_and_measures_the_link(make_peer, monkeypatch, capsys, option, shown):
    token = secrets.token_hex()
    monkeypatch.setenv("OXCART_TOKEN", token)
    limits = oxcart.Limits(max_message_bytes=100_000)
    address = make_peer(ODD_NAME, transport=option, limits=limits).listen()
    outcome = run(capsys, "doctor", f" {address.replace('127.0.0.1', 'localhost')} ")
    findings = findings_in(outcome)
    assert outcome.status == 0
    assert {findings[step][0] for step in (*STEPS, "latency", "bandwidth")} == {"ok"}
    assert (findings["resolve"][1], findings["transport"][1]) == (address, shown)
    assert "round trip" in findings["latency"][1]
    assert "B/s" in findings["bandwidth"][1]
    assert is_plain_text(outcome.out)
    assert token not in outcome.out + outcome.err


def test_a_malformed_address_fails(capsys):
    outcome = run(capsys, "doctor", "127.0.0.1")
    assert outcome.status == 1
    assert "port is missing" in findings_in(outcome)["dial"][1]


def test_a_host_that_cannot_be_resolved_fails_at_resolve(capsys):
    # No name has an empty label, so the resolver refuses this without asking a server.
    assert_fails_at(run(capsys, "doctor", "a..b:1"), "resolve", "cannot resolve 'a..b'")


def test_an_address_where_nothing_listens_fails_at_connect(dead_address, socket_dir, capsys):
    assert_fails_at(run(capsys, "doctor", dead_address()), "connect", "refused")
    assert_fails_at(run(capsys, "doctor", f"unix://{socket_dir}/none"), "connect", "No such file")


def test_another_program_fails_at_greet(cleanup, capsys):
    listener = cleanup.enter_context(socket.create_server(("127.0.0.1", 0)))
    listener.settimeout(PATIENCE)

    def greet():
        connection = cleanup.enter_context(listener.accept()[0])
        connection.sendall(b"SSH-2.0-OpenSSH_9.2\r\n")

    in_background(greet)
    outcome = run(capsys, "doctor", f"127.0.0.1:{listener.getsockname()[1]}")
    assert_fails_at(outcome, "greet", "not an Oxcart peer")


def test_a_silent_listener_fails_at_greet(cleanup, capsys):
    listener = cleanup.enter_context(socket.create_server(("127.0.0.1", 0)))
    outcome = run(capsys, "doctor", f"127.0.0.1:{listener.getsockname()[1]}", timeout=3)
    assert_fails_at(outcome, "greet", "no answer in 3 s")


@pytest.mark.parametrize(
    ("theirs", "ours", "cause"),
    [
        ("a" * 16, "", "needs a token"),
        (None, "a" * 16, "has no token"),
        ("a" * 16, "b" * 16, "token"),
    ],
)
def test_tokens_that_differ_fail_at_authenticate(
    make_peer, monkeypatch, capsys, theirs, ours, cause
):
    address = make_peer(token=theirs).listen()
    monkeypatch.setenv("OXCART_TOKEN", ours)
    assert_fails_at(run(capsys, "doctor", address), "authenticate", cause)


def test_a_full_peer_fails_at_link(make_peer, capsys):
    full, other = make_peer("full", limits=oxcart.Limits(max_connections=1)), make_peer()
    full.define("nothing", lambda: None)
    address = full.listen()
    other.connect(address)
    other.call("full", "nothing")
    assert_fails_at(run(capsys, "doctor", address), "link", "max_connections")
