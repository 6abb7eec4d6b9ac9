"""`oxcart top`, `oxcart doctor` and the metrics, over a glob."""

import copy
import json
import os
import re
import signal
import stat

import pytest
from rich.cells import cell_len
from support.commands import ODD_NAME, is_plain_text, run
from support.waiting import PATIENCE, eventually, results

import oxcart
from oxcart._cli.fleet import Fleet, Sample
from oxcart._cli.fleet_checks import check_fleet, compare
from oxcart._cli.interval import Interval
from oxcart._cli.probe import Probe
from oxcart._cli.view import draw_fleet
from oxcart.metrics import Collector

# A frozen peer stays linked for as long as a test lasts.
LIMITS = oxcart.Limits(dead_after=10 * PATIENCE)


def serve_replica(parent, name, hub):
    with oxcart.Peer(name, limits=LIMITS) as peer:
        peer.define("invert", lambda x: 1 / x)
        address = peer.listen()
        peer.connect(hub)
        parent.send(address)
        parent.recv()


@pytest.fixture
def server(make_peer):
    return make_peer("hub", limits=LIMITS)


@pytest.fixture
def start(start_child, server, address):
    """Starts a replica in a process of its own, and waits until the hub is linked to it."""

    def start(name):
        child = start_child(serve_replica, name, address)
        child.address = child.receive()
        server.members(name, at_least=1)
        return child

    return start


@pytest.fixture
def follow(cleanup):
    return lambda address, *globs: Fleet(
        cleanup.enter_context(Probe("top", address, PATIENCE, "tcp")), globs
    )


def freeze(child):
    child.signal(signal.SIGSTOP)
    threads = f"/proc/{child.pid}/task"

    def is_stopped(thread):
        with open(f"{threads}/{thread}/status") as status:
            return "State:\tT" in status.read()

    eventually(lambda: all(map(is_stopped, os.listdir(threads))))


def rows(sample, width=80, height=24):
    lines = [line.plain for line in draw_fleet(sample, "title", "", width, height)]
    return {line.split()[0]: line.split()[1:] for line in reversed(lines) if line}


def values(collector, metric, label="peer"):
    samples = [sample for family in collector.collect() for sample in family.samples]
    return {s.labels[label]: s.value for s in samples if s.name == f"oxcart_{metric}"}


def test_top_reaches_a_fleet_through_one_neighbour(start, server, address, make_peer, capsys):
    start("model-0"), start("model-1"), start("other")
    server.call("model-1", "invert", 1)
    outbound = make_peer("model-" + ODD_NAME)
    outbound.connect(address)
    server.members("model-*", at_least=3)

    outcome = run(capsys, "top", address, "--json", " model-* ")
    assert (outcome.status, outcome.err) == (0, "")
    stats = json.loads(outcome.out)
    assert list(stats) == ["model-0", "model-1", outbound.name]
    assert stats["model-1"]["functions"]["invert"]["calls"] == 1
    assert list(stats["model-1"]["links"]) == ["hub"]

    drawn = run(capsys, "top", address, "model-*", "hub", "--interval=0.01").out
    assert is_plain_text(drawn + outcome.out)
    assert "peers 4   not answering 0" in drawn
    assert {"hub", "model-0", "model-1", "invert"} < set(drawn.split())
    assert r"model-\x9b2J" in drawn
    assert "other" not in drawn


def test_a_members_address_leads_to_the_rest_even_after_its_death(make_peer, follow):
    parent = make_peer("parent")  # Like that of actors, it does not listen.
    replicas = [make_peer(f"model-{index}") for index in range(3)]
    addresses = [replica.listen() for replica in replicas[:2]]
    for address in addresses:
        parent.connect(address)
    results([parent.submit(name, "oxcart/ping/inspector") for name in ("model-0", "model-1")])
    fleet = follow(addresses[0], "model-*")
    eventually(lambda: list(fleet.sample().intervals) == ["model-0", "model-1"])
    replicas[0].close()
    parent.connect(replicas[2].listen())
    eventually(lambda: list(fleet.sample(0.1).intervals) == ["model-1", "model-2"])


def test_top_follows_a_death_and_a_restart_and_outlives_the_hub(start, server, address, follow):
    first, _ = start("model-0"), start("model-1")
    results([server.submit("model-0", "invert", 1) for _ in range(20)])
    fleet = follow(address, "model-*")
    assert fleet.sample().intervals["model-0"].now["functions"]["invert"]["calls"] == 20
    first.kill()
    eventually(lambda: "model-0" not in server.stats()["links"])
    start("model-0")
    server.call("model-0", "invert", 1)
    seen = []
    eventually(lambda: seen.append(fleet.sample().intervals.get("model-0")) or seen[-1])
    assert seen[-1].now["functions"]["invert"]["calls"] == 1

    server.close()
    eventually(lambda: list(fleet.sample(0.1).intervals) == ["model-0", "model-1"])


def test_a_frozen_member_holds_up_no_other_and_goes_when_it_dies(start, server, address, follow):
    frozen, _ = start("model-0"), start("model-1")
    fleet = follow(address, "model-*")
    fleet.sample()
    freeze(frozen)
    fleet.sample(0)
    server.call("model-1", "invert", 1)

    def has_shown_the_call():
        sample = fleet.sample()
        assert sample.problems["model-0"] == "it does not answer"
        shown = sample.intervals.get("model-1")
        return shown and shown.now["functions"]["invert"]["calls"] == 1

    eventually(has_shown_the_call)
    assert rows(fleet.sample())["model-0"] == ["it", "does", "not", "answer"]
    frozen.signal(signal.SIGCONT)
    eventually(lambda: not fleet.sample().problems)
    frozen.kill()
    eventually(lambda: "model-0" not in rows(fleet.sample(0.1)))


@pytest.mark.parametrize("command", ["top", "doctor"])
def test_a_glob_that_matches_nothing_is_named(address, capsys, command):
    outcome = run(capsys, command, address, "hub", "model-*")
    assert outcome.status == 1
    assert f"no peer at or linked to {address} matches 'model-*'" in outcome.out + outcome.err


@pytest.mark.parametrize("glob", ["model-[^0]", "model-[!0]", "model-[[:digit:]]"])
def test_a_glob_matches_what_it_would_for_a_peer(server, address, make_peer, capsys, glob):
    for name in "model-0", "model-1", "model-x":
        make_peer(name).connect(address)
    server.members("model-*", at_least=3)
    shown = json.loads(run(capsys, "top", address, "--json", glob).out)
    assert list(shown) == server.members(glob) and len(shown) == 2


def test_an_endless_interval_is_refused(address, capsys):
    with pytest.raises(SystemExit):
        run(capsys, "top", address, "--interval=inf")
    assert "'inf' is more than a day" in capsys.readouterr().err


def test_an_unknown_option_is_not_taken_for_a_glob(address, capsys):
    with pytest.raises(SystemExit):
        run(capsys, "top", address, "--jsno")
    assert "unrecognized arguments: --jsno" in capsys.readouterr().err


def test_only_its_own_user_can_reach_a_probe_that_has_no_token(address, monkeypatch):
    listened = []
    monkeypatch.setattr(oxcart.Peer, "listen", lambda _, address: listened.append(address))
    with Probe("top", address, PATIENCE, "tcp") as probe:
        probe.listen()
        folder = os.path.dirname(listened[0].removeprefix("unix://"))
        assert stat.S_IMODE(os.stat(folder).st_mode) == 0o700
    assert not os.path.exists(folder)


@pytest.fixture
def stats_with(server):
    """Makes a peer's statistics, with changes to those of its function "f"."""
    server.define("f", lambda: None)
    blank = server.stats()

    def make(uptime=10, **changes):
        stats = copy.deepcopy(blank) | {"uptime_seconds": uptime}
        stats["functions"]["f"] |= changes
        return stats

    return make


def runs(count, seconds):
    return {"count": count, "p50": seconds, "max": seconds, "histogram": [[seconds, count]]}


def test_totals_add_each_peers_own_rate_and_a_restart_counts_from_zero(stats_with):
    changes = {
        "steady": (stats_with(10, calls=100), stats_with(12, calls=300, queued=2)),
        "restarted": (stats_with(50, calls=9000), stats_with(0.5, calls=10, queued=3)),
        "slow": (stats_with(10), stats_with(11, calls=2, run_seconds=runs(2, 0.25))),
        "quick": (stats_with(10), stats_with(11, calls=98, run_seconds=runs(98, 0.001))),
    }
    shown = rows(Sample({name: Interval.of_peer(*pair) for name, pair in changes.items()}, {}))
    assert [shown[name][2] for name in changes] == ["100", "20", "2", "98"]
    assert shown["f"] == ["220", "0", "0", "5", "0", "-", "1ms/250ms"]


def test_a_large_fleet_fits_one_screen_with_its_troubled_members_first(stats_with):
    now = {f"model-{index}": stats_with(2, calls=1) for index in range(100)}
    now["model-70"] = stats_with(2, calls=1, errors=1)
    now["model-80"] = stats_with(2, running=1, running_seconds=42.0)
    intervals = {name: Interval.of_peer(stats_with(1), stats) for name, stats in now.items()}
    sample = Sample(intervals, {"model-lost": "it said " + ODD_NAME * 9})
    lines = [line.plain for line in draw_fleet(sample, ODD_NAME, "", 80, 24)]
    assert len(lines) == 24
    assert max(map(cell_len, lines)) == 80
    assert is_plain_text("".join(lines))
    names = [line.split()[0].removeprefix("model-") for line in lines[4:10]]
    assert names == ["lost", "80", "70", "0", "1", "2"]
    assert lines[-1].split()[:2] == ["f", "99"]


def test_doctor_names_what_differs_in_a_fleet(stats_with):
    usual = {"calls": 100, "run_seconds": runs(100, 0.002)}
    peers = {name: stats_with(**usual) for name in ("well", "bare", "old")}
    assert {finding.verdict for finding in compare(peers)} == {"ok"}
    peers["bare"]["functions"].clear()
    del peers["old"]["topics"]
    peers["stuck"] = stats_with(**usual, running_seconds=60)
    peers["failing"] = stats_with(**usual, errors=30)
    peers["slow"] = stats_with(calls=100, run_seconds=runs(100, 0.02))
    peers["unused"] = stats_with()
    warnings = {f.subject: f.text.split(" on ")[-1] for f in compare(peers) if f.verdict == "warn"}
    same = {name: f"'{name}'" for name in ("stuck", "failing", "slow", "unused")}
    assert warnings == {"release": "'old'", "missing": "'bare'", **same}


def test_doctor_compares_the_members_of_a_glob(start, server, address, make_peer, capsys):
    start("model-0")
    odd = make_peer("model-" + ODD_NAME)
    odd.define("hold", lambda: None)
    odd.connect(address)
    server.members("model-*", at_least=2)
    outcome = run(capsys, "doctor", address, "model-*")
    assert outcome.status == 0
    assert "2 of 2 answer: 'model-0', " in outcome.out
    assert "'hold' is not defined on 'model-0'" in outcome.out
    assert is_plain_text(outcome.out)


def test_doctor_fails_for_a_member_that_it_cannot_reach(server, address, make_peer, dead_address):
    hidden, nowhere = make_peer("model-0"), dead_address()
    hidden.listen(advertise=nowhere)
    hidden.connect(address)
    failure = f"FAIL  member         'model-0': it timed out .* was found at {nowhere}"
    eventually(lambda: re.match(failure, str(next(check_fleet(address, ["model-*"], 0.2)))))


def test_series_come_and_go_with_their_peers(start, server, address, make_peer):
    first, frozen = start("model-0"), start("model-1")
    exporter = make_peer(limits=LIMITS)
    exporter.connect(address)
    collector = Collector(exporter.remote("model-*", timeout=PATIENCE))
    server.call("model-0", "invert", 1)
    eventually(lambda: values(collector, "calls_total") == {"model-0": 1, "model-1": 0})
    first.kill()
    eventually(lambda: exporter.members("model-*") == server.members("model-*") == ["model-1"])
    assert values(collector, "up") == {"model-1": 1}
    assert values(collector, "members", "glob") == {"model-*": 1}
    start("model-0")
    eventually(lambda: values(collector, "calls_total") == {"model-0": 0, "model-1": 0})

    freeze(frozen)
    impatient = Collector(exporter.remote("model-*", timeout=0.1))
    eventually(lambda: values(impatient, "up") == {"model-0": 1, "model-1": 0})
    exporter.close()
    assert values(collector, "members", "glob") == {"model-*": 0}
