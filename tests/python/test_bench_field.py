"""The race runs in its namespace, and names what did not run. No figure is judged here."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

# Adds systems that misbehave to the roster, then races as `python -m bench.field` does.
WITH_STAND_INS = """
import os, signal, subprocess, sys, types
from bench.field import roster
from bench.field.__main__ import main

def interfaces(workload, budget):
    if workload == "step":
        return 1e-6
    routes = open("/proc/net/route").read().splitlines()[1:]
    raise RuntimeError(f"{os.readlink('/proc/self/ns/net')} has {len(routes)} routes")

def crash(workload, budget):
    print("last words", flush=True)
    os._exit(3)

def hang(workload, budget):
    if workload == "step":
        return 1e-6
    stray = subprocess.Popen(["sleep", "600"], start_new_session=True)
    print(stray.pid, flush=True)
    signal.pause()

def wrong(workload, budget):
    from bench import workloads
    return workloads.noop(types.SimpleNamespace(call=lambda name: 1), budget)

module = sys.modules["bench.field.systems.stand_ins"] = types.ModuleType("stand_ins")
for runner in interfaces, crash, hang, wrong:
    name = runner.__name__
    setattr(module, name, lambda runner=runner: runner)
    roster.SYSTEMS[name] = roster.System(name, f"stand_ins:{name}", "pytest", ("noop", "step"), "")
roster.SYSTEMS["absent"] = roster.System("absent", "absent:start", "no-such-rival", ("noop",), "")
main()
"""


def field(*args, program=("-m", "bench.field"), under=()):
    command = [*under, sys.executable, *program, *map(str, args)]
    return subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)


@pytest.fixture(scope="module")
def user_namespaces():
    probe = subprocess.run(
        "unshare --map-root-user --net true", shell=True, capture_output=True, text=True
    )
    if probe.returncode:
        pytest.skip(f"user namespaces are unavailable: {probe.stderr.strip()}")


@pytest.fixture
def race(user_namespaces, tmp_path):
    """Gives the printed report, and the entries of each system."""

    def run(*args, **options):
        done = field(*args, "--quick", "--json", tmp_path / "race.json", **options)
        assert (done.returncode, done.stderr) == (0, "")
        systems = json.loads((tmp_path / "race.json").read_text())["systems"]
        return done.stdout, {name: system["workloads"] for name, system in systems.items()}

    return run


def test_oxcart_is_compared_in_every_workload(race):
    report, entries = race("oxcart", "zmq", "memcpy", "raw-tcp", "gym-sync")
    assert "Did not run" not in report
    assert "of memcpy" in report
    assert {name: set(entry["times_as_fast_as"]) for name, entry in entries["oxcart"].items()} == {
        **{name: {"zmq"} for name in ("noop", "step", "pipelined", "batched", "actors")},
        "bulk": {"zmq", "memcpy"},
        "envs": {"gym-sync"},
        "generators": set(),
        "steps": set(),
    }
    (ours,), (theirs,) = (entries[name]["noop"]["seconds"] for name in ("oxcart", "zmq"))
    assert entries["oxcart"]["noop"]["times_as_fast_as"]["zmq"] == theirs / ours


def test_streams_are_compared_with_each_rival_that_ran():
    program = """
from bench.field import report
results = {"oxcart": [1e-6], "ray-serve": [2e-4], "litserve": [5e-5]}
results = {name: {"steps": seconds} for name, seconds in results.items()}
print(report.render(report.summarize(results, 1, 0.5)))
"""
    report = field(program=("-c", program)).stdout
    assert "steps items/s" in report
    assert "In steps, oxcart reaches 200x ray-serve and 50x litserve." in report


def test_rivals_that_do_not_run_are_named_and_leave_no_process(race):
    names = ["interfaces", "crash", "hang", "wrong", "absent"]
    report, entries = race(*names, "--rounds=2", "--time-limit=3", program=("-c", WITH_STAND_INS))
    errors = {name: entries[name]["noop"]["error"] for name in names}
    assert all(f"{name} (noop" in report and errors[name] in report for name in names)
    assert errors["absent"].startswith("no-such-rival is not installed")
    assert errors["crash"] == "its process ended with status 3; last output: last words"
    assert errors["wrong"] == 'failed: assert client.call("nothing") is None'

    reason, stray = errors["hang"].split("; last output: ")
    assert reason == "no figure within 3 s"
    assert not Path("/proc", stray).exists()
    assert entries["hang"]["step"]["seconds"] == [1e-6, 1e-6]

    assert errors["interfaces"].endswith("has 0 routes")
    assert os.readlink("/proc/self/ns/net") not in errors["interfaces"]
    assert entries["interfaces"]["step"]["seconds"] == [1e-6, 1e-6]


def test_nothing_starts_without_a_namespace(user_namespaces):
    # A user with no mapping may make no user namespace of its own.
    done = field("oxcart", "--quick", under=("unshare", "--user"))
    assert (done.returncode, done.stdout) == (1, "")
    assert "cannot make a network namespace" in done.stderr


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (["oxkart"], "no system is named 'oxkart'"),
        (["--only=noop,nope"], "no workload is named 'nope'"),
        (["--rounds=0"], "must be at least 1"),
        (["memcpy", "--only=noop"], "none of these systems runs any"),
        (["--json=no/such/folder.json"], "cannot write"),
    ],
)
def test_bad_options_are_refused(args, message):
    done = field(*args)
    assert done.returncode == 2
    assert message in done.stderr
