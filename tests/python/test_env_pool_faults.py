"""Envs that raise, die or stick, misuse of a pool, and the life of its processes."""

import gc
import os
import pickle
import signal
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces
from support.envs import Counter, Faulty, Gated, fail
from support.processes import descriptor_count, is_running
from support.waiting import MOMENT, PATIENCE, PROMPT, eventually

import oxcart

CAUSES = {
    "raise": r"env 2 raised KeyError: 'no such lever'(?s:.*)envs.py\", line \d+, in fail",
    "exit": "env 2 died: its worker exited with status 7",
    "kill": "env 2 died: its worker was killed by signal 9",
    "hang": "env 2 was stuck for the step_timeout of 2 s",
}
ZEROS = [0] * 4


@pytest.fixture
def faulty_pool(make_pool):
    def make(how, **options):
        makers = [Counter, Counter, lambda: Faulty(how), Counter]
        pool = make_pool(makers, step_timeout=2 if how == "hang" else None, **options)
        pool.reset()
        pool.step(ZEROS)
        pool.step(ZEROS)
        return pool

    return make


@pytest.mark.parametrize("how", CAUSES)
def test_a_failure_names_its_env_and_cause_and_the_others_go_on(faulty_pool, how):
    pool = faulty_pool(how, num_workers=4)
    start = time.monotonic()
    with pytest.raises(oxcart.EnvError, match=CAUSES[how]) as caught:
        pool.step(ZEROS)
    assert time.monotonic() - start < PROMPT
    assert pickle.loads(pickle.dumps(caught.value)).index == 2
    assert isinstance(caught.value, oxcart.Timeout) == (how == "hang")

    assert pool.step_wait()[0].tolist() == [3, 3, 3]
    with pytest.raises(oxcart.EnvError, match=r"the envs \[2\] need a reset, since env 2"):
        pool.step(ZEROS)
    pool.reset(options={"reset_mask": [False, False, True, False]})
    assert pool.step(ZEROS)[0].tolist() == [4, 4, 1, 4]


@pytest.mark.parametrize("mode", ["next_step", "same_step", "disabled"])
@pytest.mark.parametrize("how", CAUSES)
def test_a_restart_cuts_the_episode_short(faulty_pool, how, mode, caplog):
    pool = faulty_pool(how, num_workers=2, restart=True, autoreset=mode)
    observations, _, terminated, truncated, infos = pool.step(ZEROS)
    lost = [False, False, True, how != "raise"]  # A worker takes its other envs along.
    assert not terminated.any()
    assert truncated.tolist() == infos["restarted"].tolist() == lost
    assert "restarting env 2, since env 2" in caplog.text
    if mode == "same_step":
        assert (observations[2], infos["final_obs"][2]) == (0, 2)
    elif mode == "next_step":
        assert (observations[2], pool.step(ZEROS)[0][2]) == (2, 0)
    else:
        assert (observations[2], pool.reset(options={"reset_mask": truncated})[0][2]) == (2, 0)
    assert pool.step(ZEROS)[0][[0, 2]].tolist() == [5 if mode == "next_step" else 4, 1]


@pytest.mark.parametrize("how", ["raise", "exit"])
def test_an_env_that_cannot_be_restarted_is_an_error(make_pool, tmp_path, how):
    def make_once():
        if (tmp_path / "made").exists():
            fail(how)
        (tmp_path / "made").touch()
        return Faulty(how, at=1)

    pool = make_pool([Counter, Counter, make_once], restart=True)
    pool.reset()
    with pytest.raises(oxcart.EnvError, match=CAUSES[how]):
        pool.step([0] * 3)


@pytest.mark.parametrize("how", ["raise", "exit"])
def test_a_failing_constructor(how):
    with pytest.raises(oxcart.EnvError, match=CAUSES[how]):
        oxcart.EnvPool([Counter, Counter, lambda: fail(how)])


def test_the_step_timeout_is_for_one_step_of_one_env(make_pool):
    class Slow(Counter):
        def __init__(self):
            super().__init__()
            time.sleep(0 if hasattr(Slow, "made") else 2.5)
            Slow.made = True

        def step(self, action):
            time.sleep(0.25)
            return super().step(action)

    pool = make_pool(Slow, 10, num_workers=1, step_timeout=2)
    pool.reset()
    assert pool.step([0] * 10)[0].tolist() == [1] * 10


def test_a_worker_that_is_frozen_between_steps(make_pool):
    pool = make_pool(Counter, 2, num_workers=2, step_timeout=2)
    pool.reset()
    os.kill(pool.call("pid")[1], signal.SIGSTOP)
    with pytest.raises(oxcart.EnvTimeout, match="env 1 was stuck"):
        pool.step([0, 0])


@pytest.mark.parametrize(
    ("observation", "cause"),
    [
        ({"x": np.zeros(3)}, r"observation\['x'\] must have shape \(2,\), not \(3,\)"),
        ({"x": np.full(2, 0.5)}, r"observation\['x'\] must be int64, not float64"),
        ({}, r"observation\['x'\] is missing"),
    ],
)
def test_an_observation_that_does_not_fit_its_space(make_pool, observation, cause):
    class Misfit(Counter):
        observation_space = spaces.Dict(x=spaces.MultiDiscrete([2, 2]))

        def reset(self, **_):
            return observation, {}

    with pytest.raises(oxcart.EnvError, match=cause):
        make_pool(Misfit, 1).reset()


@pytest.mark.parametrize(
    ("misuse", "error", "message"),
    [
        (lambda p: p.step([0]), ValueError, r"actions must have shape \(2,\), not \(1,\)"),
        (lambda p: p.step([0.5, 1]), ValueError, "int64, which cannot hold 0.5"),
        (lambda p: p.step(["a", "b"]), TypeError, "actions must be numbers"),
        (lambda p: p.step_async([0], [2]), ValueError, "index must be at most 1"),
        (lambda p: p.step_async([0, 0], [1, 1]), ValueError, "env 1 more than once"),
        (lambda p: p.step_async([0], [True, False]), TypeError, "not a mask"),
        (lambda p: p.step_ready(), oxcart.Error, "call step_async first"),
        (lambda p: p.reset(seed=[1]), ValueError, "seed must have 2 items"),
        (lambda p: p.reset(seed=-1), ValueError, "seed must be at least 0"),
        (lambda p: p.reset(options={"reset_mask": [0, 1]}), ValueError, "must be 2 bools"),
        (lambda p: p.set_attr("last", [1]), ValueError, "values must have 2 items"),
        (lambda p: p.set_attr("last", threading.Lock()), oxcart.EncodeError, "cannot pickle"),
    ],
)
def test_misuse_is_an_error_that_changes_nothing(make_pool, misuse, error, message):
    pool = make_pool(Counter, 2)
    pool.reset()
    with pytest.raises(error, match=message):
        misuse(pool)
    assert pool.step([0, 0])[0].tolist() == [1, 1]


def test_steps_out_of_turn(make_pool):
    pool = make_pool(lambda: Counter(1), 2, autoreset="disabled")
    with pytest.raises(oxcart.Error, match="need a reset before they can step"):
        pool.step([0, 0])
    pool.reset()
    pool.step_async([1, 2])
    for out_of_turn in (lambda: pool.step([3, 4]), lambda: pool.get_attr("count")):
        with pytest.raises(oxcart.Error, match="have steps in flight"):
            out_of_turn()
    assert pool.step_wait()[1].tolist() == [1, 2]
    with pytest.raises(oxcart.Error, match="autoreset is disabled"):
        pool.step([0, 0])
    pool.close()
    with pytest.raises(oxcart.Error, match="closed"):
        pool.reset()


@pytest.mark.parametrize(
    ("arguments", "options", "error", "message"),
    [
        ((Counter,), {}, TypeError, "num_envs is needed"),
        ((Counter, 0), {}, ValueError, "num_envs must be at least 1"),
        ((Counter, 10**9), {}, ValueError, "num_envs must be at most"),
        (([Counter], 2), {}, ValueError, "make_env must have 2 items"),
        ((Counter(), 2), {}, TypeError, "make_env must be callable"),
        (
            (lambda: None, 1),
            {},
            oxcart.EnvError,
            "gymnasium.Env or a PettingZoo ParallelEnv, not NoneType",
        ),
        (("Nowhere-v0", 1), {}, oxcart.EnvError, "NameNotFound"),
        (([Counter, "CartPole-v1"],), {}, ValueError, "env 1 has the observation space Box"),
        ((Counter, 1), {"autoreset": "never"}, ValueError, "autoreset must be one of"),
        ((Counter, 1), {"step_timeout": 0}, ValueError, "step_timeout must be more than 0"),
    ],
)
def test_bad_arguments(arguments, options, error, message):
    with pytest.raises(error, match=message):
        oxcart.EnvPool(*arguments, **options)


class Parent(Counter):
    def __init__(self, closed):
        super().__init__()
        self.closed, self.child = closed, subprocess.Popen(["sleep", "1000"])

    def pids(self):
        return os.getpid(), self.child.pid

    def close(self):
        self.closed.touch()


def test_closing_closes_each_env_and_leaves_nothing(make_pool, tmp_path):
    make_pool(Counter, 1).close()  # The process that starts workers stays.
    gc.collect()
    descriptors = descriptor_count(os.getpid())
    with oxcart.EnvPool([lambda i=i: Parent(tmp_path / str(i)) for i in range(3)]) as pool:
        pids = np.ravel(pool.call("pids"))
    assert len(list(tmp_path.iterdir())) == 3
    eventually(lambda: not any(map(is_running, pids)))
    del pool
    assert descriptor_count(os.getpid()) <= descriptors


class Recording(Counter):
    """Takes a while to close, as when it writes a video."""

    def __init__(self, file, seconds):
        super().__init__()
        self.file, self.seconds = file, seconds

    def close(self):
        self.file.write_text("begun")
        time.sleep(self.seconds)
        self.file.write_text("whole")


def recordings(folder, *seconds):
    return [partial(Recording, folder / str(env), each) for env, each in enumerate(seconds)]


def test_each_env_has_its_own_grace_to_close(tmp_path, caplog):
    oxcart.EnvPool(recordings(tmp_path, *[0.75] * 8), num_workers=1).close()
    assert [file.read_text() for file in tmp_path.iterdir()] == ["whole"] * 8
    assert not caplog.text


def test_an_env_that_is_stuck_does_not_keep_the_others_from_closing(tmp_path, caplog):
    class Deaf(Counter):
        def close(self):
            signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
            fail("hang")

    in_a_step = partial(Faulty, "hang", at=1)
    first, stuck, last = recordings(tmp_path, 0, 1000, 0)
    pool = oxcart.EnvPool([in_a_step, first, stuck, last, Deaf], num_workers=1)
    pool.reset()
    pid = pool.call("pid")[0]
    pool.step_async([0] * 5)
    pool.close(timeout=1)
    assert [(tmp_path / name).read_text() for name in "012"] == ["whole", "begun", "whole"]
    assert "env 2 raised Interrupted" in caplog.text and "stuck for over 1 s" in caplog.text
    assert not is_running(pid)


def _close_slowly(parent, folder):
    pool = oxcart.EnvPool(recordings(folder, 1000, 1000), num_workers=1)
    pid = pool.call("pid")[0]
    with pytest.raises(KeyboardInterrupt):
        pool.close(timeout=None)
    return is_running(pid)


def test_ctrl_c_cuts_closing_short(start_child, tmp_path):
    child = start_child(_close_slowly, tmp_path)
    eventually((tmp_path / "0").exists)
    child.signal(signal.SIGINT)
    assert child.receive() is False


def test_another_thread_may_close_a_pool_that_is_stepping(make_pool):
    pool, has_stepped = make_pool(Counter, 4), threading.Event()

    def step_on():
        with pytest.raises(oxcart.Error, match="the EnvPool is closed"):
            while True:
                pool.reset()
                pool.step(ZEROS)
                has_stepped.set()

    with ThreadPoolExecutor() as threads:
        stepping = threads.submit(step_on)
        assert has_stepped.wait(PATIENCE)
        pool.close()
        stepping.result(PATIENCE)


def test_a_pool_that_is_dropped_ends_its_workers():
    pids = oxcart.EnvPool(Counter, 2).call("pid")
    assert not any(map(is_running, pids))


def _step_until_killed(parent, folder):
    pool = oxcart.EnvPool([lambda: Parent(folder / "closed"), lambda: Faulty("hang", at=1)])
    pool.reset()
    parent.send(pool.call("pid"))
    pool.step([0, 0])


def test_workers_do_not_outlive_a_killed_parent(start_child, tmp_path):
    child = start_child(_step_until_killed, tmp_path)
    pids = child.receive()
    child.kill()
    eventually(lambda: not any(map(is_running, pids)))


def _be_interrupted(parent, gate):
    with oxcart.EnvPool(lambda: Gated(gate), 2) as pool:
        pool.reset()
        pool.step_async([1, 2])
        try:
            parent.send("waiting")
            pool.step_wait()
        except KeyboardInterrupt:
            gate.touch()
        return pool.step_wait()[1].tolist()


def test_ctrl_c_ends_a_wait_and_loses_no_step(start_child, tmp_path):
    child = start_child(_be_interrupted, tmp_path / "go")
    assert child.receive() == "waiting"
    time.sleep(MOMENT)
    child.signal(signal.SIGINT)
    assert child.receive() == [1, 2]


def _fork_with_a_pool(parent):
    with oxcart.EnvPool(Counter, 2) as pool:
        pool.reset()
        if (pid := os.fork()) == 0:
            try:
                pool.step([0, 0])
            except oxcart.Error as error:
                pool.close()
                with oxcart.EnvPool(Counter, 1) as own:
                    parent.send((str(error), own.reset()[0].tolist()))
            finally:
                os._exit(0)
        os.waitpid(pid, 0)
        return pool.step([0, 0])[0].tolist()


def test_a_fork_cannot_use_or_harm_its_parents_pool(start_child):
    child = start_child(_fork_with_a_pool)
    error, observations = child.receive()
    assert "inherited through a fork" in error
    assert (observations, child.receive()) == ([0], [1, 1])


def test_envs_can_use_torch_after_the_parent_has_used_threads(make_pool):
    def multiply():
        return (torch.ones(512, 512) @ torch.ones(512, 512)).sum().item()

    def make():
        env = gymnasium.make("CartPole-v1")
        env.multiply = multiply
        return env

    expected = multiply()
    assert make_pool(make, 2).call("multiply") == (expected, expected)


def test_workers_have_the_present_folder_and_variables(make_pool, monkeypatch, tmp_path):
    class Nosy(Counter):
        def look(self):
            return os.getcwd(), os.environ["LEVEL"]

    make_pool(Counter, 1)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("LEVEL", "7")
    assert make_pool(Nosy, 1).call("look") == ((str(tmp_path), "7"),)
