"""A Rollout whose envs or policy fail, its misuse, and the life of its processes."""

import gc
import os
import signal
import subprocess
import sys
import threading
import time
from functools import partial
from pathlib import Path

import gymnasium
import pytest
import torch
from gymnasium import spaces
from support.envs import Counter, Faulty, Sampler, fail
from support.fork_servers import shared_fork_servers  # noqa: F401
from support.processes import descriptor_count, is_running
from support.rollouts import INFERENCES, MODES, by_row, ones, steer, take
from support.row_envs import Nested, Shifts, Telling, vector_of
from support.waiting import PATIENCE, eventually, in_background

import oxcart

CAUSES = {
    "raise": r"env 6 raised KeyError: 'no such lever'(?s:.*)envs.py\", line \d+, in fail",
    "kill": "env 6 died: its worker was killed by signal 9",
    "hang": "env 6 was stuck for the step_timeout of 2 s",
}
FAULTS = [(*mode, how) for mode in MODES for how in CAUSES if how != "hang" or not mode[1]]


@pytest.fixture
def make_rollout(cleanup):
    def make(make_env, num_envs, policy=ones, *, length=3, **options):
        rollout = oxcart.Rollout(make_env, num_envs, policy, length=length, **options)
        return cleanup.enter_context(rollout)

    return make


@pytest.fixture
def faulty_rollout(make_rollout):
    """Env 6 fails in each episode's fifth step, and shares its worker with others."""

    def make(how, *policy, **options):
        makers = [Counter] * 6 + [partial(Faulty, how, 5), Counter]
        timeout = 2 if how == "hang" else None
        return make_rollout(makers, None, *policy, num_workers=2, step_timeout=timeout, **options)

    return make


def pids_of(rollout):
    return next(rollout)["info"]["pid"].long().unique().tolist()


# Envs that fail.


@pytest.mark.parametrize(("inference", "ahead", "how"), FAULTS)
def test_a_failure_names_its_env_and_cause(faulty_rollout, inference, ahead, how):
    rollout = faulty_rollout(how, inference=inference, ahead=ahead)
    with pytest.raises(oxcart.EnvError, match=CAUSES[how]) as caught:
        take(rollout, 2)
    assert caught.value.index == 6
    assert isinstance(caught.value, oxcart.EnvTimeout) == (how == "hang")
    with pytest.raises(oxcart.Error, match=r"the Rollout cannot go on after Env\w+: env 6"):
        next(rollout)


def test_an_env_that_has_raised_is_not_stepped_again(make_rollout, tmp_path):
    class Brittle(Counter):
        def step(self, action):
            with open(tmp_path / "steps", "a") as file:
                file.write("step")
            fail("raise")

    rollout = make_rollout(Brittle, 1, inference="workers", ahead=3)
    with pytest.raises(oxcart.EnvError, match="env 0 raised KeyError"):
        next(rollout)
    rollout.close()
    assert (tmp_path / "steps").read_text() == "step"


@pytest.mark.parametrize(("inference", "ahead", "how"), FAULTS)
def test_a_restart_truncates_the_episode(faulty_rollout, inference, ahead, how, caplog):
    def policy(steps, obs):
        return steps + 1, {"action": ones(obs), "seen": obs}

    options = {"inference": inference, "ahead": ahead, "state": 0, "info": "restarted"}
    unrolls = take(faulty_rollout(how, policy, restart=True, **options), 3)
    assert by_row(unrolls, "obs")[6] == [0, 1, 2, 3, 4, 4, 0, 1, 2]
    assert by_row(unrolls, "first")[6] == [1, 0, 0, 0, 0, 0, 1, 0, 0]
    assert by_row(unrolls, "truncated")[6] == [0, 0, 0, 0, 1, 0, 0, 0, 0]
    assert by_row(unrolls, "valid")[6] == [1, 1, 1, 1, 1, 0, 1, 1, 1]
    assert by_row(unrolls, "episode_return")[6] == [1, 2, 3, 4, 4, 0, 1, 2, 3]
    assert by_row(unrolls, "seen") == by_row(unrolls, "obs")
    assert unrolls[1]["state"].tolist() == [[3] * 8]
    assert by_row(unrolls, "obs")[0] == list(range(9))  # It has another worker.
    assert any(by_row(unrolls, "truncated")[7]) == (how != "raise")
    for unroll in unrolls:
        assert (unroll["info"]["restarted"] == 1).equal(unroll["truncated"])
        assert not unroll["terminated"].any()
    assert "restarting" in caplog.text and "env 6" in caplog.text


@pytest.mark.parametrize("inference", INFERENCES)
def test_a_worker_that_is_killed_between_unrolls(make_rollout, inference):
    for restart in False, True:
        options = {"inference": inference, "restart": restart, "num_workers": 1, "info": "pid"}
        rollout = make_rollout(Telling, 4, **options)
        (pid,) = pids_of(rollout)
        os.kill(pid, signal.SIGKILL)
        eventually(lambda pid=pid: not is_running(pid))
        if restart:
            assert next(rollout)["obs"].t().tolist() == [[3, 3, 0, 1]] * 4
            continue
        with pytest.raises(oxcart.EnvError, match="killed by signal 9 between commands"):
            next(rollout)


@pytest.mark.parametrize("how", ["raise", "kill"])
@pytest.mark.parametrize("inference", INFERENCES)
def test_an_env_that_cannot_be_restarted_is_an_error(make_rollout, tmp_path, inference, how):
    def make_once():
        if (tmp_path / "made").exists():
            fail(how)
        (tmp_path / "made").touch()
        return Faulty(how, at=2)

    makers = [Counter] * 6 + [make_once, Counter]
    rollout = make_rollout(makers, None, inference=inference, restart=True, num_workers=2)
    with pytest.raises(oxcart.EnvError, match=CAUSES[how]) as caught:
        next(rollout)
    assert caught.value.index == 6


@pytest.mark.parametrize("how", ["raise", "kill"])
@pytest.mark.parametrize("where", ["constructor", "reset"])
def test_an_env_that_fails_at_the_start(where, how):
    class Stillborn(Counter):
        def reset(self, **_):
            fail(how)

    broken = Stillborn if where == "reset" else partial(fail, how)
    with pytest.raises(oxcart.EnvError, match=CAUSES[how]) as caught:
        oxcart.Rollout([Counter] * 6 + [broken, Counter], None, ones, length=2, num_workers=2)
    assert caught.value.index == 6


@pytest.mark.parametrize("how", ["raise", "kill"])
@pytest.mark.parametrize("inference", INFERENCES)
def test_the_rows_of_an_env_restart_together(make_rollout, inference, how):
    options = {"inference": inference, "restart": True, "length": 6, "num_workers": 1}
    unrolls = take(make_rollout(vector_of(partial(Faulty, how)), 2, vectorized=True, **options), 1)
    assert by_row(unrolls, "obs") == [[0, 1, 2, 2, 0, 1]] * 2
    assert by_row(unrolls, "truncated") == [[0, 0, 1, 0, 0, 0]] * 2
    assert by_row(unrolls, "valid") == [[1, 1, 1, 0, 1, 1]] * 2

    unrolls = take(make_rollout(partial(Shifts, how, 3), 1, **options), 1)
    assert by_row(unrolls, "truncated") == [[0] * 6, [0, 0, 1, 0, 0, 0], [0, 0, 1, 0, 0, 0]]
    assert by_row(unrolls, "valid") == [[1, 1, 0, 0, 1, 1], [0, 1, 1, 0, 0, 1], [1, 1, 1, 0, 1, 1]]
    assert by_row(unrolls, "first") == [[1, 0, 0, 0, 1, 0], [0, 1, 0, 0, 0, 1], [1, 0, 0, 0, 1, 0]]


def test_a_restart_ends_no_episode_in_a_row_that_had_just_ended_its_own(make_rollout):
    def make(_):
        return gymnasium.vector.SyncVectorEnv([partial(Counter, 2), partial(Faulty, "raise")])

    options = {"vectorized": True, "restart": True, "length": 4, "num_workers": 1}
    unrolls = take(make_rollout(make, 2, **options), 1)
    assert by_row(unrolls, "terminated") == [[0, 1, 0, 0], [0, 0, 0, 0]]
    assert by_row(unrolls, "truncated") == [[0, 0, 0, 0], [0, 0, 1, 0]]


def test_the_step_timeout_is_for_one_step_of_one_env_and_not_for_the_policy(make_rollout):
    class Slow(Counter):
        def step(self, action):
            time.sleep(0.25)
            return super().step(action)

    def think(obs):
        time.sleep(2.3)
        return ones(obs)

    options = {"inference": "workers", "step_timeout": 2, "length": 1, "num_workers": 1}
    slow = [make_rollout(Slow, 9, **options), make_rollout(Counter, 1, think, **options)]
    for unroll in [in_background(next, rollout) for rollout in slow]:
        assert unroll.result(PATIENCE)["valid"].all()


def test_a_wrong_observation_or_info_is_the_envs_error(make_rollout):
    class Wide(Counter):
        def step(self, action):
            return [1, 2], *super().step(action)[1:]

    with pytest.raises(oxcart.EnvError, match=r"env 1 .*observation must have shape \(\)"):
        next(make_rollout([Counter, Wide], None))
    for restart in (False, True):
        with pytest.raises(oxcart.EnvError, match=r"info\['name'\] must be one number for each"):
            next(make_rollout(Nested, 2, steer, info="name", seed=0, length=9, restart=restart))


# Policies that fail.


def with_notes(make):
    return lambda obs: {"action": ones(obs), "notes": make(obs)}


WRONG_OUTPUTS = [
    (lambda obs: obs[:, None], r"actions must have shape \(2,\), not \(2, 1\)"),
    (lambda obs: obs + 0.5, "actions must be int64, which cannot hold 0.5"),
    (lambda obs: None, "actions must be numbers"),
    (lambda obs: {"actions": obs}, r"keys \['actions'\] lack 'action'"),
    (lambda obs: {"action": obs, "reward": obs}, r"keys \['reward'\] are the unroll's own"),
    (with_notes(lambda obs: {"loss": obs.sum()}), r"'notes.loss' must be .* \(2,\), not .* \(\)"),
    (with_notes(lambda obs: [obs, "text"]), "'notes.1' must be a tensor, not str"),
    (with_notes(lambda obs: obs.float() if obs[0] else obs), "'notes' must be torch.int64"),
    (with_notes(lambda obs: torch.ones(2, obs[0] + 1)), r"'notes' .* \(2, 1\), not .* \(2, 2\)"),
    (with_notes(lambda obs: {str(obs[0].item()): obs}), "changed in structure.*notes"),
]
WRONG_STATES = [
    (lambda state, obs: obs, r"must return a tuple \(state, output\)"),
    (lambda state, obs: ({"h": state["h"].t()}, obs), r"state at 'h' .* \(2, 3\), not .* \(3, 2\)"),
    (lambda state, obs: (state["h"], obs), "state has changed in structure"),
]


@pytest.mark.parametrize(("policy", "message"), WRONG_OUTPUTS + WRONG_STATES)
def test_a_wrong_output_names_its_leaf(make_rollout, policy, message):
    state = {"h": torch.zeros(3)} if (policy, message) in WRONG_STATES else None
    with pytest.raises(oxcart.BatchError, match=f"policy.*{message}"):
        next(make_rollout(Counter, 4, policy, state=state, num_workers=1))


@pytest.mark.parametrize(("inference", "ahead"), MODES[1:])
def test_a_wrong_action_names_its_leaf_wherever_the_policy_runs(make_rollout, inference, ahead):
    def policy(obs):
        return steer(obs)["action"] | {"push": obs["place"][:, 0]}

    rollout = make_rollout(Nested, 1, policy, inference=inference, ahead=ahead, restart=True)
    with pytest.raises(oxcart.BatchError, match=r"actions\['push'\] must have shape \(1, 2\)"):
        next(rollout)


@pytest.mark.parametrize(("inference", "ahead"), MODES)
def test_what_a_policy_raises_reaches_the_user_and_restarts_nothing(make_rollout, inference, ahead):
    def policy(obs):
        return fail("raise") if obs[0] == 4 else ones(obs)

    rollout = make_rollout(Counter, 2, policy, inference=inference, ahead=ahead, restart=True)
    assert next(rollout)["valid"].all()
    with pytest.raises(KeyError if inference == "central" else oxcart.Error, match="no such lever"):
        next(rollout)


def test_a_policy_that_kills_its_worker_is_not_tried_for_ever(make_rollout):
    rollout = make_rollout(Counter, 1, lambda obs: fail("exit"), inference="workers", restart=True)
    with pytest.raises(oxcart.EnvError, match="its worker exited with status 7"):
        next(rollout)


def test_a_policy_cannot_end_the_loop_in_silence(make_rollout):
    with pytest.raises(RuntimeError, match="the policy raised StopIteration"):
        list(make_rollout(Counter, 1, lambda obs: next(iter([]))))


@pytest.mark.parametrize("inference", INFERENCES)
def test_weights_that_change_their_shape(make_rollout, inference):
    layer = torch.nn.Embedding(1000, 3)
    options = {"inference": inference, "ahead": 1}
    rollout = make_rollout(Counter, 1, lambda obs: layer(obs).argmax(1), **options)
    layer.weight = torch.nn.Parameter(torch.ones(1000, 4))
    with pytest.raises((ValueError, oxcart.Error), match="weights have changed in number or shape"):
        next(rollout)


# Misuse.

LOCKED = partial(lambda lock, obs: obs, threading.Lock())


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"policy": "model.pt"}, TypeError, "policy must be callable"),
        ({"length": 0}, ValueError, "length must be at least 1"),
        ({"length": 2.5}, TypeError, "length must be an integer"),
        ({"num_envs": None}, TypeError, "num_envs is needed"),
        ({"inference": "worker"}, ValueError, "inference must be one of 'central', 'workers'"),
        ({"ahead": -1}, ValueError, "ahead must be at least 0"),
        ({"seed": -1}, ValueError, "seed must be at least 0"),
        ({"num_workers": 0}, ValueError, "num_workers must be at least 1"),
        ({"device": "tpu"}, ValueError, "device must be 'cpu'"),
        ({"info": [1]}, TypeError, "a key of info must be a str"),
        ({"step_timeout": 0}, ValueError, "step_timeout must be more than 0"),
        ({"restart": "no"}, TypeError, "restart must be True or False"),
        ({"state": oxcart.State(list)}, TypeError, "state must be a tree of arrays"),
        ({"state": {"h": "text"}}, oxcart.BatchError, "the state at 'h' must be a tensor"),
        ({"state": oxcart.State(torch.ones(2), dim=2)}, ValueError, "rows cannot go on dim 2"),
        ({"policy": LOCKED, "ahead": 1}, oxcart.EncodeError, "cannot copy the policy.*lock"),
        ({"policy": LOCKED, "inference": "workers"}, oxcart.EncodeError, "cannot copy the policy"),
        ({"make_env": "Nothing-v0"}, oxcart.EnvError, "NameNotFound"),
        ({"make_env": [Counter, Nested]}, ValueError, "env 1 has the observation space"),
        ({"make_env": partial(Sampler, spaces.Text(3))}, ValueError, "needs spaces of arrays"),
        ({"make_env": partial(gymnasium.make_vec, "CartPole-v1")}, oxcart.EnvError, "vectorized="),
        (
            {"make_env": vector_of(Counter, autoreset_mode="SameStep"), "vectorized": True},
            oxcart.EnvError,
            "has AutoresetMode.SAME_STEP, but needs AutoresetMode.NEXT_STEP",
        ),
    ],
)
def test_bad_arguments(options, error, message):
    arguments = {"make_env": Counter, "num_envs": 2, "policy": ones, "length": 2, "num_workers": 1}
    with pytest.raises(error, match=message):
        oxcart.Rollout(**arguments | options)


# The life of its processes.


@pytest.mark.parametrize(("inference", "ahead"), MODES)
def test_closing_or_dropping_leaves_nothing(inference, ahead, tmp_path, caplog):
    class Closing(Telling):
        def close(self):
            with open(tmp_path / "closed", "a") as file:
                file.write("x")

    def has_threads():
        return any(thread.name == "oxcart-rollout" for thread in threading.enumerate())

    options = {"inference": inference, "ahead": ahead, "restart": True, "num_workers": 2}
    counts = []
    for turn, closes in enumerate([True, True, False], 1):
        rollout = oxcart.Rollout(Closing, 5, ones, length=3, info="pid", **options)
        pids = pids_of(rollout)
        if closes:
            rollout.close()
            rollout.close()
            assert not any(map(is_running, pids))
            with pytest.raises(oxcart.Error, match="the Rollout is closed"):
                next(rollout)
        del rollout
        assert not any(map(is_running, pids))
        assert (tmp_path / "closed").read_text() == "x" * 5 * turn
        eventually(lambda: not has_threads())
        if turn == 1:
            gc.collect()  # What earlier tests have left.
        counts.append(descriptor_count(os.getpid()))
    assert max(counts) == counts[0] and not caplog.text


@pytest.mark.parametrize(("inference", "ahead"), MODES)
def test_another_thread_may_close_it_within_an_unroll(make_rollout, tmp_path, inference, ahead):
    class Slow(Counter):
        def step(self, action):
            (tmp_path / "stepping").touch()
            time.sleep(0.01)
            return super().step(action)

    rollout = make_rollout(Slow, 2, length=100_000, inference=inference, ahead=ahead)
    waiting = in_background(next, rollout)
    eventually((tmp_path / "stepping").exists)
    rollout.close()
    with pytest.raises(oxcart.Error, match="the Rollout is closed"):
        waiting.result(PATIENCE)


def _fork_and_be_interrupted(parent):
    rollout = oxcart.Rollout(Telling, 2, ones, length=2, ahead=1, info="pid")
    pids = pids_of(rollout)
    if (pid := os.fork()) == 0:
        try:
            next(rollout)
        except oxcart.Error as error:
            rollout.close()
            parent.send(str(error))
        finally:
            os._exit(0)
    os.waitpid(pid, 0)
    parent.send((take(rollout, 3)[-1]["obs"][-1].tolist(), pids))

    class Interrupting(Counter):
        def step(self, action, pid=os.getpid()):  # noqa: B008
            os.kill(pid, signal.SIGINT)
            fail("hang")

    stuck = oxcart.Rollout(Interrupting, 1, ones, length=2)
    with pytest.raises(KeyboardInterrupt):
        next(stuck)
    with pytest.raises(oxcart.Error, match="cannot go on after KeyboardInterrupt"):
        next(stuck)
    parent.send("interrupted")
    fail("hang")


def test_a_fork_ctrl_c_and_a_killed_parent(start_child):
    child = start_child(_fork_and_be_interrupted)
    assert "this Rollout was inherited through a fork" in child.receive()
    last, pids = child.receive()
    assert last == [8, 8]
    assert child.receive() == "interrupted" and all(map(is_running, pids))
    child.kill()
    eventually(lambda: not any(map(is_running, pids)))


UNCLOSED = """
import oxcart, torch
from support.row_envs import Telling

layer = torch.nn.Linear(64, 64)

def policy(obs):
    return layer(torch.ones(len(obs), 64))[:, :10].argmax(1)

rollout = oxcart.Rollout(Telling, 2, policy, length=200, ahead=60, info="pid")
unroll = next(rollout)
print(*unroll["info"]["pid"][0].long().tolist())
"""


def test_a_program_may_exit_while_its_rollout_collects():
    command, folder = [sys.executable, "-c", UNCLOSED], Path(__file__).parent
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=4 * PATIENCE)
    assert (done.returncode, done.stderr) == (0, "")
    assert [is_running(pid) for pid in done.stdout.split()] == [False, False]
