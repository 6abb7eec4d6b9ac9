"""What a Rollout's unrolls hold, for each kind of env."""

import time
from functools import cache, partial

import gymnasium
import numpy as np
import pytest
import torch
from support.envs import Counter
from support.fork_servers import shared_fork_servers  # noqa: F401
from support.processes import is_in_shared_memory
from support.rollouts import (
    INFERENCES,
    MODES,
    balance,
    by_row,
    check_unrolls,
    ones,
    plain_unrolls,
    steer,
    take,
)
from support.row_envs import SHIFTS, Nested, Shifts, Telling, pursuit, vector_of

import oxcart

INFO = "lives", "heat", "lucky", "never"
cartpole = partial(gymnasium.make, "CartPole-v1", max_episode_steps=9)


@cache
def nested_unrolls():
    unrolls = plain_unrolls(Nested, 7, steer, 6, 5, seed=3, info=INFO)
    for key in "terminated", "truncated":
        assert any(unroll[key][-1].any() for unroll in unrolls[:-1])  # An end between unrolls.
    return unrolls


@cache
def cartpole_unrolls():
    return plain_unrolls(cartpole, 5, balance, 7, 12, seed=0)


@pytest.mark.parametrize("workers", [1, 2, 4])
@pytest.mark.parametrize(("inference", "ahead"), MODES)
def test_trees_and_infos_are_those_of_a_plain_loop(inference, ahead, workers):
    options = {"inference": inference, "ahead": ahead, "num_workers": workers}
    with oxcart.Rollout(Nested, 7, steer, length=6, seed=3, info=INFO, **options) as rollout:
        assert iter(rollout) is rollout and rollout.num_rows == 7
        assert rollout.single_observation_space == Nested.observation_space
        assert rollout.single_action_space == Nested.action_space
        check_unrolls(take(rollout, 5), nested_unrolls(), ahead)


@pytest.mark.parametrize(("inference", "ahead"), MODES)
def test_unrolls_that_are_kept_stay_right_even_after_closing(inference, ahead):
    options = {"inference": inference, "ahead": ahead, "num_workers": 2}
    with oxcart.Rollout(cartpole, 5, balance, length=7, seed=0, **options) as rollout:
        unrolls = take(rollout, 12)
    del rollout
    check_unrolls(unrolls, cartpole_unrolls(), ahead)


@pytest.mark.parametrize(("inference", "ahead"), MODES)
def test_writing_to_an_unroll_or_an_observation_changes_no_other(inference, ahead):
    def scribble(obs):
        action = balance(obs)
        obs.zero_()
        return action

    options = {"inference": inference, "ahead": ahead, "num_workers": 2}
    copies, views = [], []
    with oxcart.Rollout(cartpole, 5, scribble, length=7, seed=0, **options) as rollout:
        for _ in range(12):
            unroll = next(rollout)
            copies.append({key: tensor.clone() for key, tensor in unroll.items()})
            for tensor in unroll.values():
                tensor.fill_(1)
            views = views or [unroll["obs"][2:, 1], unroll["obs"].numpy()[3]]
    check_unrolls(copies, cartpole_unrolls(), ahead)
    assert all((view == 1).all() for view in views)


@pytest.mark.parametrize("inference", INFERENCES)
def test_a_loop_gets_its_observations_without_a_copy(inference):
    with oxcart.Rollout(cartpole, 4, balance, length=3, inference=inference, ahead=1) as rollout:
        for _, unroll in zip(range(10), rollout, strict=False):
            assert is_in_shared_memory(unroll["obs"])


@pytest.mark.parametrize("inference", INFERENCES)
def test_an_id_with_box_actions_and_one_env_and_one_step(inference):
    def swing(obs):
        return obs[:, 2:] * -0.25

    def swing_in_numpy(obs):
        return swing(obs).numpy().astype(np.float64)

    expected = plain_unrolls(partial(gymnasium.make, "Pendulum-v1"), 1, swing, 1, 5, seed=9)
    options = {"length": 1, "seed": 9, "inference": inference}
    with oxcart.Rollout("Pendulum-v1", 1, swing_in_numpy, **options) as rollout:
        check_unrolls(take(rollout, 5), expected)


def test_a_batcher_takes_unrolls_as_they_are():
    batcher = oxcart.Batcher(14, dim=1)
    with oxcart.Rollout(Nested, 7, steer, length=6, seed=3, info="heat") as rollout:
        for unroll in take(rollout, 2):
            batcher.cat(unroll)
    batch, expected = batcher.get(), nested_unrolls()[:2]
    assert batch["version"].tolist() == [[0] * 7 + [1] * 7]
    assert batch["obs"]["place"].equal(torch.cat([each["obs"]["place"] for each in expected], 1))


@pytest.mark.parametrize("inference", INFERENCES)
def test_only_workers_that_run_the_policy_have_torch(inference):
    options = {"inference": inference, "info": ["has_torch", "pid"], "num_workers": 2}
    with oxcart.Rollout(Telling, 4, ones, length=2, **options) as rollout:
        info = next(rollout)["info"]
    assert info["has_torch"].unique().tolist() == [inference == "workers"]
    assert len(info["pid"].unique()) == 2


def test_a_part_steps_while_the_policy_runs_for_the_other(tmp_path):
    class Waiting(Counter):
        def step(self, action):
            while not (tmp_path / "second call").exists():
                time.sleep(0.002)
            return super().step(action)

    calls = []

    def policy(obs):
        calls.append(len(obs))
        if len(calls) == 2:
            (tmp_path / "second call").touch()
        return ones(obs)

    with oxcart.Rollout(Waiting, 6, policy, length=2, num_workers=1, step_timeout=30) as rollout:
        assert next(rollout)["obs"][-1].tolist() == [2] * 6
    assert calls == [3] * 4


@pytest.mark.parametrize("workers", [1, 3])
@pytest.mark.parametrize(("inference", "ahead"), [("central", 0), ("workers", 1)])
def test_vector_envs_give_what_single_ones_do(inference, ahead, workers):
    options = {"inference": inference, "ahead": ahead, "num_workers": workers, "vectorized": True}
    make = vector_of(Nested)
    with oxcart.Rollout(make, 7, steer, length=6, seed=3, info=INFO, **options) as rollout:
        check_unrolls(take(rollout, 5), nested_unrolls(), ahead)


@pytest.mark.parametrize("inference", INFERENCES)
def test_an_id_makes_gymnasiums_own_vector_env(inference):
    options = {"inference": inference, "num_workers": 2, "vectorized": True}
    with oxcart.Rollout("CartPole-v1", 6, balance, length=30, seed=5, **options) as rollout:
        unroll = next(rollout)
    assert unroll["terminated"].any() and unroll["first"][1:].equal(~unroll["valid"])
    for start in 0, 3:
        envs, rows = gymnasium.make_vec("CartPole-v1", 3), slice(start, start + 3)
        seen = [envs.reset(seed=5 + start)[0]]
        seen += [envs.step(action)[0] for action in unroll["action"][:, rows].numpy()]
        assert np.array_equal(unroll["obs"][:, rows], seen)


@pytest.mark.parametrize(("inference", "ahead"), [("central", 0), ("workers", 1)])
def test_agents_that_come_and_go(inference, ahead):
    def count(steps, obs):
        return steps + 1, {"action": obs, "steps": steps + 1}

    options = {"inference": inference, "ahead": ahead, "num_workers": 2, "info": "time"}
    with oxcart.Rollout(Shifts, 3, count, length=4, state=0, **options) as rollout:
        assert rollout.num_rows == 9
        unrolls = take(rollout, 3)
    for key, rows in SHIFTS.items():
        assert by_row(unrolls, key) == [row * 2 for row in rows] * 3, key
    for unroll in unrolls:
        assert (unroll["steps"] * unroll["valid"]).equal(unroll["episode_length"])
    times = torch.cat([unroll["info"]["time"] for unroll in unrolls]).nan_to_num(-1)
    assert times.t().tolist() == [[-1] * 12, [-1] * 12, [1, 2, 3, 4, 5, -1] * 2] * 3


def test_a_real_pettingzoo_env():
    def chase(obs):
        return obs.flatten(1).sum(1).long() % 5

    with oxcart.Rollout(pursuit, 2, chase, length=20, seed=4, num_workers=1) as rollout:
        unroll = next(rollout)
    assert not unroll["valid"].all()
    for index in range(2):
        env = pursuit()
        obs, _ = env.reset(seed=4 + index)
        rows = {agent: 3 * index + at for at, agent in enumerate(env.possible_agents)}
        for t in range(20):
            for agent, row in rows.items():
                assert np.array_equal(unroll["obs"][t, row], obs[agent])
                assert unroll["valid"][t, row] == (agent in env.agents)
            if not env.agents:
                obs, _ = env.reset()
                continue
            actions = {agent: chase(torch.tensor(obs[agent])[None]).item() for agent in env.agents}
            obs, *results, _ = env.step(actions)
            for key, result in zip(["reward", "terminated", "truncated"], results, strict=True):
                assert all(unroll[key][t, rows[a]] == np.float32(result[a]) for a in actions)
