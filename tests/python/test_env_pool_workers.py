"""An EnvPool's workers see what their parent saw, and keep to their share of the CPUs."""

import atexit
import ctypes
import json
import linecache
import logging
import os
import subprocess
import sys
import threading
import warnings
from contextlib import ExitStack, closing

import pytest
import torch
from support.envs import Counter, Untidy, fail
from support.waiting import PATIENCE

import oxcart

SETTINGS = """
import argparse

parser = argparse.ArgumentParser()
parser.add_argument("--level", default="easy")
LEVEL = parser.parse_args().level
"""

PROGRAM = """
import enum, json, os, sys, threading
import gymnasium, threadpoolctl, torch, oxcart, oxcart.moolib, settings

class Mood(enum.Enum):
    GLAD = 1

    def count(self):
        return COUNT

class Game(gymnasium.Env):
    observation_space = action_space = gymnasium.spaces.Discrete(2)

    def reset(self, **_):
        return 0, {"mood": Mood.GLAD}

    def step(self, action):
        return 0, 0.0, False, False, {}

    def look(self):
        threads = {each["num_threads"] for each in threadpoolctl.threadpool_info()}
        flags = sys.flags.no_user_site, sys._xoptions, sys.stdout.write_through
        return settings.LEVEL, flags, sorted({torch.get_num_threads(), *threads})

    def crash(self):
        raise KeyError("no such " + "lever")

    def close(self):
        os.write(1, b"closed\\n")

def play(step):
    while True:
        step()
        playing.release()

def play_in_a_pool():
    with oxcart.EnvPool(Game, 2) as pool:
        pool.reset()
        play(lambda: pool.step([0, 0]))

COUNT = 1
pool = oxcart.EnvPool(Game, 1)
COUNT = 2
os.environ["OMP_NUM_THREADS"] = "2"
later = oxcart.EnvPool(Game, 1)
seen = {"look": pool.call("look")[0], "threads": later.call("look")[0][2]}
seen["count"] = pool.reset()[1]["mood"][0].count()
try:
    pool.call("crash")
except oxcart.EnvError as error:
    print(json.dumps(seen | {"error": str(error)}))

# The program ends while threads of its own are stepping.
other, zero = oxcart.moolib.EnvPool(Game, 1, 1, 1), torch.tensor([0])
for target in play_in_a_pool, lambda: play(lambda: other.step(0, zero).result()):
    playing = threading.Semaphore(0)
    threading.Thread(target=target, daemon=True).start()
    playing.acquire()
"""


def without_thread_counts():
    return {name: text for name, text in os.environ.items() if "_NUM_THREADS" not in name}


@pytest.fixture(scope="module")
def program(tmp_path_factory):
    folder = tmp_path_factory.mktemp("program")
    (folder / "settings.py").write_text(SETTINGS)
    (folder / "play.py").write_text(PROGRAM)
    command = sys.executable, "-u", "-X", "mine=7", "-s", folder / "play.py", "--level", "hard"
    variables = without_thread_counts() | {"PYTHONUNBUFFERED": ""}
    run = subprocess.run(
        command, capture_output=True, text=True, env=variables, timeout=5 * PATIENCE
    )
    assert run.stdout, run.stderr
    run.seen = json.loads(run.stdout.splitlines()[0])
    return run


def test_a_module_that_parses_the_arguments_finds_the_parents(program):
    assert program.seen["look"][0] == "hard"


def test_workers_have_the_interpreters_flags(program):
    assert program.seen["look"][1] == [1, {"mine": "7"}, True]


def test_each_library_has_one_thread(program):
    assert program.seen["look"][2] == [1]


@pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="OpenBLAS has one thread anyway")
def test_the_users_number_of_threads_holds_from_the_next_pool_on(program):
    assert program.seen["threads"] == [2]


def test_a_traceback_has_file_line_and_source(program):
    line = PROGRAM.splitlines().index('        raise KeyError("no such " + "lever")') + 1
    assert (
        f'play.py", line {line}, in crash\n    raise KeyError("no such " +' in program.seen["error"]
    )


def test_an_info_does_not_overwrite_its_class_in_the_parent(program):
    assert program.seen["count"] == 2


def test_exiting_while_threads_use_pools_is_silent_and_closes_their_envs(program):
    assert (program.returncode, program.stderr) == (0, "")
    assert program.stdout.splitlines()[1:] == ["closed"] * 5


def test_a_traceback_has_the_source_of_a_notebooks_cell(monkeypatch):
    source, names = "def make():\n    return 1 / 0  # In a cell.\n", {}
    entry = len(source), None, source.splitlines(keepends=True), "<cell 1>"
    monkeypatch.setitem(linecache.cache, "<cell 1>", entry)
    exec(compile(source, "<cell 1>", "exec"), names)
    with pytest.raises(oxcart.EnvError, match=r'"<cell 1>", line 2, in make\n.*# In a cell'):
        oxcart.EnvPool(names["make"], 1)


class Nosy(Counter):
    def run(self, function):
        return function()


def test_a_worker_that_is_replaced_sees_what_its_pool_saw(make_pool, monkeypatch, tmp_path):
    def look():
        return sys.argv, sys.path[0], os.getcwd(), os.environ["LEVEL"]

    def move(level):
        (folder := tmp_path / level).mkdir()
        monkeypatch.setattr(sys, "argv", ["play.py", level])
        monkeypatch.syspath_prepend(folder)
        monkeypatch.chdir(folder)
        monkeypatch.setenv("LEVEL", level)
        return look()

    expected, pool = move("hard"), make_pool(Nosy, 1)
    move("easy")
    with pytest.raises(oxcart.EnvError, match="status 7"):
        pool.call("run", lambda: fail("exit"))
    assert pool.call("run", look) == (expected,)


def test_workers_have_the_filters_of_warnings(make_pool):
    class Slippery(UserWarning):
        pass

    with warnings.catch_warnings():
        warnings.simplefilter("error", (BytesWarning, Slippery))
        pool = make_pool(Nosy, 1)
    with pytest.raises(oxcart.EnvError, match="raised Slippery: ice"):
        pool.call("run", lambda: warnings.warn("ice", Slippery, stacklevel=1))


def test_workers_have_torchs_settings_and_the_log(make_pool, tmp_path):
    def look():
        logging.getLogger("maze").info("a %s", "wall")
        return torch.ones(1).dtype

    with ExitStack() as changes:
        handler = changes.enter_context(closing(logging.FileHandler(tmp_path / "log")))
        handler.setFormatter(logging.Formatter("%(levelname)s %(message)s"))
        logging.root.addHandler(handler)
        changes.callback(logging.root.removeHandler, handler)
        logging.getLogger("maze").setLevel(logging.INFO)
        torch.set_default_dtype(torch.float64)
        changes.callback(torch.set_default_dtype, torch.float32)
        pool = make_pool(Nosy, 1)
    assert pool.call("run", look) == (torch.float64,)
    assert make_pool(Nosy, 1).call("run", look) == (torch.float32,)
    assert (tmp_path / "log").read_text() == "INFO a wall\n"


V1 = "cpu,cpuacct/pod/cpu.cfs_"


@pytest.mark.parametrize(
    ("groups", "files", "expected"),
    [
        ("0::/", {"cpu.max": "400000 100000"}, 4),
        ("0::/", {"cpu.max": "max 100000"}, 128),
        ("0::/", {"cpu.max": "5000 100000"}, 1),
        ("0::/", {"cpu.max": "25600000 100000"}, 128),
        ("0::/unseen/by/it", {"cpu.max": "250000 100000"}, 3),
        ("0::/a/b", {"a/cpu.max": "200000 100000", "a/b/cpu.max": "800000 100000"}, 2),
        ("3:cpuset:/\n2:cpu,cpuacct:/pod", {V1 + "quota_us": "300", V1 + "period_us": "50"}, 6),
        ("2:cpu,cpuacct:/pod", {V1 + "quota_us": "-1", V1 + "period_us": "100000"}, 128),
    ],
)
def test_cpus_are_counted_by_the_quota(monkeypatch, tmp_path, groups, files, expected):
    from oxcart._cpus import cpu_count

    files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in {"proc/self/cgroup": groups, **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(128)))
    assert cpu_count(tmp_path) == expected


def test_the_number_of_workers_follows_the_quota(make_pool, monkeypatch):
    monkeypatch.setattr("oxcart._cpus._quotas", lambda _: [1.0])
    pool = make_pool(Counter, 4)
    pool.reset()
    assert len(set(pool.call("pid"))) == 1
    assert pool.step([1, 2, 3, 4])[1].tolist() == [1, 2, 3, 4]


def test_a_worker_ends_as_a_program_does(tmp_path, caplog):
    def write_in_c():
        libc = ctypes.CDLL(None)
        libc.fopen.restype = ctypes.c_void_p
        libc.fputs(b"whole", ctypes.c_void_p(libc.fopen(bytes(tmp_path / "c"), b"w")))
        return Counter()

    oxcart.EnvPool([lambda: Untidy(tmp_path), write_in_c], num_workers=1).close()
    Untidy.check_output(tmp_path)
    assert (tmp_path / "c").read_text() == "whole"
    assert not caplog.text


def test_a_thread_that_never_ends_does_not_keep_the_exit_handlers_from_running(tmp_path, caplog):
    def make():
        threading.Thread(target=threading.Event().wait).start()
        atexit.register((tmp_path / "saved").touch)
        return Counter()

    oxcart.EnvPool(make, 1).close(timeout=1)
    assert (tmp_path / "saved").exists()
    assert "joining a worker's threads raised Interrupted" in caplog.text
