"""Actors and workers are forked from a server, and still start as a new interpreter would."""

import os
import random
import resource
import signal
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from support.processes import is_running
from support.programs import run_program
from support.waiting import eventually

import oxcart


@pytest.fixture
def spawn(cleanup):
    """Starts an actor, and gives a function that evaluates an expression there."""

    class Runner:  # It goes by value, so the actor does not import this module, nor torch.
        def run(self, source):
            return eval(source, {"np": np, "os": os, "random": random, "signal": signal})

    return lambda: cleanup.enter_context(oxcart.spawn(Runner)).run


def test_actors_share_a_server_that_ends_with_the_last_of_them(spawn, cleanup):
    first, second = spawn(), spawn()
    server = first("os.getppid()")
    assert server == second("os.getppid()") != os.getpid()
    cleanup.close()
    eventually(lambda: not is_running(server))


def test_actors_have_random_states_of_their_own(spawn):
    draw = "random.random(), np.random.rand()"
    assert len({*spawn()(draw), *spawn()(draw)}) == 4


def test_each_actor_has_the_surroundings_of_its_own_spawn(spawn, monkeypatch, tmp_path, cleanup):
    look = "os.getcwd(), os.environ['CUDA_VISIBLE_DEVICES'], os.umask(0o22)"
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    cleanup.callback(os.umask, os.umask(0o22))
    assert spawn()(look) == (os.getcwd(), "0", 0o22)
    monkeypatch.chdir(tmp_path)
    assert spawn()(look) == (str(tmp_path), "0", 0o22)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "1")
    assert spawn()(look) == (str(tmp_path), "1", 0o22)
    os.umask(0o77)
    assert spawn()(look) == (str(tmp_path), "1", 0o77)
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    cleanup.callback(resource.setrlimit, resource.RLIMIT_NOFILE, limits)
    resource.setrlimit(resource.RLIMIT_NOFILE, (limits[0] - 1, limits[1]))
    assert spawn()("os.sysconf('SC_OPEN_MAX')") == limits[0] - 1


def test_an_actor_writes_where_its_parent_did_at_spawn(spawn, tmp_path, cleanup):
    cleanup.callback(os.close, original := os.dup(1))
    cleanup.callback(os.dup2, original, 1)
    for name in "first", "second":
        with open(tmp_path / name, "w") as file:
            os.dup2(file.fileno(), 1)
        spawn()(f"os.write(1, b'{name}')")
    assert [(tmp_path / name).read_text() for name in ("first", "second")] == ["first", "second"]


def test_an_actor_that_handles_a_signal_to_its_job_outlives_it(spawn):
    handles, does_not = spawn(), spawn()
    assert handles("os.getpgrp()") == os.getpgrp()
    handles("bool(signal.signal(signal.SIGTERM, lambda *_: None))")
    job = [handles("os.getppid()"), handles("os.getpid()"), does_not("os.getpid()")]
    for pid in job:
        os.kill(pid, signal.SIGTERM)
    eventually(lambda: not is_running(job[2]))
    assert handles("os.getppid()") == job[0]


def test_actors_are_lost_with_their_server_and_the_next_gets_a_new_one(spawn, caplog):
    run = spawn()
    pid = run("os.getpid()")
    os.kill(run("os.getppid()"), signal.SIGKILL)
    eventually(lambda: "died with the process that started it" in caplog.text)
    eventually(lambda: not is_running(pid))
    assert spawn()("1 + 1") == 2


def test_a_numpy_actor_of_a_parent_with_torch_has_none_and_is_small():
    class Adder:
        def add(self, x):
            return x + np.ones(2)

        def look(self):
            peak = Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]
            return "torch" in sys.modules, int(peak) * 1024

    assert torch.ones(1).item() == 1
    with oxcart.spawn(Adder) as actor:
        assert actor.add(np.ones(2)).tolist() == [2, 2]
        has_torch, peak = actor.look()
    assert not has_torch
    assert peak < 60e6


def test_a_pool_needs_no_torch_and_seeds_it_for_an_env_that_imports_it():
    run_program("late_torch_programs", "in_an_env")
