"""The DQN example outlives an actor, ends on Ctrl-C and resumes. No test depends on learning."""

import math
import os
import re
import runpy
import signal
from pathlib import Path

import pytest
import torch
from support.processes import is_running
from support.waiting import eventually

import oxcart

EXAMPLE = str(Path(__file__).parents[2] / "examples/dqn.py")


@pytest.fixture
def train(tmp_path):
    """Sends each line that the learner prints to `script`, a generator, and waits for it."""

    def train(script, **options):
        next(script)
        dqn = runpy.run_path(EXAMPLE, {"print": lambda line, flush: script.send(line)})
        dqn["train"]("CartPole-v1", goal=math.inf, every=20, folder=tmp_path, **options)

    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    with torch.random.fork_rng([]):
        yield train
    torch.set_num_threads(threads)


def read(pattern):
    """The numbers in the next line that matches."""
    while not (match := re.match(pattern, (yield))):
        pass
    return [int(number) for number in match.groups()]


def with_descendants(pids):
    parents = {}
    for entry in filter(str.isdigit, os.listdir("/proc")):
        try:
            parents[int(entry)] = int(
                Path(f"/proc/{entry}/stat").read_text().split(")")[-1].split()[1]
            )
        except (FileNotFoundError, ProcessLookupError):
            continue
    found = list(pids)
    for parent in found:
        found += [child for child in parents if parents[child] == parent]
    return found


def saved(folder):
    return torch.load(folder / "learner.pt"), oxcart.Replay.load(folder / "replay.oxcart").stats()


def test_it_outlives_an_actor_and_resumes_after_ctrl_c(train, tmp_path):
    started, progress = r"An actor runs in process (\d+)", r"(\d+) updates, (\d+) items"
    processes = []

    def kill_and_interrupt():
        actors = (yield from read(started)) + (yield from read(started))
        yield from read(progress)
        processes.extend(with_descendants(actors))
        os.kill(actors[0], signal.SIGKILL)
        assert (yield from read(r"An actor is lost, which leaves (\d+)")) == [1]
        _, items = yield from read(progress)
        while (yield from read(progress))[1] < items + 1000:  # The dead one may still add 480.
            pass
        processes.extend(with_descendants(actors[1:]))
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        train(kill_and_interrupt(), actors=2, seed=0, updates=10**9)
    assert len(set(processes)) > 2
    eventually(lambda: not any(map(is_running, processes)))
    before, replay_before = saved(tmp_path)

    def resume():
        resumed = yield from read(r"Resuming after (\d+) updates, with (\d+) items")
        assert resumed == [before["updates"], replay_before["size"]]
        while True:
            yield

    train(resume(), actors=1, seed=1, updates=before["updates"] + 1)
    after, replay_after = saved(tmp_path)
    assert after["updates"] == after["optimizer"]["state"][0]["step"] == before["updates"] + 1
    assert replay_after["sampled"] == replay_before["sampled"] + 128
    assert replay_after["updated"] == replay_before["updated"] + 128
    # One step of Adam moves a weight by a few learning rates at most. New ones would differ by 0.1.
    moved = [(after["model"][key] - old).abs().max() for key, old in before["model"].items()]
    assert 0 < max(moved) < 0.01
    torch.testing.assert_close(after["target"], before["target"], rtol=0, atol=0)


def test_a_target_stops_at_the_end_of_its_episode():
    dqn = runpy.run_path(EXAMPLE)
    # An episode goes on, terminates at once, or is truncated at its second step.
    batch = {
        "obs": torch.tensor([0.0, 10, 20, 30])[:, None, None].expand(4, 3, 1),
        "action": torch.zeros(3, 3, dtype=torch.int64),
        "reward": torch.tensor([[1.0, 1, 1], [1, 0, 1], [1, 1, 0]]),
        "valid": torch.tensor([[1, 1, 1], [1, 0, 1], [1, 1, 0]]).bool(),
        "terminated": torch.tensor([[0, 1, 0], [0, 0, 0], [0, 0, 0]]).bool(),
    }
    gamma = dqn["GAMMA"]
    goals = [1 + gamma + gamma**2 + 30 * gamma**3, 1, 1 + gamma + 20 * gamma**2]
    errors = dqn["errors"](torch.clone, torch.clone, batch)  # An observation is its own value.
    assert (-errors).tolist() == pytest.approx(goals)
