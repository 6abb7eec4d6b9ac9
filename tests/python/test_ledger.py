"""The audit behind `make chaos` finds each way of breaking the promise, and nothing else."""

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
