"""No value that passes through an EnvPool is changed silently."""

import enum
from functools import partial

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from support.envs import Counter

import oxcart


class Echo(Counter):
    """Each step gives the observation, reward and info that it has been set."""

    observation, reward, info, ends = 0, 0.0, {}, False

    def step(self, action):
        self.action = action
        return self.observation, self.reward, self.ends, False, self.info


class Mood(enum.IntEnum):
    GLAD = 1


@pytest.fixture(scope="module")
def pair():
    with oxcart.EnvPool(Echo, 2, autoreset="same_step") as pool:
        yield pool


def infos_of(pool, *infos, ends=False):
    pool.reset()
    pool.set_attr("ends", ends)
    pool.set_attr("info", infos)
    return pool.step([0] * len(infos))[4]


def plain(value):
    return value.tolist() if isinstance(value, np.ndarray | np.generic) else value


@pytest.mark.parametrize(
    ("first", "second", "dtype"),
    [
        (0, 2.75, float),
        (True, 2, int),
        (True, np.False_, bool),
        (np.float32(0.5), 1800000060.25, float),
        (np.float32(0.5), np.float32(2), np.float32),
        (np.uint8(1), -300, int),
        (1, np.complex64(2j), complex),
        (1, 2**63, object),
        (-1, 2**70, object),
        (0.5, 2**53 + 1, object),
        (np.uint64(2**64 - 1), np.int64(-1), object),
        (1.5, None, object),
        (1.5, "2.5", object),
        (0, Mood.GLAD, object),
        (1, {"a": 2}, object),
        (1.5, [2.5], object),
        (np.zeros(2, int), np.full(2, 2.75), float),
        (np.zeros(2), 7.0, object),
        (np.zeros(2), np.ones(1), object),
        (np.zeros(2), np.ones(3), object),
        (np.zeros(1), np.array(["2"]), object),
        (np.array(["a"]), np.array(["abc"]), "U3"),
        (np.zeros(2), np.ma.array([1.0, 2.0], mask=[True, False]), object),
    ],
    ids=repr,
)
def test_infos_keep_their_values(pair, first, second, dtype):
    for values in (first, second), (second, first):
        column = infos_of(pair, *({"speed": value} for value in values))["speed"]
        assert (list(map(plain, column)), column.dtype) == (list(map(plain, values)), dtype)


def test_nested_and_final_infos_keep_their_values(pair):
    infos = infos_of(pair, {"car": {"speed": 0}}, {"car": {"speed": 2.75, "gear": 3}}, ends=True)
    car = infos["final_info"]["car"]
    assert {key: column.tolist() for key, column in car.items()} == {
        "speed": [0, 2.75],
        "_speed": [True, True],
        "gear": [0, 3],
        "_gear": [False, True],
    }


def test_a_mask_does_not_overwrite_an_envs_own_key(pair):
    infos = infos_of(pair, {"_id": 7, "id": 1}, {"id": 2, "_id": 8})
    assert (infos["id"].tolist(), infos["_id"].tolist()) == ([1, 2], [7, 8])


def test_the_chances_of_a_frozen_lake(make_pool):
    pool = make_pool(
        [partial(gymnasium.make, "FrozenLake-v1", max_episode_steps=n) for n in (1, 9)]
    )
    pool.reset(seed=0)
    pool.step([3, 3])
    assert pool.step([3, 3])[4]["prob"].tolist() == [1, pytest.approx(1 / 3)]


@pytest.fixture
def make_echo(make_pool):
    def make(dtype=np.int64, **attributes):
        def make_env():
            env = Echo()
            env.observation_space = env.action_space = spaces.Box(0, 1, (), dtype)
            vars(env).update(attributes)
            return env

        pool = make_pool(make_env, 1)
        pool.reset()
        return pool

    return make


@pytest.mark.parametrize(
    ("attributes", "message"),
    [
        ({"dtype": np.int8, "observation": 300}, "int8, which cannot hold 300"),
        ({"dtype": np.uint8, "observation": -1}, "uint8, which cannot hold -1"),
        ({"observation": np.uint64(2**63)}, f"int64, which cannot hold {2**63}"),
        ({"dtype": np.float16, "observation": 1e5}, "float16, which cannot hold 100000"),
        ({"reward": None}, "a reward must be a real number, not None"),
        ({"reward": "1.5"}, "a reward must be a real number, not '1.5'"),
        ({"reward": 2**53 + 1}, f"float64, which cannot hold {2**53 + 1}"),
    ],
)
def test_a_result_that_would_change_is_an_error(make_echo, attributes, message):
    with pytest.raises(oxcart.EnvError, match=message):
        make_echo(**attributes).step([0])


def test_integers_of_another_type_are_observed_if_they_fit(make_echo):
    assert make_echo(np.uint8, observation=255).step([0])[0].tolist() == [255]


def test_an_action_that_would_be_rounded_is_an_error(make_echo):
    pool = make_echo(np.float64)
    with pytest.raises(ValueError, match=f"float64, which cannot hold {2**53 + 1}"):
        pool.step([2**53 + 1])
    pool.step([2**53])
    assert pool.get_attr("action") == (2**53,)
