"""An EnvPool whose envs fill several rows each: vector envs, and envs with agents."""

from functools import partial

import gymnasium
import numpy as np
import pettingzoo
import pytest
from gymnasium import spaces
from gymnasium.vector import AutoresetMode
from support.envs import Counter, Faulty, Sampler
from support.row_envs import SHIFTS, Nested, Shifts, Unequal, pursuit, vector_of

import oxcart


@pytest.mark.parametrize("mode", [AutoresetMode.NEXT_STEP, AutoresetMode.SAME_STEP])
def test_vector_envs_give_what_one_vector_env_would(make_pool, mode):
    make = vector_of(Nested, autoreset_mode=mode)
    pool, plain = make_pool(make, 7, vectorized=True, num_workers=3, autoreset=mode), make(7)
    assert (pool.num_envs, pool.action_space) == (7, plain.action_space)
    np.testing.assert_equal(pool.reset(seed=2), plain.reset(seed=2))
    plain.action_space.seed(0)
    for _ in range(25):
        actions = plain.action_space.sample()
        (*got, infos), (*expected, its_infos) = pool.step(actions), plain.step(actions)
        finals = [list(each.pop("final_obs", [])) for each in (infos, its_infos)]
        np.testing.assert_equal((got, infos, finals[0]), (expected, its_infos, finals[1]))


def test_an_id_makes_gymnasiums_own_vector_env(make_pool):
    pool = make_pool("CartPole-v1", 4, vectorized=True, num_workers=2)
    halves = [gymnasium.make_vec("CartPole-v1", 2) for _ in range(2)]
    firsts = [half.reset(seed=seed)[0] for half, seed in zip(halves, [5, 7], strict=True)]
    assert np.array_equal(pool.reset(seed=5)[0], np.concatenate(firsts))
    for _ in range(15):
        steps = [half.step(np.array([0, 1]))[:4] for half in halves]
        expected = list(map(np.concatenate, zip(*steps, strict=True)))
        np.testing.assert_equal(pool.step([0, 1, 0, 1])[:4], expected)
    pool.set_attr("gravity", 3.0)
    assert pool.get_attr("gravity") == (3.0,) * 4
    with pytest.raises(oxcart.EnvError, match="has one gravity for all its envs"):
        pool.set_attr("gravity", [1.0, 2.0, 3.0, 4.0])


def test_the_rows_of_a_vector_env_go_together(make_pool):
    pool = make_pool(vector_of(Counter), 5, vectorized=True, num_workers=2)
    pool.reset(seed=[9, 8, 7, 6, 5])
    assert pool.np_random_seed == (9, 8, 7, 6, 5)
    pool.set_attr("last", [10, 11, 12, 13, 14])
    assert pool.get_attr("last") == (10, 11, 12, 13, 14)

    pool.step_async([2, 3, 4], indices=[2, 3, 4])
    rows, observations, rewards, *_ = pool.step_ready()
    assert [each.tolist() for each in (rows, observations, rewards)] == [
        [2, 3, 4],
        [1, 1, 1],
        [2, 3, 4],
    ]
    pool.step_async([2, 3, 4, 0, 1], indices=[2, 3, 4, 0, 1])
    assert pool.step_wait()[1].tolist() == [0, 1, 2, 3, 4]
    mask = np.arange(5) < 2
    assert pool.reset(options={"reset_mask": mask})[0].tolist() == [0, 0, 2, 2, 2]

    with pytest.raises(ValueError, match=r"go together and in order; they start at \[0, 2\]"):
        pool.step_async([0], indices=[1])
    with pytest.raises(ValueError, match="go together"):
        pool.reset(options={"reset_mask": np.arange(5) < 3})
    with pytest.raises(ValueError, match=r"actions must have shape \(5,\)"):
        pool.step([0, 0])


@pytest.mark.parametrize("how", ["raise", "kill"])
def test_a_vector_env_that_fails(make_pool, how):
    def make(count):
        return vector_of(partial(Faulty, how, 2) if count == 3 else Counter)(count)

    pools = [make_pool(make, 5, vectorized=True, num_workers=2, restart=r) for r in (False, True)]
    for pool in pools:
        pool.reset()
        pool.step([0] * 5)
    with pytest.raises(oxcart.EnvError, match=r"the vector of envs 2 to 4 (raised KeyError|died)"):
        pools[0].step([0] * 5)
    observations, _, _, truncated, infos = pools[1].step([0] * 5)
    assert observations.tolist() == [2, 2, 1, 1, 1]
    assert truncated.tolist() == infos["restarted"].tolist() == [0, 0, 1, 1, 1]
    assert pools[1].step([0] * 5)[0].tolist() == [3, 3, 0, 0, 0]


def test_agents_that_come_and_go(make_pool):
    pool = make_pool(Shifts, 2, num_workers=2)
    assert (pool.num_envs, pool.single_observation_space) == (6, spaces.Discrete(7))
    obs, _ = pool.reset(seed=4)
    assert pool.get_attr("seed") == (4, 5)
    steps = []
    for _ in range(12):
        before = obs
        obs, *results, infos = pool.step(obs)
        steps.append((before, *results, infos["valid"]))
        if infos["valid"].any():
            assert infos["_time"].tolist() == [0, 0, 1] * 2 and infos["time"][2] == before[2]
    keys = "obs", "reward", "terminated", "truncated", "valid"
    for key, got in zip(keys, np.transpose(steps, (1, 2, 0)).tolist(), strict=True):
        assert got == [row * 2 for row in SHIFTS[key]] * 2, key

    pool.step_async([1, 2, 3], indices=[3, 4, 5])
    rows, _, rewards, _, _, infos = pool.step_ready()
    assert (rows.tolist(), rewards.tolist()) == ([3, 4, 5], [1, 0, 3])
    assert infos["valid"].tolist() == [1, 0, 1]


def test_a_restart_truncates_the_agents_that_are_there(make_pool):
    pool = make_pool([Shifts, partial(Shifts, "kill", 3)], num_workers=2, restart=True)
    pool.reset()
    _, _, _, truncated, infos = [pool.step([0] * 6) for _ in range(3)][-1]
    assert truncated[3:].tolist() == infos["valid"][3:].tolist() == [0, 1, 1]
    assert infos["restarted"].tolist() == [0, 0, 0, 1, 1, 1]
    assert pool.step([0] * 6)[0].tolist() == [5, 0, 5, 1, 0, 1]


def test_a_real_pettingzoo_env(make_pool):
    pool, env = make_pool(pursuit, 2, num_workers=1), pursuit()
    obs = env.reset(seed=4)[0]
    assert np.array_equal(pool.reset(seed=3)[0][3:], list(obs.values()))
    for actions in np.random.default_rng(0).integers(5, size=(17, 6)):
        *got, infos = pool.step(actions)
        assert infos["valid"][3:].tolist() == [bool(env.agents)] * 3
        acting = dict(zip(env.agents, actions[3:], strict=False))
        expected = env.step(acting)[:4] if acting else env.reset()[:1]
        for column, by_agent in zip(got, expected, strict=False):
            assert np.array_equal(column[3:], [by_agent[agent] for agent in env.possible_agents])


@pytest.mark.parametrize(
    ("make_env", "options", "message"),
    [
        (lambda count: Counter(), {"vectorized": True}, "must return a VectorEnv, not Counter"),
        (lambda _: vector_of(Counter)(3), {"vectorized": True}, r"make_env\(2\) .* of 3 envs"),
        (vector_of(Counter), {"vectorized": True, "autoreset": "same_step"}, "needs .*SAME_STEP"),
        (vector_of(partial(Sampler, spaces.Text(3))), {"vectorized": True}, "spaces of arrays"),
        (
            vector_of(Counter),
            {"vectorized": True, "autoreset": "disabled", "restart": True},
            'to restart vector envs, autoreset must be "next_step"',
        ),
        (partial(vector_of(Counter), 2), {}, "pass vectorized=True"),
        (lambda: pettingzoo.make("aec", "classic/rps-v2"), {}, "or a PettingZoo ParallelEnv, not"),
        (Shifts, {"autoreset": "same_step"}, 'an env with agents needs autoreset="next_step"'),
        (Unequal, {}, "agent 'b' has the action space Discrete"),
        ([Shifts, Counter], {}, "env 1 and env 0 must both have agents, or neither"),
    ],
)
def test_what_cannot_be_rows(make_env, options, message):
    with pytest.raises((ValueError, oxcart.EnvError), match=message):
        oxcart.EnvPool(make_env, 2, num_workers=1, **options)
