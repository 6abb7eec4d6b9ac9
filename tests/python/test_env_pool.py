"""An EnvPool gives, step for step, what Gymnasium's SyncVectorEnv gives."""

import random
import warnings
from copy import deepcopy
from functools import partial

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces
from gymnasium.utils.env_checker import data_equivalence
from gymnasium.vector import AutoresetMode, SyncVectorEnv, VectorEnv
from gymnasium.wrappers import vector as wrappers
from support.envs import Counter, Gated, Sampler
from support.waiting import MOMENT

import oxcart

MODES = "next_step", "same_step", "disabled"
SPACES = {
    "box": spaces.Box(-1, 1, (2, 3)),
    "scalar box": spaces.Box(-1, 1, (), np.float64),
    "image": spaces.Box(0, 255, (8, 8, 3), np.uint8),
    "discrete": spaces.Discrete(5, start=-2),
    "multi-discrete": spaces.MultiDiscrete([[2, 3], [4, 5]]),
    "multi-binary": spaces.MultiBinary([2, 3]),
    "text": spaces.Text(6),
    "sequence": spaces.Sequence(spaces.Box(0, 1, (2,))),
    "stacked sequence": spaces.Sequence(spaces.Box(0, 1, (2,)), stack=True),
    "graph": spaces.Graph(spaces.Box(0, 1, (2,)), spaces.Discrete(3)),
    "one of": spaces.OneOf([spaces.Discrete(2), spaces.Box(0, 1, (2,))]),
    "nested": spaces.Dict(
        z=spaces.Tuple([spaces.Discrete(3), spaces.Dict(name=spaces.Text(4))]),
        a=spaces.Box(0, 1, (4,), np.float16),
    ),
}


@pytest.fixture
def make_both(make_pool):
    def make(make_env, count=5, mode="next_step", workers=2):
        sync = SyncVectorEnv([make_env] * count, autoreset_mode=AutoresetMode[mode.upper()])
        return make_pool(make_env, count, num_workers=workers, autoreset=mode), sync

    return make


def assert_equivalent(ours, theirs):
    assert data_equivalence(ours, theirs, exact=True), f"{ours}\nin place of\n{theirs}"


def assert_in_step(pool, sync, steps=40):
    assert_equivalent(pool.reset(seed=3, options={"a": 1}), sync.reset(seed=3, options={"a": 1}))
    sync.action_space.seed(0)
    episodes = 0
    for _ in range(steps):
        actions = sync.action_space.sample()
        ours, theirs = pool.step(deepcopy(actions)), sync.step(actions)
        for result in (ours, theirs):
            result[4].get("episode", {}).pop("t", None)  # A time.
        assert_equivalent(ours, theirs)
        over = theirs[2] | theirs[3]
        episodes += over.sum()
        if sync.metadata["autoreset_mode"] is AutoresetMode.DISABLED and over.any():
            assert_equivalent(*(each.reset(options={"reset_mask": over}) for each in (pool, sync)))
    assert episodes


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("space", SPACES.values(), ids=SPACES)
def test_every_space_in_every_mode(make_both, space, mode):
    pool, sync = make_both(lambda: Sampler(deepcopy(space)), mode=mode)
    assert isinstance(pool, VectorEnv)
    for kind in ("observation", "action", "single_observation", "single_action"):
        assert getattr(pool, f"{kind}_space") == getattr(sync, f"{kind}_space")
    assert pool.metadata == sync.metadata
    assert_in_step(pool, sync)


class FloatInfos(gymnasium.Wrapper):
    """FrozenLake's first "prob" is the integer 1, to whose type SyncVectorEnv casts the others."""

    def reset(self, **arguments):
        observation, info = super().reset(**arguments)
        return observation, {key: float(value) for key, value in info.items()}


@pytest.mark.parametrize("workers", [1, 3, 5, 50])
@pytest.mark.parametrize("name", ["CartPole-v1", "Blackjack-v1", "FrozenLake-v1"])
def test_real_envs_on_any_number_of_workers(make_both, name, workers):
    assert_in_step(*make_both(lambda: FloatInfos(gymnasium.make(name)), workers=workers))


@pytest.mark.parametrize(
    "wrap",
    [
        wrappers.RecordEpisodeStatistics,
        wrappers.NormalizeObservation,
        wrappers.NormalizeReward,
        wrappers.FlattenObservation,
        wrappers.ClipAction,
        partial(wrappers.RescaleAction, min_action=0, max_action=1),
    ],
)
def test_vector_wrappers(make_both, wrap):
    both = make_both(partial(gymnasium.make, "Pendulum-v1", max_episode_steps=7))
    assert_in_step(*map(wrap, both))


class Varied(gymnasium.Env):
    """Each step has one part in an unusual form, and spoils the action that it was given."""

    observation_space = action_space = spaces.Box(-9, 9, (2, 2))

    def reset(self, *, seed=None, options=None):
        self.turn = 0
        return np.zeros((2, 2), np.float32), {}

    def step(self, action):
        usual = [action + 1, float(action.sum()), False, False, {}]
        action[:] = 0
        forms = [(0, usual[0].T), (0, usual[0].astype(">f4")), (0, usual[0].astype(float)), (1, 3)]
        forms += [(1, np.float32(0.5)), (2, np.False_), (4, {"a": 1}), (1, usual[1]), (3, True)]
        position, usual[position] = forms[self.turn]
        self.turn += 1
        return tuple(usual)


@pytest.mark.parametrize("mode", MODES)
def test_steps_of_every_form(make_both, mode):
    assert_in_step(*make_both(Varied, mode=mode))


def test_actions_of_a_wider_type_are_not_rounded(make_both):
    pool, sync = make_both(partial(gymnasium.make, "Pendulum-v1"))
    for each in (pool, sync):
        each.reset(seed=0)
    actions = np.full((5, 1), 1 / 3)
    assert_equivalent(pool.step(actions), sync.step(actions))


@pytest.mark.parametrize(
    ("mode", "observations", "ends_at"),
    [("next_step", [1, 2, 0, 1, 2, 0], [1, 4]), ("same_step", [1, 0, 1, 0, 1, 0], [1, 3, 5])],
)
def test_the_step_of_a_reset_and_the_two_ends(make_pool, mode, observations, ends_at):
    pool = make_pool([lambda: Counter(2, False), lambda: Counter(2, True)], autoreset=mode)
    pool.reset()
    for step, expected in enumerate(observations):
        seen, _, terminated, truncated, infos = pool.step([0, 0])
        over = step in ends_at
        assert seen.tolist() == [expected] * 2
        assert (terminated.tolist(), truncated.tolist()) == ([False, over], [over, False])
        if over and mode == "same_step":
            assert infos["final_obs"].tolist() == [2, 2]


def test_results_are_the_callers_to_keep(make_pool):
    pool = make_pool(Counter, 2)
    first, _ = pool.reset()
    second, rewards, *_ = pool.step([1, 2])
    second += 100
    assert pool.step([3, 4])[0].tolist() == [2, 2]
    pool.close()
    assert (first.tolist(), second.tolist(), rewards.tolist()) == ([0, 0], [101, 101], [1, 2])


@pytest.mark.parametrize(
    "actions",
    [
        [1, 2],
        (1.0, 2.0),
        np.array([1, 2], np.uint8),
        np.array([1, 0, 2])[::2],
        torch.tensor([1, 2]),
        torch.tensor([1.0, 2.0], dtype=torch.bfloat16, requires_grad=True),
        [torch.tensor(1), torch.tensor(2)],
    ],
    ids=repr,
)
def test_actions_as_users_write_them(make_pool, actions):
    pool = make_pool(Counter, 2)
    pool.reset()
    assert pool.step(actions)[1].tolist() == [1, 2]


def test_an_id_finds_an_env_that_this_program_registered(make_pool, monkeypatch):
    spec = gymnasium.envs.registration.EnvSpec("Mine-v0", lambda: Counter(), max_episode_steps=1)
    monkeypatch.setitem(gymnasium.registry, spec.id, spec)
    pool = make_pool(" Mine-v0\n", 2)
    pool.reset()
    assert pool.step([0, 0])[3].all()


def test_a_package_may_register_its_envs_again_in_a_worker(make_pool):
    def make():
        with warnings.catch_warnings(record=True) as caught:
            gymnasium.register("CartPole-v1", Counter)
        env = gymnasium.make("CartPole-v1")
        env.warnings = [str(warning.message) for warning in caught]
        return env

    assert make_pool(make, 1).get_attr("warnings") == ([],)


class Global(Counter):
    observation_space = spaces.Box(0, 1, (3,), np.float64)

    def reset(self, *, seed=None, options=None):
        return np.array([np.random.rand(), random.random(), torch.rand(()).item()]), {}


@pytest.mark.parametrize("workers", [1, 2])
def test_envs_that_draw_from_global_generators_differ_and_repeat(make_pool, workers):
    first, again, unseeded = (
        make_pool(Global, 4, num_workers=workers).reset(seed=seed)[0] for seed in (0, 0, None)
    )
    assert np.array_equal(first, again)
    assert len(np.unique([first, unseeded])) == 24


def test_a_list_of_seeds(make_both):
    pool, sync = make_both(partial(gymnasium.make, "CartPole-v1"), count=3)
    assert_equivalent(pool.reset(seed=np.array([7, 7, 1])), sync.reset(seed=[7, 7, 1]))
    assert pool.np_random_seed == sync.np_random_seed == (7, 7, 1)


def test_attributes_calls_and_rendering(make_both):
    pool, sync = make_both(partial(gymnasium.make, "FrozenLake-v1", render_mode="ansi"), count=2)
    for each in (pool, sync):
        each.reset(seed=0)
        each.set_attr("s", [5, 6])
        each.set_attr("lastaction", 1)
    assert pool.render_mode == "ansi"
    assert pool.get_attr("s") == (5, 6)
    assert pool.render() == sync.render()
    assert pool.call("reset", seed=1) == sync.call("reset", seed=1)
    with pytest.raises(oxcart.EnvError) as caught:
        pool.get_attr("missing")  # Both fail, and the error is that of the quicker.
    assert str(caught.value).startswith(f"env {caught.value.index} raised AttributeError")
    assert pool.get_attr("lastaction") == (None, None)


@pytest.mark.parametrize("lacking", [0, 1])
def test_a_missing_attribute_names_the_env_that_lacks_it(make_pool, lacking):
    class Marked(Counter):
        mark = True

    pool = make_pool([Counter if env == lacking else Marked for env in range(2)], num_workers=2)
    with pytest.raises(oxcart.EnvError, match=f"env {lacking} raised AttributeError"):
        pool.get_attr("mark")


def test_a_step_goes_on_while_the_caller_works(make_pool, tmp_path):
    pool = make_pool(lambda: Gated(tmp_path / "go"), 2)
    pool.reset()
    pool.step_async([1, 2])
    with pytest.raises(oxcart.Timeout, match=r"the envs \[0, 1\] have yet to answer"):
        pool.step_wait(MOMENT)
    (tmp_path / "go").touch()
    assert pool.step_wait()[1].tolist() == [1, 2]


def test_ready_envs_step_on_without_a_slow_one(make_pool, tmp_path):
    pool = make_pool([Counter, lambda: Gated(tmp_path / "go"), Counter], num_workers=3)
    pool.reset()
    pool.step_async([1, 2, 3])
    for step in (1, 2):
        indices, observations, rewards, *_ = pool.step_ready(2)
        assert (indices.tolist(), observations.tolist()) == ([0, 2], [step, step])
        assert rewards.tolist() == ([1, 3] if step == 1 else [5, 4])
        if step == 1:
            pool.step_async([4, 5], torch.tensor([2, 0]))
    (tmp_path / "go").touch()
    indices, observations, rewards, *_ = pool.step_ready()
    assert (indices.tolist(), observations.tolist(), rewards.tolist()) == ([1], [1], [2])


def test_infos_of_ready_envs_have_a_row_for_each(make_pool):
    pool = make_pool(partial(gymnasium.make, "FrozenLake-v1", is_slippery=False), 4)
    pool.reset()
    pool.step_async([0, 0], [3, 1])
    assert pool.step_wait()[4]["prob"].tolist() == [1, 1]


def test_no_result_from_before_a_reset_comes_after_it(make_pool):
    pool = make_pool(Counter, 4)
    pool.reset()
    pool.reset()
    pool.step_async([9] * 4)
    assert pool.reset(options={"start": 10})[0].tolist() == [10] * 4
    with pytest.raises(oxcart.Error, match="call step_async first"):
        pool.step_wait()
    assert pool.step([1] * 4)[0].tolist() == [11] * 4
