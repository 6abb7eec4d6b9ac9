"""The audit behind `make chaos` finds each way of breaking the promise, and nothing else."""

import itertools
import runpy
from pathlib import Path
from types import SimpleNamespace

import pytest

ledger = SimpleNamespace(**runpy.run_path(Path(__file__).parents[1] / "trials" / "ledger.py"))

LATE = 20 + ledger.SLACK + 0.1
LOST = {"outcome": "PeerLost"}
OUTAGE = ("outage", "server", 10.5, 12)


@pytest.fixture
def enter(tmp_path):
    """Writes a call that by default begins at 10, runs once, and ends well before 20."""
    pen = ledger.Pen(tmp_path)

    def enter(number, to="server", began=10, starts=(10.5,), intact=True, hurried=False, **end):
        terms = {"ordered": True, "hurried": hurried, "began": began, "deadline": 20}
        pen.write("begin", number, caller="client", to=to, **terms)
        for time in starts:
            pen.write("start", number, at=time, intact=intact)
        end = {"ended": 11, "outcome": "ok", **end}
        if end["ended"]:
            pen.write("end", number, **end)

    return enter


def audit(directory, *faults):
    book = ledger.Ledger()
    book.faults += [ledger.Fault(*fault) for fault in faults]
    book.read(directory)
    book.read(directory)  # It must not count anything twice.
    return {verdict: numbers for verdict, numbers in book.audit().items() if numbers}


@pytest.mark.parametrize(
    ("call", "faults", "verdict"),
    [
        ({}, [], None),
        ({"ended": None}, [], "lost"),
        ({"starts": ()}, [], "lost"),
        ({"ended": None}, [("kill", "client", 15, 15.1)], None),
        ({"ended": None}, [("kill", "client", 5, 5.1), ("kill", "client", 30, 30.1)], "lost"),
        ({"ended": None}, [("kill", "server", 15, 15.1)], "lost"),
        ({"starts": (10.5, 10.6)}, [], "repeated"),
        ({"ended": LATE}, [], "hung"),
        ({"ended": LATE}, [("freeze", "client", 19, 21)], None),
        ({"ended": LATE}, [("freeze", "client", 11, 16)], "hung"),
        ({"ended": LATE}, [("freeze", "server", 19, 21)], "hung"),
        ({"outcome": "wrong"}, [], "corrupted"),
        ({"intact": False}, [], "corrupted"),
        ({**LOST, "may_have_run": False}, [OUTAGE], "denied a run"),
        ({**LOST, "may_have_run": False, "starts": ()}, [OUTAGE], None),
        (LOST, [OUTAGE], None),
        ({**LOST, "to": "serv*"}, [OUTAGE], None),
        ({**LOST, "to": "bystander"}, [OUTAGE], "failed unduly"),
        (LOST, [("outage", "server", 1, 9), ("nuisance", "server", 10, 12)], "failed unduly"),
        ({"outcome": "RemoteError"}, [OUTAGE], "failed unduly"),
        ({"outcome": "Timeout"}, [], "failed unduly"),
        ({"outcome": "Timeout", "hurried": True}, [], None),
        ({**LOST, "hurried": True}, [], "failed unduly"),
    ],
)
def test_verdict(enter, tmp_path, call, faults, verdict):
    enter("a", **call)
    assert audit(tmp_path, *faults) == ({verdict: ["a"]} if verdict else {})


def test_a_call_that_is_overtaken_is_reordered(enter, tmp_path):
    enter("a", began=10.0, starts=[10.6])
    enter("b", began=10.1, starts=[10.5])
    assert audit(tmp_path) == {"reordered": ["a"]}


def test_a_run_of_a_call_that_nobody_made_is_corrupted(tmp_path):
    ledger.Pen(tmp_path).write("start", "a", at=10, intact=True)
    assert audit(tmp_path) == {"corrupted": ["a"]}


def test_a_line_torn_by_a_kill_is_left_out(enter, tmp_path):
    enter("a")
    (tmp_path / "killed.ledger").write_text('["start", "a", {"at')
    assert audit(tmp_path) == {}


ONE = ledger.mix(ledger.INITIAL, 1)
ONE_TWO, TWO = ledger.mix(ONE, 2), ledger.mix(ledger.INITIAL, 2)
RESET = {"verb": "reset"}
TIMED_OUT = {"value": 1, "outcome": "Timeout", "hurried": True}


@pytest.fixture
def note(tmp_path):
    """Writes one entry of a session or a stream, each a second after the last."""
    pen, times = ledger.Pen(tmp_path), itertools.count(10)

    def note(number, verb="call", session=None, runs=True, closes=0, hurried=False, **end):
        now = next(times)
        terms = {"ordered": True, "hurried": hurried, "began": now, "deadline": now + 5}
        pen.write("begin", number, caller="client", to="server", verb=verb, **terms)
        if runs and verb in ("call", "stream"):
            pen.write("start", number, at=now + 0.1, intact=True, server="server")
        pen.write("end", number, **{"ended": now + 0.5, "outcome": "ok", "session": session, **end})
        for _ in range(closes):
            pen.write("close", number)

    return note


@pytest.mark.parametrize(
    ("earlier", "result", "is_right"),
    [
        ([{"value": 1, "result": ONE}], ONE_TWO, True),
        ([{"value": 1, "result": ONE}], TWO, False),
        ([{"value": 1, "result": ONE}], ledger.mix(ledger.mix(ONE, 1), 2), False),
        ([{"value": 1, "result": ONE}, RESET], TWO, True),
        ([{"value": 1, "result": ONE}, RESET], ONE_TWO, False),
        ([TIMED_OUT], ONE_TWO, True),
        ([{**TIMED_OUT, "runs": False}], TWO, False),
        ([{**TIMED_OUT, "runs": False, "may_have_run": False}], TWO, True),
    ],
)
def test_a_sessions_results_must_equal_a_serial_replay(note, tmp_path, earlier, result, is_right):
    note("s", "open", closes=1)
    for index, call in enumerate(earlier):
        note(str(index), session="s", **call)
    note("last", session="s", value=2, result=result)
    assert audit(tmp_path) == ({} if is_right else {"unlike a serial replay": ["last"]})


@pytest.mark.parametrize(
    ("outcome", "faults", "is_due"),
    [
        ("SessionLost", [], False),
        ("SessionLost", [("outage", "server", 10.6, 10.7)], True),
        ("SessionLost", [("outage", "server", 8, 9)], False),
        ("PeerLost", [("outage", "server", 10, 12)], False),
    ],
)
def test_a_session_is_lost_only_to_an_outage_in_its_life(note, tmp_path, outcome, faults, is_due):
    note("s", "open", closes=1)
    note("a", session="s", value=1, outcome=outcome)
    assert audit(tmp_path, *faults) == ({} if is_due else {"failed unduly": ["a"]})


@pytest.mark.parametrize(
    ("items", "outcome", "is_right"),
    [
        ([0, 1, 2], "ok", True),
        ([0, 1], "closed", True),
        ([0, 1], "PeerLost", True),
        ([0, 1], "ok", False),
        ([0, 1, 2, 3], "ok", False),
        ([0, 2], "closed", False),
        ([0, 0, 1], "PeerLost", False),
        ([0, 2, 1], "ok", False),
    ],
)
def test_a_stream_must_give_each_item_once_and_in_order(note, tmp_path, items, outcome, is_right):
    note("a", "stream", closes=1, limit=3, items=items, outcome=outcome)
    found = audit(tmp_path, ("outage", "server", 10, 12))
    assert found == ({} if is_right else {"with wrong items": ["a"]})


@pytest.mark.parametrize("verb", ["open", "stream"])
@pytest.mark.parametrize(
    ("closes", "faults", "verdict"),
    [
        (1, [], None),
        (0, [], "never closed"),
        (2, [], "closed twice"),
        (0, [("kill", "server", 30, 30.1)], None),
        (2, [("kill", "server", 30, 30.1)], "closed twice"),
        (0, [("kill", "server", 5, 5.1)], "never closed"),
        (0, [("kill", "client", 30, 30.1)], "never closed"),
    ],
)
def test_a_server_that_lives_must_close_each_once(note, tmp_path, verb, closes, faults, verdict):
    note("a", verb, closes=closes, limit=0)
    if verb == "open":
        note("b", session="a", value=1, result=ONE)
    assert audit(tmp_path, *faults) == ({verdict: ["a"]} if verdict else {})


def test_the_close_of_what_nobody_held_is_one_too_many(tmp_path):
    ledger.Pen(tmp_path).write("close", "nobody")
    assert audit(tmp_path) == {"closed twice": ["nobody"]}
