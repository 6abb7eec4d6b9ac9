"""The moolib layer's EnvPool. Each test runs in a child, since the pool forks its process."""

import atexit
import os
import random
import signal
import tempfile
import threading
from pathlib import Path

import gymnasium
import numpy as np
import pytest
import threadpoolctl
import torch
from support.envs import Untidy
from support.moolib import linked_pair
from support.processes import is_running
from support.waiting import eventually

from oxcart import moolib

ZEROS = torch.zeros(3, dtype=torch.int64)


class Counter:
    """Adds its actions up, and is done at 5. Action 100 raises, and 101 kills the worker."""

    def reset(self):
        self.total = 0
        return self.observe()

    def step(self, action):
        assert type(action) is int and action != 100, "a bad action"
        if action == 101:
            os._exit(7)
        self.total += action
        return self.observe(), torch.tensor(self.total), self.total >= 5

    def observe(self):
        grid = (np.arange(6, dtype=np.uint8).reshape(2, 3) + self.total).T
        return {"total": self.total, "pid": os.getpid(), "grid": grid}


def run_body(parent, name):
    globals()[name].body()
    return "passed"


def in_child(body):
    def test(start_child):
        assert start_child(run_body, body.__name__).receive() == "passed"

    test.body = body
    return test


@in_child
def test_the_first_step_resets_and_later_ones_reset_when_done():
    pool = moolib.EnvPool(create_env=Counter, num_processes=2, batch_size=3, num_batches=2)
    futures = [pool.step(batch_index=batch, action=ZEROS - 1) for batch in (0, 1)]
    for first in [future.result() for future in reversed(futures)]:
        assert list(first) == ["done", "grid", "pid", "reward", "total"]
        assert (
            first["total"].tolist() == first["reward"].tolist() == first["done"].tolist() == [0] * 3
        )
        assert [first[key].dtype for key in ("reward", "done")] == [torch.float32, torch.bool]
        assert first["pid"][0] != first["pid"][1] == first["pid"][2]

    futures = [pool.step(0, torch.tensor([1, 2, 6])), pool.step(1, ZEROS + 4)]
    second, other = (future.result() for future in futures)
    assert (second["total"].tolist(), second["reward"].tolist()) == ([1, 2, 0], [1, 2, 6])
    assert (second["done"].tolist(), other["total"].tolist()) == ([False, False, True], [4] * 3)
    assert second["grid"][1].tolist() == [[2, 5], [3, 6], [4, 7]]


@in_child
def test_bad_steps_leave_the_pool_usable():
    pool = moolib.EnvPool(Counter, 1, 3, 1)
    pool.step(0, ZEROS).result()
    bad_actions = [0, 0, 0], ZEROS.int(), ZEROS[None], ZEROS[:2], ZEROS - 1
    for batch, action in [(1, ZEROS), (-1, ZEROS), *((0, action) for action in bad_actions)]:
        with pytest.raises(RuntimeError):
            pool.step(batch, action)
    future = pool.step(0, ZEROS + 1)
    with pytest.raises(RuntimeError, match="before its result"):
        pool.step(0, ZEROS)
    assert future.result()["total"].tolist() == [1, 1, 1]


@in_child
def test_gymnasium_envs_work_and_truncation_counts_as_done():
    pool = moolib.EnvPool(lambda: gymnasium.make("CartPole-v1", max_episode_steps=2), 1, 3, 1)
    assert pool.step(0, ZEROS).result()["state"].shape == (3, 4)
    assert [bool(pool.step(0, ZEROS).result()["done"].all()) for _ in range(2)] == [False, True]


@in_child
def test_workers_inherit_closures_and_random_state_even_after_networking_and_openmp():
    class Drawing:
        def reset(self):
            with lock:
                return [random.random(), float((torch.ones(700, 700) + 1).mean())]

    lock, (host, caller) = threading.Lock(), linked_pair()
    host.define("f", lambda: (torch.ones(700, 700) + 1).sum())
    assert caller.sync("host", "f") == (torch.ones(700, 700) + 1).sum()
    pool = moolib.EnvPool(Drawing, 3, 3, 1)
    assert pool.step(0, ZEROS).result()["state"].tolist() == [[random.random(), 2]] * 3
    assert caller.sync("host", "f") > 0


@in_child
def test_an_env_that_raises_or_dies_is_reported():
    pool = moolib.EnvPool(Counter, 1, 3, 2)
    for batch, action, reason in (0, 100, "env 1 of batch 0 .* bad action"), (1, 101, "status 7"):
        pool.step(batch, ZEROS).result()
        with pytest.raises(RuntimeError, match=reason):
            pool.step(batch, torch.tensor([0, action, 0])).result()
        with pytest.raises(RuntimeError, match=reason):
            pool.step(batch, ZEROS)


@in_child
def test_workers_ignore_ctrl_c_and_end_with_the_pool():
    pool = moolib.EnvPool(Counter, 1, 3, 1)
    result = pool.step(0, ZEROS).result()
    os.kill(worker := int(result["pid"][0]), signal.SIGINT)
    pool.step(0, ZEROS + 2).result()
    del pool
    assert not is_running(worker)
    assert result["total"].tolist() == [2, 2, 2]


class Reporter:
    """Observes the item of `values` that its action names, and the first after a reset."""

    def __init__(self, *values):
        self.values = values

    def reset(self):
        return {"speed": self.values[0]}

    def step(self, action):
        return {"speed": self.values[action]}, 0, False


def speeds(pool, *actions):
    return pool.step(0, torch.tensor(actions)).result()["speed"]


@in_child
def test_a_field_widens_for_a_value_that_its_first_dtype_cannot_hold():
    for narrow, wide, dtype in [
        (0, 2.75, torch.float64),
        (True, 2, torch.int64),
        (np.uint8(1), -300, torch.int64),
        (np.float16(0.5), 1800000060.25, torch.float64),
    ]:
        pool = moolib.EnvPool(lambda a=narrow, b=wide: Reporter(a, b), 2, 2, 1)
        assert speeds(pool, 0, 0).dtype == torch.from_numpy(np.asarray(narrow)).dtype
        assert speeds(pool, 0, 1).tolist() == [narrow, wide]
        assert speeds(pool, 1, 0).tolist() == [wide, narrow]
        assert speeds(pool, 0, 0).dtype == dtype

    pool = moolib.EnvPool(lambda: Reporter(np.float32(0), 0.1), 1, 2, 1)
    speeds(pool, 0, 0)
    assert (rounded := speeds(pool, 0, 1)).dtype == torch.float32
    assert rounded.equal(torch.tensor([0, 0.1]))

    firsts = iter([0, 2.75])
    pool = moolib.EnvPool(lambda: Reporter(next(firsts)), 1, 2, 1)
    assert speeds(pool, 0, 0).tolist() == [0, 2.75]

    pool = moolib.EnvPool(lambda: Reporter(np.float32(1), 3, 0.5, 2**53 + 1), 1, 2, 1)
    speeds(pool, 0, 0)
    assert speeds(pool, 1, 2).dtype == torch.float32
    with pytest.raises(RuntimeError, match="'speed' has large integers"):
        speeds(pool, 2, 3)


@in_child
def test_each_env_is_closed_with_its_pool():
    class Recording(Counter):
        def close(self):
            os.close(tempfile.mkstemp(dir=folder)[0])

    with tempfile.TemporaryDirectory() as folder:
        pool = moolib.EnvPool(Recording, 2, 3, 2)
        pool.step(0, ZEROS).result()
        pool.step(1, ZEROS)
        del pool
        assert len(list(Path(folder).iterdir())) == 6


@in_child
def test_a_worker_ends_as_a_program_does_but_leaves_its_parents_things_alone():
    with tempfile.TemporaryDirectory() as name, open(f"{name}/parent's", "w") as file:
        folder = Path(name)
        file.write("unflushed")
        atexit.register(save := (folder / "parent's exit").touch)
        atexit.register(tempfile.TemporaryDirectory(prefix="held", dir=folder).cleanup)
        pool = moolib.EnvPool(lambda: Untidy(folder), 1, 1, 1)
        pool.step(0, ZEROS[:1]).result()
        del pool
        atexit.unregister(save)
        Untidy.check_output(folder)
        assert list(folder.glob("held*"))
        assert not (folder / "parent's").read_text() and not (folder / "parent's exit").exists()


@in_child
def test_blas_has_one_thread_unless_a_variable_says_otherwise():
    def blas_threads():
        libraries = threadpoolctl.threadpool_info()
        return max(each["num_threads"] for each in libraries if each["user_api"] == "blas")

    def in_a_worker():
        return speeds(moolib.EnvPool(lambda: Reporter(blas_threads()), 1, 1, 1), 0).item()

    for name in [name for name in os.environ if name.endswith("_NUM_THREADS")]:
        del os.environ[name]
    threadpoolctl.threadpool_limits(3, "blas")
    assert (in_a_worker(), blas_threads()) == (1, 3)
    os.environ["OPENBLAS_NUM_THREADS"] = "3"
    # OpenMP's threads do not exist in a fork, and conda's BLAS libraries run on them.
    layers = {each.get("threading_layer") for each in threadpoolctl.threadpool_info()}
    assert in_a_worker() == (3 if "pthreads" in layers else 1)


@in_child
def test_a_pool_leaves_no_process_though_a_later_pool_has_inherited_its_sockets():
    def report_parent():
        return Reporter(os.getppid())

    first, second = (moolib.EnvPool(report_parent, 1, 1, 1) for _ in range(2))
    servers = [speeds(pool, 0).item() for pool in (first, second)]
    del first
    assert [is_running(server) for server in servers] == [False, True]


def hold_a_pool(parent):
    pool = moolib.EnvPool(Counter, 1, 3, 1)
    parent.send(int(pool.step(0, ZEROS).result()["pid"][0]))
    parent.recv()


def test_workers_end_with_a_killed_parent(start_child):
    child = start_child(hold_a_pool)
    worker = child.receive()
    child.signal(signal.SIGKILL)
    eventually(lambda: not is_running(worker))
