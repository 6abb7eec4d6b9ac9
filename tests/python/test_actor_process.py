"""A spawned actor is like a local object in a process of its own."""

import asyncio
import atexit
import contextvars
import logging
import os
import signal
import sqlite3
import subprocess
import sys
import tempfile
import textwrap
import threading
import time
from contextlib import closing

import pytest
import torch
from support.envs import Counter
from support.processes import is_running
from support.waiting import PATIENCE, eventually

import oxcart

label = contextvars.ContextVar("label", default="unset")


class Plain:
    def __init__(self):
        self.database = sqlite3.connect(":memory:")
        self.local = threading.local()
        self.local.value = "kept"
        self.alarms = []
        label.set("constructed")
        torch.set_default_device("meta")

    def look(self):
        (answer,) = self.database.execute("select 42").fetchone()
        is_main = threading.current_thread() is threading.main_thread()
        modes = torch.empty(1).device.type, torch.is_grad_enabled()
        return answer, is_main, self.local.value, label.get(), *modes

    @oxcart.batched(oxcart.Batching(2))
    def look_batched(self):
        return oxcart.Each([self.look()])

    def relabel(self, text):
        label.set(text)

    def give_up_on_alarm(self):
        def give_up(*_):
            raise TimeoutError("rang")

        signal.signal(signal.SIGALRM, give_up)
        signal.setitimer(signal.ITIMER_REAL, 0.01)
        time.sleep(10 * PATIENCE)

    def touch_on_alarm(self, path):
        signal.signal(signal.SIGALRM, lambda *_: os.mkdir(path))
        signal.setitimer(signal.ITIMER_REAL, 0.1)

    def exit_on_sigterm(self):
        signal.signal(signal.SIGTERM, lambda *_: sys.exit())
        return os.getpid()


class RunsItsOwnLoops(Plain):
    def __init__(self):
        super().__init__()
        self.loaded = asyncio.run(asyncio.sleep(0, "loaded"))

    def run_a_loop(self):
        return self.loaded, asyncio.run(asyncio.sleep(0, "ran"))


class Async(Plain):
    def __init__(self):
        super().__init__()
        self.loop = asyncio.get_running_loop()
        self.questions, self.answers = asyncio.Queue(), asyncio.Queue()
        self.task = asyncio.create_task(self._double())

    async def _double(self):
        while True:
            self.answers.put_nowait(2 * await self.questions.get())

    async def ask(self, number):
        self.questions.put_nowait(number)
        return await self.answers.get(), asyncio.get_running_loop() is self.loop, self.look()


@pytest.mark.parametrize("cls", [RunsItsOwnLoops, Async])
def test_the_constructor_and_the_methods_share_the_main_thread(cls, tmp_path):
    with oxcart.spawn(cls, timeout=PATIENCE) as actor:
        seen = 42, True, "kept", "constructed", "meta", False
        assert actor.look() == actor.look_batched() == seen
        if cls is Async:
            assert actor.ask(4) == (8, True, seen)
        else:
            assert actor.run_a_loop() == ("loaded", "ran")
        actor.relabel("changed")
        assert actor.look()[3] == "changed"

        with pytest.raises(oxcart.RemoteError, match="TimeoutError: rang"):
            actor.give_up_on_alarm()
        actor.touch_on_alarm(str(tmp_path / "rang"))  # While it is idle.
        eventually((tmp_path / "rang").exists)

        pid = actor.exit_on_sigterm()
        os.kill(pid, signal.SIGTERM)
        eventually(lambda: not is_running(pid))


def test_a_task_that_the_constructor_leaves_runs_without_any_async_method():
    class Ticker:
        def __init__(self):
            self.ticks = 0
            self.task = asyncio.get_event_loop().create_task(self._tick())

        async def _tick(self):
            while True:
                self.ticks += 1
                await asyncio.sleep(0.01)

        def count(self):
            return self.ticks

    with oxcart.spawn(Ticker) as ticker:
        eventually(lambda: ticker.count() > 2)


SCRIPT = """
    import atexit, logging, multiprocessing, os, sqlite3, sys, time, warnings
    import oxcart, torch

    def square(x):
        return x * x

    class Actor:
        def __init__(self):
            self.database = sqlite3.connect(":memory:")
            atexit.register(self._save)

        def _save(self):
            self.database.execute("select 1")
            time.sleep(6.5)  # With the method's grace, longer than the parent's.
            print("saved")

        def surroundings(self):
            import settings

            return settings.level, sys.flags.dont_write_bytecode, os.getcwd(), os.environ["COLOUR"]

        def torch_settings(self):
            logging.info("called")
            logging.getLogger("game").debug("hidden")
            logging.getLogger("game").info("looked")
            flags = torch.are_deterministic_algorithms_enabled(), torch.backends.cudnn.benchmark
            numbers = torch.ones(1).element_size(), torch.get_num_threads()
            return *flags, *numbers, torch.get_float32_matmul_precision()

        def warn(self):
            warnings.warn("careful")

        def use_processes(self):
            with multiprocessing.get_context("fork").Pool(1) as pool:
                squares = pool.map(square, [2, 3])
            loader = torch.utils.data.DataLoader(squares, batch_size=2, num_workers=1)
            return [batch.tolist() for batch in loader]

        def fail(self):
            raise KeyError("the source is shown")

        def hang(self):
            os.mkdir("hanging")
            try:
                time.sleep(1000)
            finally:
                print("unwound")

    os.chdir(os.path.dirname(__file__))
    os.environ["COLOUR"] = "green"
    warnings.filterwarnings("error", "careful")
    logging.basicConfig(filename="log", level=logging.INFO, format="%(name)s: %(message)s")
    torch.set_default_dtype(torch.float64)
    torch.set_deterministic_debug_mode("error")
    torch.set_float32_matmul_precision("high")
    torch.set_num_threads(3)
    torch.backends.cudnn.benchmark = True
    with oxcart.spawn(Actor) as actor:
        assert actor.torch_settings() == (True, True, 8, 3, "high")
        assert actor.surroundings() == ("hard", 1, os.getcwd(), "green")
        assert actor.warn.submit().exception().type_name == "UserWarning"
        assert actor.use_processes() == [[4, 9]]
        print(actor.fail.submit().exception().remote_traceback, flush=True)
        actor.hang.submit()
        while not os.path.exists("hanging"):
            time.sleep(0.01)
"""

SETTINGS = """
    import argparse

    parser = argparse.ArgumentParser()
    parser.add_argument("--level", default="easy")
    level = parser.parse_args().level
"""


def test_a_scripts_actor_sees_what_the_script_saw_and_ends_in_order(tmp_path):
    script, source = tmp_path / "script.py", textwrap.dedent(SCRIPT)
    script.write_text(source)
    (tmp_path / "settings.py").write_text(textwrap.dedent(SETTINGS))
    command = [sys.executable, "-B", script, "--level", "hard"]
    run = subprocess.run(command, capture_output=True, text=True, timeout=4 * PATIENCE)
    assert (run.stderr, run.returncode) == ("", 0)
    raising = 'raise KeyError("the source is shown")'
    line = source[: source.index(raising)].count("\n") + 1
    assert f'File "{script}", line {line}, in fail\n    {raising}\n' in run.stdout
    assert run.stdout.split()[-2:] == ["unwound", "saved"]
    lines = (tmp_path / "log").read_text().splitlines()
    assert [line for line in lines if "oxcart" not in line] == ["root: called", "game: looked"]


def test_an_actor_whose_threads_step_pools_ends_in_silence_and_closes_their_envs(capfd, tmp_path):
    class Recording(Counter):
        def close(self):
            tempfile.mkdtemp(dir=tmp_path)

    class Player:
        def __init__(self):
            atexit.register(print, "saved")
            self.scores = open(tmp_path / "scores", "w")  # noqa: SIM115
            self.scores.write("kept")
            for is_daemon in True, False:
                playing = threading.Event()
                threading.Thread(target=self._play, args=(playing,), daemon=is_daemon).start()
                playing.wait()

        def _play(self, playing):
            with oxcart.EnvPool(Recording, 2, num_workers=1) as pool:
                while True:
                    pool.reset()
                    playing.set()
                    time.sleep(0.01)

    with oxcart.spawn(Player):
        pass
    assert tuple(capfd.readouterr()) == ("saved\n", "")
    assert len(list(tmp_path.glob("tmp*"))) == 4
    assert (tmp_path / "scores").read_text() == "kept"


def test_what_is_set_for_an_actor_comes_before_what_it_inherits(tmp_path, monkeypatch, cleanup):
    class Scribe:
        def __init__(self):
            logging.warning("inherited")
            logging.basicConfig(filename=tmp_path / "own", format="%(message)s")
            logging.warning("own")
            self.scores = open(tmp_path / "scores", "w")  # noqa: SIM115
            self.scores.write("kept")
            threading.Thread(target=self._idle, daemon=True).start()

        def _idle(self):
            threading.Event().wait()

        def look(self):
            return torch.get_num_threads(), os.environ.get("SET_BY_C")

    handler = cleanup.enter_context(closing(logging.FileHandler(tmp_path / "parent")))
    monkeypatch.setattr(logging.root, "handlers", [handler])
    cleanup.callback(torch.set_num_threads, torch.get_num_threads())
    torch.set_num_threads(3)
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    monkeypatch.setenv("MKL_NUM_THREADS", "01")  # It differs from whatever the suite began with.
    os.putenv("SET_BY_C", "yes")
    cleanup.callback(os.unsetenv, "SET_BY_C")
    with oxcart.spawn(Scribe) as scribe:
        assert scribe.look() == (1, "yes")
    assert (tmp_path / "parent").read_text().startswith("inherited\n")
    assert "own" not in (tmp_path / "parent").read_text().split()
    assert (tmp_path / "own").read_text().startswith("own\n")
    assert (tmp_path / "scores").read_text() == "kept"


def test_an_actor_that_dies_is_logged_though_no_call_tells_of_it(caplog):
    class Fragile:
        def work(self):
            os.kill(os.getpid(), signal.SIGKILL)

    with oxcart.spawn(Fragile, name="fragile") as actor:
        actor.work.submit()
        eventually(lambda: "the actor 'fragile' was killed by signal 9" in caplog.messages)
