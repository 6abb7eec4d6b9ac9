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
    report, entries = race("oxcart", "zmq", "memcpy", "raw-tcp", "gym-sync", "central", "loop")
    assert "Did not run" not in report
    assert "of memcpy" in report
    assert {name: set(entry["times_as_fast_as"]) for name, entry in entries["oxcart"].items()} == {
        **{name: {"zmq"} for name in ("noop", "step", "pipelined", "batched", "actors")},
        "bulk": {"zmq", "memcpy"},
        "envs": {"gym-sync"},
        "generators": set(),
        "steps": set(),
        "restart": set(),
    }
    assert {name: set(entry["times_as_fast_as"]) for name, entry in entries["central"].items()} == {
        "cartpole": {"loop"},
        "arrays": {"loop"},
        "learn": set(),
    }
    (ours,), (theirs,) = (entries[name]["noop"]["seconds"] for name in ("oxcart", "zmq"))
    assert entries["oxcart"]["noop"]["times_as_fast_as"]["zmq"] == theirs / ours


def test_streams_are_compared_with_each_rival_that_ran():
    program = """
from bench.field import heat, report
results = {"oxcart": [1e-6], "ray-serve": [2e-4], "litserve": [5e-5]}
results = {name: {"steps": seconds} for name, seconds in results.items()}
print(report.render(report.summarize(results, 1, heat.Terms(0.5, 90, 60))))
"""
    report = field(program=("-c", program)).stdout
    assert "steps items/s" in report
    assert "In steps, oxcart reaches 200x ray-serve and 50x litserve." in report


def test_training_is_timed_to_the_goal_or_reported_as_over_the_limit():
    program = """
import itertools, time
from bench.field import heat, report, training
time.perf_counter = itertools.count(100).__next__

def seconds(returns):
    progress = training.Progress(60)
    while not progress.is_over(returns):
        pass
    return progress.seconds

results = {"sb3": [[500] * 5, [500] * 10, [474] * 100], "rllib": [[], [], [475] * 50]}
results = {name: {"learn": [*map(seconds, seeds)]} for name, seeds in results.items()}
print(report.render(report.summarize(results, 3, heat.Terms(0.5, 90, 60))))
"""
    report = field(program=("-c", program)).stdout
    assert "By seed, sb3 learns in 19, 10, over 60 s." in report
    assert ["rllib", "over", "60"] in [line.split() for line in report.splitlines()]


def test_a_rival_runs_in_its_own_environment(race, tmp_path):
    program = f"""
import sys
from bench.field import environments, roster
from bench.field.__main__ import main

sys.prefix = {str(tmp_path)!r}
environments.create("own")
packages = environments.packages("own")
(packages / "numpy-0.1.dist-info").mkdir()
(packages / "numpy-0.1.dist-info/METADATA").write_text("Name: numpy\\nVersion: 0.1")
(packages / "mark.pth").write_text("import sys; open(sys.prefix + '/ran', 'w').close()")
for name in "own", "unmade":
    roster.SYSTEMS[name] = roster.System(name, "limits:memcpy", "numpy", ("bulk",), "", name)
main()
"""
    report, entries = race("own", "unmade", program=("-c", program))
    assert "figure" in entries["own"]["bulk"]
    assert "numpy 0.1:" in report
    assert (tmp_path / "rivals/own/ran").exists()
    assert "is not installed" in entries["unmade"]["bulk"]["error"]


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
        (["--learn-limit=0"], "must be at least 1"),
        (["memcpy", "--only=noop"], "none of these systems runs any"),
        (["--json=no/such/folder.json"], "cannot write"),
    ],
)
def test_bad_options_are_refused(args, message):
    done = field(*args)
    assert done.returncode == 2
    assert message in done.stderr
