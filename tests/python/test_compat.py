"""What earlier releases stored still opens, and their peers are still understood."""

import json
import os
import secrets
import subprocess
import sys
from collections import Counter, deque
from http import HTTPStatus
from pathlib import Path

import pytest
import torch
from compat.exchanges import LIVE_EXCHANGES
from compat.feature_exchanges import RECORDED
from compat.recording import ERROR, GUEST, HOST, REQUEST, Player
from compat.training import CHECKPOINT, LATER_MODEL, Run
from support.compare import assert_same
from support.waiting import PATIENCE, in_background

import oxcart

RELEASE = Path(__file__).parents[2] / "build/release/python"
WITHOUT_RANDOM_IDS_OR_TIMES = {"calls", "batches", "typed-values", "streams"}


def assert_holds(state, stored):
    """A later release may add entries to a state, but must keep each of the stored ones."""
    if isinstance(stored, dict):
        for key, value in stored.items():
            assert_holds(state[key], value)
    elif isinstance(stored, torch.Tensor):
        torch.testing.assert_close(state, stored, rtol=0, atol=0)
    else:
        assert state == stored


def test_a_checkpoint_opens_whole_and_the_run_goes_on_as_it_did(club):
    (group,) = club.found(1)
    with torch.random.fork_rng([]):
        run = Run(group, seed=1)
    run.accumulator.load_state_dict(torch.load(CHECKPOINT, weights_only=True))
    stored = torch.load(CHECKPOINT, weights_only=True)
    assert (stored.pop("format"), run.accumulator.version) == (1, 3)
    assert_holds(run.accumulator.state_dict(), stored)
    run.train_to(6)
    later = torch.load(LATER_MODEL, weights_only=True)
    torch.testing.assert_close(run.model.state_dict(), later, rtol=1e-4, atol=1e-4)


@pytest.fixture
def replay(cleanup):
    def replay(name, side, peer, live_part):
        player = Player(name, side, peer.listen(), PATIENCE)
        cleanup.callback(player.close)
        live = in_background(live_part)
        player.play()
        cleanup.callback(lambda kept: None, live.result(PATIENCE))
        assert player.pairs
        for recorded, sent in player.pairs:
            assert sent.kind == recorded.kind, sent
            if recorded.kind == REQUEST:
                assert sent.load == recorded.load  # Its mode
            if name.partition("/")[2] in WITHOUT_RANDOM_IDS_OR_TIMES:
                texts_begin = 2 if recorded.kind == ERROR else None
                assert sent.content[:texts_begin] == recorded.content[:texts_begin]

    return replay


@pytest.mark.parametrize("name", RECORDED)
def test_a_recorded_guest_is_served(name, make_peer, replay):
    peer = make_peer("broker", transport="tcp")
    prepared = RECORDED[name].prepare(peer)
    replay(name, GUEST, peer, lambda: RECORDED[name].host(prepared))


@pytest.mark.parametrize("name", RECORDED)
def test_a_recorded_host_is_understood(name, make_peer, replay):
    peer = make_peer("guest", transport="tcp")
    replay(name, HOST, peer, lambda: RECORDED[name].guest(peer))


@pytest.mark.compat
@pytest.mark.parametrize("name", LIVE_EXCHANGES)
@pytest.mark.parametrize("transport", ["auto", "tcp"])
@pytest.mark.parametrize("token", [None, secrets.token_hex()], ids=["no token", "token"])
@pytest.mark.parametrize("release_is", ["host", "guest"])
def test_a_live_peer_of_the_release(name, transport, token, release_is, make_peer, cleanup):
    exchange = LIVE_EXCHANGES[name]
    options = {"transport": transport, "token": token, "timeout": PATIENCE}

    def start_release(address):
        order = json.dumps({"name": name, "address": address, "options": options})
        paths = os.pathsep.join(map(str, [RELEASE, Path(__file__).parent]))
        process = subprocess.Popen(
            [sys.executable, "-m", "compat.release_peer", order],
            env=os.environ | {"PYTHONPATH": paths},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )
        cleanup.enter_context(process)
        cleanup.callback(process.kill)
        assert process.stdout.readline().startswith(str(RELEASE))
        return process

    if release_is == "host":
        release = start_release(None)
        peer = make_peer("guest", **options)
        peer.connect(release.stdout.readline())
        kept = exchange.guest(peer)
    else:
        peer = make_peer("broker", **options)
        kept = exchange.prepare(peer)
        release = start_release(peer.listen())
        exchange.host(kept)
    assert release.stdout.readline() == "finished\n"
    link = peer.stats()["links"]["broker" if release_is == "host" else "guest"]
    assert link["transport"] == ("shm" if transport == "auto" else "tcp")
    assert link["authenticated"] == bool(token)
    release.communicate("\n", PATIENCE)
    assert release.returncode == 0


ECHO_SERVER = """
import oxcart, sys
with oxcart.Peer("release", allow_pickle=sys.argv[1] == "True") as peer:
    peer.define("echo", lambda tree: tree)
    print(oxcart.__file__, peer.listen(), sep="\\n", flush=True)
    sys.stdin.read()
"""


@pytest.fixture
def run_release(cleanup):
    """Runs a program on the release. It must print `oxcart.__file__` first."""

    def run(program, argument):
        release = subprocess.Popen(
            [sys.executable, "-c", program, str(argument)],
            env=os.environ | {"PYTHONPATH": str(RELEASE)},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )
        cleanup.enter_context(release)
        assert release.stdout.readline().startswith(str(RELEASE))
        return release

    return run


@pytest.mark.compat
@pytest.mark.parametrize("allow_pickle", [False, True])
def test_a_type_that_the_release_lacks_is_pickled_or_fails_alone(
    allow_pickle, make_peer, run_release
):
    release = run_release(ECHO_SERVER, allow_pickle)
    peer = make_peer(allow_pickle=allow_pickle)
    peer.connect(release.stdout.readline())
    for value in {1}, HTTPStatus.OK, Path("a"), torch.float16, Counter(a=1), deque([1]):
        if allow_pickle:
            assert_same(peer.call("release", "echo", value), value)
        else:
            with pytest.raises(
                oxcart.EncodeError, match=type(value).__name__.removeprefix("Posix")
            ):
                peer.call("release", "echo", value)
    assert peer.call("release", "echo", 1) == 1


@pytest.mark.compat
@pytest.mark.parametrize("transport", ["auto", "tcp"])
@pytest.mark.parametrize("to", ["release", "rel*"])
def test_the_release_cannot_be_asked_for_a_stream_or_a_session(
    transport, to, make_peer, run_release
):
    peer = make_peer(transport=transport)
    echo = peer.remote(to).echo
    before_the_link = echo.stream(1)
    peer.connect(run_release(ECHO_SERVER, False).stdout.readline())
    for attempt in (lambda: next(before_the_link), lambda: next(echo.stream(1)), echo.open):
        with pytest.raises(oxcart.Error, match=r"older release.*no streams or sessions") as caught:
            attempt()
        assert not caught.value.may_have_run
        assert echo(1) == 1
    assert peer.stats()["links"]["release"]["resumes"] == 0


CALLER = """
import json, oxcart, sys
print(oxcart.__file__)
with oxcart.Peer() as peer:
    peer.connect(sys.argv[1])
    errors = [peer.submit("server", name, 1).exception() for name in ("items", "steps", "keep")]
    print(json.dumps([[str(error), error.may_have_run] for error in errors]))
    print(peer.call("server", "echo", 1))
"""


@pytest.mark.compat
def test_the_release_is_told_why_it_cannot_call_a_stream_or_a_state(server, address, run_release):
    server.define("items", lambda x: (yield x))
    server.define("steps", oxcart.Steps(print, print), batch=oxcart.Batching(2))
    server.define("keep", lambda state, x: (state, x), state=oxcart.State(0))
    server.define("echo", lambda x: x)
    errors, echoed = map(json.loads, run_release(CALLER, address).stdout)
    for (message, may_have_run), verb in zip(errors, ["stream", "stream", "open"], strict=True):
        assert (f"use {verb}()" in message, may_have_run) == (True, False)
    assert echoed == 1


TOKEN = "0123456789abcdef"
LARGE_TOPIC = f"""
import oxcart, sys
with oxcart.Peer("release", transport="tcp", token="{TOKEN}") as peer:
    print(oxcart.__file__, flush=True)
    peer.connect(sys.argv[1])
    array = peer.subscribe("today", "weights").wait(timeout={PATIENCE})[1]
    peer.publish("weights", array + 1)
    print(peer.listen(), flush=True)
    sys.stdin.read()
"""


@pytest.mark.compat
@pytest.mark.parametrize("transport", ["auto", "tcp"])
def test_large_values_go_to_and_from_the_release_beside_relays(transport, make_peer, run_release):
    def check(publisher, address, expected):
        subscriptions = []
        for _ in range(4):
            peer = make_peer(transport=transport, token=TOKEN)
            peer.connect(address)
            subscriptions.append(peer.subscribe(publisher, "weights"))
            assert torch.equal(subscriptions[-1].wait(timeout=PATIENCE)[1], expected)
        return subscriptions

    today, weights = make_peer("today", transport="tcp", token=TOKEN), torch.arange(1 << 19)
    today.publish("weights", weights)
    address = today.listen()
    members = check("today", address, weights)
    check("release", run_release(LARGE_TOPIC, address).stdout.readline(), weights + 1)
    assert today.stats()["topics"]["weights"]["hosts"] == (
        len(members) if transport == "tcp" else 1
    )
