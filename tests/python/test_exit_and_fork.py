"""Processes that exit without closing their peers, and that fork with peers open."""

import os
import signal
import subprocess
import sys
import textwrap
import time
from pathlib import Path

from support.processes import is_running
from support.service import define_service
from support.waiting import PATIENCE, PROMPT, eventually

import oxcart

SUPPORT = Path(__file__).parent / "support"


def run_python(*args):
    command = [sys.executable, "-P", "-W", "ignore::DeprecationWarning", *args]
    return subprocess.run(
        command, capture_output=True, text=True, timeout=4 * PATIENCE, check=False
    )


def test_exiting_without_close_is_clean_every_time():
    run = run_python(SUPPORT / "exit_without_close.py", "50")
    assert (run.stdout.split(), run.stderr, run.returncode) == (["0"] * 50, "", 0)


def test_a_script_may_spawn_without_a_main_guard_and_exit_without_ending_its_actor(tmp_path):
    script = tmp_path / "script.py"
    source = """
        import dataclasses, os, oxcart

        @dataclasses.dataclass
        class Unreferenced:
            x: int

        class Actor:
            @dataclasses.dataclass
            class Nested:
                x: object

            def wrap(self, x):
                return self.Nested(x)

            def pid(self):
                return os.getpid()

        actor = oxcart.spawn(Actor)
        assert actor.wrap(Unreferenced(1)) == Actor.Nested(Unreferenced(1))
        print(actor.pid())
    """
    script.write_text(textwrap.dedent(source))
    run = run_python(script)
    assert (run.stderr, run.returncode) == ("", 0)
    eventually(lambda: not is_running(int(run.stdout)))


def test_a_forked_child_cannot_use_or_harm_the_peers_it_inherits(socket_dir):
    run = run_python(SUPPORT / "fork_with_peers.py", f"unix://{socket_dir}/socket")
    assert (run.stderr, run.returncode) == ("", 0)


def define_fork(peer):
    def fork():
        """Leaves a child that holds every descriptor, as a DataLoader's worker does."""
        if (pid := os.fork()) == 0:
            time.sleep(PATIENCE)
            os._exit(0)
        return pid

    define_service(peer)
    peer.define("fork", fork)


def test_a_forked_child_does_not_hide_the_death_of_its_parent(open_link, cleanup):
    link = open_link(define=define_fork)
    cleanup.callback(os.kill, link.server.fork(), signal.SIGKILL)
    running = link.occupy()
    link.process.signal(signal.SIGKILL)
    assert type(running.exception(PROMPT)) is oxcart.PeerLost


def test_exiting_ends_handlers_that_never_stop_computing():
    source = """
        import threading, time, oxcart, torch

        started = threading.Barrier(3)

        def compute(pause):
            started.wait()
            while True:
                torch.ones(200, 200).square().sum()
                time.sleep(pause)

        peer = oxcart.Peer("peer")
        peer.define("compute", compute, workers=2)
        futures = [peer.submit("peer", "compute", pause) for pause in (0, 0.02)]
        started.wait()
    """
    run = run_python("-c", textwrap.dedent(source))
    assert (run.stderr, run.returncode) == ("", 0)
