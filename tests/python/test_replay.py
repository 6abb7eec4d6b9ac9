"""A Replay in one process."""

import math
import os
import signal
import threading
from functools import partial
from typing import NamedTuple

import gymnasium
import numpy as np
import pytest
import torch
from support.compare import assert_same
from support.fork_servers import shared_fork_servers  # noqa: F401
from support.processes import MIB, resident_bytes
from support.replays import assert_drawn_in_proportion, held, numbered, numbers_in
from support.waiting import PATIENCE, in_background, in_threads, is_blocked
from tensordict import TensorDict

import oxcart
from oxcart import BatchError, Replay, Timeout


class Step(NamedTuple):
    obs: object
    nothing: object


def test_it_keeps_the_newest_rows_under_ids_that_count_them():
    replay, end = Replay(10, seed=0), 0
    assert replay and len(replay) == 0
    for count in 3, 0, 6, 4, 10, 27, 1:
        replay.add(numbered(end, count))
        end += count
        assert held(replay) == list(range(max(end - 10, 0), end))
        assert len(replay) == replay.len() == min(end, 10)
        data, ids, weights = replay.sample(50)
        assert_same(ids, data["number"])
        assert_same(weights, np.ones(50, np.float32))


def test_a_sample_has_the_containers_dtypes_and_kinds_of_its_rows():
    def tree(rows):
        return {
            "step": Step(torch.arange(24).view(4, 2, 3).transpose(1, 2).bfloat16()[rows], None),
            "pair": (torch.arange(4)[rows] > 1, np.array(["a", "bc", "d", ""])[rows]),
            "table": TensorDict({"x": torch.arange(8.0).view(4, 2)}, [4])[rows],
            "empty": torch.zeros(4, 0)[rows],
            "shared": torch.tensor(1j).expand(4, 5)[rows],
        }

    replay = Replay(4, seed=0)
    replay.add(tree(slice(None)))
    sample = replay.sample(9)
    assert_same(sample.data, tree(sample.ids))
    assert (sample.ids.dtype, sample.weights.dtype) == (torch.int64, torch.float32)


def test_rows_are_copied_in_and_out():
    replay, rows = Replay(1), torch.ones(1, 2, requires_grad=True)
    replay.add(rows)
    rows.data.zero_()
    replay.sample(1).data.zero_()
    assert_same(replay.sample(1).data, torch.ones(1, 2))


def test_lists_tensors_and_another_order_of_keys_stand_for_the_first_rows():
    replay = Replay(4, seed=0)
    replay.add({"x": np.zeros((1, 2)), "done": [False], "reward": [0.0]})
    replay.add({"reward": [1], "x": [[0.1, 1e300]], "done": (True,)})
    x = torch.tensor([[2.0, 2.0]], dtype=torch.float64)
    replay.add({"done": torch.tensor([False]), "reward": [np.float32(2)], "x": x})
    sample = replay.sample(20)
    expected = {
        "x": np.array([[0, 0], [0.1, 1e300], [2, 2]]),
        "done": np.array([False, True, False]),
        "reward": np.arange(3, dtype=np.float32),
    }
    assert_same(sample.data, {key: column[sample.ids] for key, column in expected.items()})


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"more": np.zeros(2)}, "does not match.*more"),
        ({"wide": {"x": np.zeros(2)}}, "does not match.*wide"),
        ({"wide": np.zeros((2, 3))}, r"float64.* at 'wide'.*float32 of shape \(2, 3\)"),
        ({"wide": np.zeros((2, 4), np.float32)}, r"at 'wide'.*of shape \(2, 3\)"),
        ({"wide": np.zeros((3, 3), np.float32)}, "at 'wide': 'number' has 2 rows"),
        ({"number": [0.5, 1.0]}, "at 'number'.*int64"),
        ({"number": 1}, "at 'number'.*rows on dim 0"),
        ({"wide": None}, "None at 'wide'"),
        ({"wide": torch.zeros(2, 3).to_sparse()}, "at 'wide'.*dense"),
    ],
)
def test_a_tree_that_does_not_match_changes_nothing(change, message):
    replay = Replay(2, seed=0)
    replay.add(numbered(0, 2))
    before = replay.stats()
    with pytest.raises(BatchError, match=message):
        replay.add(numbered(2, 2) | change)
    assert replay.stats() == before
    assert held(replay) == [0, 1]


@pytest.mark.parametrize(
    ("tree", "priority", "message"),
    [
        ({}, None, "no array"),
        ({"a": np.zeros(2), "b": "text"}, None, "at 'b'"),
        ({"a": np.zeros(2), "b": np.zeros(3)}, None, "'a' has 2 rows"),
        ([[1, 2], [3]], None, "a list of 2"),
        (np.zeros(2), [1, 2, 3], r"priority has the shape \(3,\)"),
        (np.zeros(2), -1, "0 or more, not -1"),
        (np.zeros((2, 1 << 28), np.uint8), None, "GB of memory, but only"),
    ],
)
def test_a_first_add_that_is_refused_does_not_fix_the_rows(tree, priority, message):
    replay = Replay(1_000_000)
    with pytest.raises(ValueError, match=message):
        replay.add(tree, priority)
    replay.add(numbered(0, 2))
    assert held(replay) == [0, 1]


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"capacity": 0}, ValueError, "capacity"),
        ({"capacity": "1"}, TypeError, "capacity"),
        ({"capacity": 1e14}, ValueError, "capacity of 100000000000000 needs .* GB of memory"),
        ({"capacity": 2**62}, ValueError, "capacity"),
        ({"window": 11}, ValueError, "window"),
        ({"min_size": 11}, ValueError, "min_size"),
        ({"alpha": -1}, ValueError, "alpha"),
        ({"alpha": math.nan}, ValueError, "alpha"),
        ({"alpha": "1"}, TypeError, "alpha"),
        ({"samples_per_insert": 0}, ValueError, "samples_per_insert"),
        ({"seed": -1}, ValueError, "seed"),
        ({"device": "tpu"}, ValueError, "device"),
    ],
)
def test_a_bad_option_is_named(options, error, message):
    with pytest.raises(error, match=message):
        Replay(**{"capacity": 10} | options)


def test_a_bad_sample_is_refused_at_once():
    replay = Replay(10)
    with pytest.raises(ValueError, match="n must"):
        replay.sample(0)
    with pytest.raises(ValueError, match="beta"):
        replay.sample(1, beta=-1)
    replay.add(np.zeros((1, MIB), np.uint8))
    with pytest.raises(ValueError, match="a sample of 1000000000 needs"):
        replay.sample(1e9)
    assert replay.stats()["sampled"] == 0


def fill_and_weigh(parent, row_bytes):
    rows, before = np.ones((MIB // row_bytes, row_bytes), np.uint8), resident_bytes(os.getpid())
    replay = Replay(64 * len(rows), alpha=1)
    for _ in range(100):
        replay.add(rows)
    return resident_bytes(os.getpid()) - before, replay.stats()


@pytest.mark.parametrize("row_bytes", [64, 32768])
def test_memory_is_that_of_the_rows_and_their_priorities(start_child, row_bytes):
    grown, stats = start_child(fill_and_weigh, row_bytes).receive()
    for used in grown, stats["bytes"]:
        assert 63 * MIB < used < 1.1 * 64 * MIB + 8 * stats["capacity"]


# Priorities.


@pytest.mark.parametrize(("alpha", "beta"), [(0, 1), (0.6, 0.4), (1, 1), (2, 0)])
def test_draws_and_weights_follow_the_priorities(alpha, beta):
    priorities = np.random.default_rng(0).uniform(0.5, 3, 700)
    priorities[::7] = priorities[64:128] = priorities[-9:] = 0
    replay = Replay(700, alpha=alpha, seed=1)
    replay.add(numbered(-300, 300), 50)  # So that the ring has wrapped.
    replay.add(numbered(0, 400), priorities[:400])
    replay.add(numbered(400, 300))
    assert replay.update(np.arange(700, 1000), priorities[400:]) == 300

    sample = replay.sample(200_000, beta=beta)
    drawn, masses = numbers_in(sample), np.where(priorities > 0, priorities**alpha, 0)
    assert len(replay) == np.count_nonzero(priorities)
    assert_drawn_in_proportion(drawn, masses)
    expected = (masses[masses > 0].min() / masses[drawn]) ** beta
    np.testing.assert_allclose(sample.weights, expected, rtol=1e-5)
    assert sample.weights.max() == 1


def test_new_items_get_the_highest_priority_so_far():
    replay = Replay(4, alpha=1, seed=0)
    replay.add(numbered(0, 1), 0.25)
    replay.add(numbered(1, 1))
    replay.update([0], [0.5])
    replay.update([0], [0.125])
    replay.add(numbered(2, 1))
    sample = replay.sample(100)
    assert_same(sample.weights, np.array([1, 0.5, 0.25], np.float32)[sample.ids])


def test_ids_of_evicted_or_future_items_are_ignored():
    replay = Replay(4, alpha=1, seed=0)
    assert replay.update([0], 0) == 0
    replay.add(numbered(0, 6))
    assert replay.update([0, 1, 3, 6, -1, 2**63 - 1, -(2**63)], 0) == 1
    assert held(replay) == [2, 4, 5]
    assert (replay.stats()["updated"], replay.stats()["ignored"]) == (1, 7)


@pytest.mark.parametrize(
    ("ids", "priorities"),
    [
        (torch.tensor([0, 2]), torch.tensor([[0.0], [0.0]], requires_grad=True)),
        (np.array([0, 2], np.int32), np.zeros(2, np.float16)),
        (torch.arange(4)[::2], torch.tensor(0)),
        ([0, 2, 1, 1], (0, -0.0, 0, 1e-200)),
    ],
)
def test_updates_take_numbers_in_any_form(ids, priorities):
    replay = Replay(3, seed=0)
    replay.add(numbered(0, 3))
    replay.update(ids, priorities)
    assert replay.update([], []) == 0
    assert held(replay) == [1]
    replay.update(2, 1)
    assert held(replay) == [1, 2]


@pytest.mark.parametrize(
    ("ids", "priorities", "message"),
    [
        ([0, 1], [0, -1], "0 or more, not -1"),
        ([0, 1], [0, math.nan], "not nan"),
        ([0, 1], torch.tensor([0, math.inf]), "not inf"),
        ([0, 1], [0, 1e200], "too large for an alpha of 2"),
        ([0, 1], [0, 0, 0], "2 ids, but 3 priorities"),
        ([0.0, 1.0], 0, "ids must be integers"),
        ([0], "high", "priorities"),
    ],
)
def test_a_bad_update_changes_nothing(ids, priorities, message):
    replay = Replay(2, alpha=2, seed=0)
    replay.add(numbered(0, 2))
    with pytest.raises(ValueError, match=message):
        replay.update(ids, priorities)
    assert held(replay) == [0, 1]


def test_a_seed_repeats_the_draws():
    def draws(seed):
        replay = Replay(1000, seed=seed)
        replay.add(numbered(0, 1000))
        return replay.sample(20).ids.tolist()

    assert draws(5) == draws(5) != draws(6)
    assert draws(None) != draws(None)


# Waiting.


def test_a_sample_waits_for_min_size():
    replay = Replay(10, min_size=3)
    replay.add(numbered(0, 3), [1, 1, 0])
    with pytest.raises(Timeout, match="has 2 items to draw, and its min_size is 3"):
        replay.sample(1, timeout=0)
    waiting = in_background(replay.sample, 500)
    assert is_blocked(waiting)
    replay.add(numbered(3, 1))
    assert set(numbers_in(waiting.result(PATIENCE))) == {0, 1, 3}


def test_the_side_that_is_ahead_of_the_ratio_waits():
    replay = Replay(1000, min_size=100, samples_per_insert=2)
    replay.add(numbered(0, 199))
    replay.add(numbered(199, 1))
    with pytest.raises(Timeout, match=r"add timed out.*0 items for 200 added.*insert is 2"):
        replay.add(numbered(200, 1), timeout=0.01)
    replay.sample(399)
    replay.sample(1)
    with pytest.raises(Timeout, match=r"sample timed out.*400 items for 200 added"):
        replay.sample(1, timeout=0)
    replay.add(numbered(200, 1), timeout=0)
    replay.sample(1, timeout=0)


@pytest.mark.parametrize(
    ("ratio", "rows", "n"), [(0.25, 1, 500), (8, 700, 64), (1, 3, 3), (0.01, 1000, 1)]
)
def test_calls_of_any_size_keep_to_the_ratio_and_never_block_both_sides(ratio, rows, n):
    replay = Replay(50, min_size=10, samples_per_insert=ratio, seed=0)
    calls = partial(replay.add, numbered(0, rows)), partial(replay.sample, n)
    for first in np.random.default_rng(0).integers(2, size=2000):
        try:
            calls[first](timeout=0)
        except Timeout:
            calls[1 - first](timeout=0)
        stats = replay.stats()
        assert -n / ratio < stats["inserted"] - stats["sampled"] / ratio < 128 + rows


def test_threads_see_whole_rows():
    replay = Replay(64, alpha=1, samples_per_insert=2)

    def work(thread):
        for turn in range(200):
            if thread < 2:
                replay.add(numbered(10_000 * thread + 8 * turn, 8, 500), timeout=PATIENCE)
            else:
                sample = replay.sample(16, timeout=PATIENCE)
                replay.update(sample.ids, 1 + numbers_in(sample))

    in_threads(4, work)
    stats = replay.stats()
    assert stats["sampled"] == 2 * stats["inserted"] == stats["updated"] + stats["ignored"] == 6400


def test_ctrl_c_ends_a_wait():
    replay = Replay(1)
    with pytest.raises(KeyboardInterrupt):
        threading.Timer(0.05, os.kill, (os.getpid(), signal.SIGINT)).start()
        replay.sample(1, timeout=PATIENCE)


# Windows.

LENGTH, ROWS = 6, 3


@pytest.fixture(scope="module")
def unrolls():
    torch.manual_seed(0)
    gru = torch.nn.GRUCell(4, 5)

    def policy(hidden, obs):
        hidden = gru(obs, hidden)
        return hidden, {"action": (hidden[:, 0] > 0).long(), "hidden": hidden}

    env = partial(gymnasium.make, "CartPole-v1", max_episode_steps=8)
    options = {"length": LENGTH, "state": torch.zeros(5), "seed": 0, "num_workers": 1}
    with oxcart.Rollout(env, ROWS, policy, **options) as rollout:
        return [next(rollout) for _ in range(6)]


@pytest.mark.parametrize("window", [1, 4, LENGTH])
def test_each_window_that_starts_on_a_valid_step_is_an_item(unrolls, window):
    unrolls = [*unrolls, unrolls[0] | {"valid": unrolls[0]["valid"].clone()}]
    unrolls[-1]["valid"][0, 1] = False
    replay, starts = Replay(16 * LENGTH + 5, window=window, seed=0), LENGTH - window + 1
    for unroll in unrolls:
        replay.add(unroll)
    joined = {key: torch.cat([unroll[key] for unroll in unrolls], 1) for key in unrolls[0]}
    assert joined["truncated"].any() and joined["state"].any() and not joined["valid"][1:].all()

    sample = replay.sample(3000)
    rows, steps = sample.ids // starts, sample.ids % starts
    expected = {}
    for key, leaf in joined.items():
        within = torch.arange(window + len(leaf) - LENGTH)[:, None] if len(leaf) > 1 else None
        expected[key] = leaf[:, rows] if within is None else leaf[steps + within, rows]
    assert_same(sample.data, expected)
    items = {(row, step) for step, row in joined["valid"][:starts].nonzero().tolist() if row >= 5}
    assert set(zip(rows.tolist(), steps.tolist(), strict=True)) == items
    assert len(replay) == len(items)
    assert replay.update(torch.arange(21 * starts), 2) == len(items) == len(replay)


@pytest.mark.parametrize("width", [1, 4, 8, 100, 1024, 1100, 700_001])
def test_steps_of_any_size_are_gathered_whole(width):
    steps = np.random.default_rng(0).integers(256, size=(3, 2, width), dtype=np.uint8)
    replay = Replay(6, window=2, seed=0)
    replay.add(steps)
    data, ids, _ = replay.sample(11)
    assert_same(data, steps[ids % 2 + np.arange(2)[:, None], ids // 2])


def test_steps_are_stored_once():
    sizes = []
    for window in 1, 10, 20:
        replay = Replay(1000, window=window)
        replay.add({"obs": np.zeros((21, 1, 4096), np.uint8), "reward": np.zeros((20, 1))})
        sizes.append(replay.stats()["bytes"])
        assert replay.sample(2).data["obs"].shape == (window + 1, 2, 4096)
    assert max(sizes) < 1.1 * 1000 * 4096


def test_an_unroll_takes_a_priority_for_each_row_or_item():
    replay, steps = Replay(12, window=2, seed=0), np.arange(6).reshape(3, 2)
    replay.add(steps, [0, 1])
    replay.add(10 + steps, [[1, 0], [1, 1]])
    assert set(replay.sample(200).data[0]) == {1, 3, 10, 12, 13}
    with pytest.raises(ValueError, match=r"2 for the rows, or \(2, 2\) for the items"):
        replay.add(steps, np.ones((3, 2)))


def test_a_full_replay_is_drawn_from_though_invalid_steps_keep_it_below_min_size():
    replay = Replay(4, window=1, min_size=4)
    replay.add({"valid": np.array([[True], [False], [True], [True]])})
    assert replay.sample(50, timeout=0).data["valid"].all()


@pytest.mark.parametrize(
    ("shapes", "message"),
    [
        ({"obs": (2, 1)}, "2 steps, but the replay's window is 3"),
        ({"obs": (9, 1)}, "a capacity of 8 steps cannot hold an unroll of 9"),
        ({"obs": (4,)}, "steps on dim 0 and rows on dim 1"),
        ({"valid": (4, 1), "obs": (6, 1)}, "at 'obs': dim 0 of an unroll of 4 steps"),
        ({"valid": (4, 1, 2)}, "one flag for each step"),
    ],
)
def test_an_unroll_that_does_not_suit_is_refused(shapes, message):
    with pytest.raises(ValueError, match=message):
        Replay(8, window=3).add({key: np.ones(shape) for key, shape in shapes.items()})
