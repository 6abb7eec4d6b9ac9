import json
import subprocess
import sys
import threading
from pathlib import Path

import gymnasium
import numpy as np
import pytest
import torch
from support.envs import Counter
from test_placement import free_pair_of_ports

import oxcart

ROOT = Path(__file__).parents[2]
sys.path.append(str(ROOT))
from examples.impala import actor, checkpoint, options  # noqa: E402
from examples.impala.loss import loss_of  # noqa: E402
from examples.impala.networks import Agent  # noqa: E402
from examples.impala.vtrace import vtrace  # noqa: E402


def run(*command):
    done = subprocess.run([sys.executable, *command], cwd=ROOT, capture_output=True, text=True)
    return done.returncode, done.stdout + done.stderr


@pytest.mark.parametrize(("max_rho", "max_c"), [(1, 1), (2, 0.5)])
def test_vtrace_is_the_papers_sum(max_rho, max_c):
    luck, steps = torch.Generator().manual_seed(0), 9
    ratios, rewards, draws = 3 * torch.rand(3, steps, 5, generator=luck, dtype=torch.float64)
    values = torch.randn(steps + 1, 5, generator=luck, dtype=torch.float64)
    discounts = 0.9 * (draws > 0.5).double()
    rhos, cs = ratios.clamp(max=max_rho), ratios.clamp(max=max_c)

    expected = values.clone()
    for s in range(steps):
        for t in range(s, steps):
            delta = rhos[t] * (rewards[t] + discounts[t] * values[t + 1] - values[t])
            expected[s] += discounts[s:t].prod(0) * cs[s:t].prod(0) * delta
    targets, advantages = vtrace(ratios, rewards, discounts, values, max_rho, max_c)
    torch.testing.assert_close(targets, expected[:-1])
    torch.testing.assert_close(
        advantages, rhos * (rewards + discounts * expected[1:] - values[:-1])
    )


class Picture(Counter):
    def __init__(self, size):
        super().__init__(last=3)
        self.observation_space = gymnasium.spaces.Box(0, 255, (size, size, 3), np.uint8)

    def reset(self, **options):
        return self.observation_space.sample(), super().reset(**options)[1]

    def step(self, action):
        return self.observation_space.sample(), *super().step(action)[1:]


@pytest.mark.parametrize("lstm", [[], ["--lstm"]])
@pytest.mark.parametrize("make", [lambda: Counter(3), lambda: Picture(10), lambda: Picture(40)])
def test_the_learner_sees_what_the_actor_saw(monkeypatch, make_pool, make, lstm):
    spec = gymnasium.envs.registration.EnvSpec("Own-v0", make, disable_env_checker=True)
    monkeypatch.setitem(gymnasium.registry, spec.id, spec)
    settings = options.parse(["--env=Own-v0", "--envs=2", "--unroll=6", *lstm])
    agent = Agent(settings)
    torch.nn.init.normal_(agent.policy.weight)
    pool = make_pool(lambda: actor.make_env("Own-v0"), 2)
    unrolls = actor.play(pool, agent.act, settings, 0)
    first, second = next(unrolls), next(unrolls)
    assert first["is_first"][:, 0].tolist() == [True, False, False, False, True, False, False]
    assert first["score"][2].tolist() == first["reward"][:3].sum(0).tolist()

    logits, *_ = agent(second["obs"], second["is_first"], second["memory"][0])
    again = logits[:-1].log_softmax(-1).gather(2, second["action"][..., None])[..., 0]
    torch.testing.assert_close(again, second["log_prob"], atol=1e-4, rtol=1e-4)
    loss_of(agent, second, settings).backward()
    assert all(parameter.grad.any() for parameter in agent.parameters())


def test_a_checkpoint_of_another_kind_is_refused(club, tmp_path):
    settings = options.parse(["--folder", str(tmp_path)])
    agent = Agent(settings)
    accumulator = oxcart.Accumulator(club.join("alone"), agent, torch.optim.SGD(agent.parameters()))
    assert not checkpoint.load(settings, accumulator)
    checkpoint.save(settings, accumulator)
    path = tmp_path / checkpoint.NAME
    whole, state = path.read_bytes(), torch.load(path, weights_only=True)
    for change, message in [({"format": 2}, "has format 2"), ({"env": "Other"}, "is for 'Other'")]:
        torch.save(state | change, path)
        with pytest.raises(ValueError, match=message):
            checkpoint.load(settings, accumulator)
    path.write_bytes(whole[:1000])
    with pytest.raises(ValueError, match="is no checkpoint"):
        checkpoint.load(settings, accumulator)


def test_it_runs_on_one_host_and_resumes_under_torchrun(tmp_path):
    flags = "--learners=2", "--record-every=1", "--layout=local", "--lstm", f"--folder={tmp_path}"
    status, output = run("-m", "examples.impala", "--actors=1", "--frames=20000", *flags)
    assert status == 0 and "Done: " in output, output
    assert (tmp_path / "returns.png").read_bytes().startswith(b"\x89PNG")
    saved = torch.load(tmp_path / checkpoint.NAME, weights_only=True)["accumulator"]["version"]

    ranks = "--nproc-per-node=3", "--master-addr=127.0.0.1", f"--master-port={free_pair_of_ports()}"
    status, output = run(
        "-m", "torch.distributed.run", *ranks, "-m", "examples.impala", "--frames=40000", *flags
    )
    assert status == 0 and f"resumes at version {saved}" in output, output
    rows = [line for file in tmp_path.glob("*.jsonl") for line in file.read_text().splitlines()]
    assert max(json.loads(row)["frames"] for row in rows) >= 40_000


def test_a_mistake_ends_the_run_with_its_cause(tmp_path):
    status, output = run("-m", "examples.impala", "--env=Pendulum-v1", f"--folder={tmp_path}")
    assert status == 1 and "needs discrete actions" in output and "Traceback" not in output, output


def test_it_survives_kills_and_a_crash_in_a_save():
    status, output = run("tests/trials/elastic.py", "--short")
    assert status == 0 and output.count("  ok  ") == 3, output


def test_an_actor_with_no_learner_gives_up(make_peer):
    settings = options.parse(["--patience=0.5", "--dead-after=0.1", "--envs=1"])
    with pytest.raises(oxcart.Timeout, match="no learner has answered"):
        actor.act(make_peer(), settings, 0, threading.Event())
