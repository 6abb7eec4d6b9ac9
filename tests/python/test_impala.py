import json
import shutil
import subprocess
import sys
import threading
from functools import partial
from pathlib import Path

import gymnasium
import numpy as np
import pytest
import torch
from support.envs import Counter
from support.waiting import PATIENCE, in_background
from test_placement import free_pair_of_ports

import oxcart

ROOT = Path(__file__).parents[2]
sys.path.append(str(ROOT))
from examples.impala import actor, checkpoint, learner, options  # noqa: E402
from examples.impala.loss import loss_of  # noqa: E402
from examples.impala.networks import Agent  # noqa: E402


def run(*command):
    done = subprocess.run([sys.executable, *command], cwd=ROOT, capture_output=True, text=True)
    return done.returncode, done.stdout + done.stderr


def pictures(size):
    class Picture(Counter):  # Local, so that an env's worker need not import this file and torch.
        observation_space = gymnasium.spaces.Box(0, 255, (size, size, 3), np.uint8)

        def reset(self, **options):
            return self.observation_space.sample(), super().reset(**options)[1]

        def step(self, action):
            return self.observation_space.sample(), *super().step(action)[1:]

    return partial(Picture, last=3)


@pytest.fixture
def parse_for(monkeypatch, tmp_path, cleanup):
    """Gives the options for the env that a function makes."""
    cleanup.callback(torch.set_num_threads, torch.get_num_threads())
    torch.set_num_threads(1)
    torch.manual_seed(0)

    def parse(make, *flags):
        spec = gymnasium.envs.registration.EnvSpec("Own-v0", make, disable_env_checker=True)
        monkeypatch.setitem(gymnasium.registry, spec.id, spec)
        small = "--envs=2", "--unroll=6", "--batch-size=2"
        return options.parse(["--env=Own-v0", f"--folder={tmp_path}", *small, *flags])

    return parse


@pytest.fixture
def train(make_peer):
    """Runs a learner and an actor in this process, until the options' end."""

    def train(settings):
        broker, stop = make_peer("broker"), threading.Event()
        oxcart.Broker(broker)
        address, peers = broker.listen(), [make_peer("actor-0"), make_peer("learner-0")]
        for peer in peers:
            peer.connect(address)
        peers[0].define("stop", stop.set)
        acting = in_background(actor.act, peers[0], settings, 0, stop)
        try:
            learner.learn(peers[1], settings, 0, stop)
        finally:
            stop.set()
            peers[1].close()
            acting.result(PATIENCE)

    return train


@pytest.mark.parametrize("lstm", [[], ["--lstm"]])
@pytest.mark.parametrize("make", [partial(Counter, 3), pictures(10), pictures(40)])
def test_the_learner_sees_what_the_actor_saw(parse_for, make, lstm):
    settings = parse_for(make, *lstm)
    agent = Agent(settings)
    torch.nn.init.normal_(agent.policy.weight)
    with actor.play(agent.act, settings, 0) as rollout:
        first, second = next(rollout), next(rollout)
    assert first["first"][:, 0].tolist() == [True, False, False, False, True, False, False]
    assert first["episode_return"][2].tolist() == first["reward"][:3].sum(0).tolist()

    logits, *_ = agent(second["obs"], second["first"], second["state"][0])
    again = logits[:-1].log_softmax(-1).gather(2, second["action"][..., None])[..., 0]
    torch.testing.assert_close(again, second["log_prob"], atol=1e-4, rtol=1e-4)
    loss_of(agent, second, settings).backward()
    assert all(parameter.grad.any() for parameter in agent.parameters())


@pytest.mark.parametrize("layout", ["central", "local"])
def test_actions_come_from_new_copies_of_the_weights(parse_for, train, monkeypatch, layout):
    seen = {True: [], False: []}  # By whether it trains: each call's weights, and a copy of them.
    forward = Agent.forward

    def spy(agent, *inputs):
        seen[torch.is_grad_enabled()].append((agent.value.bias, agent.value.bias.item()))
        return forward(agent, *inputs)

    monkeypatch.setattr(Agent, "forward", spy)
    train(parse_for(partial(Counter, 3), f"--layout={layout}", "--frames=1200"))
    trained, acting = ({bias.data_ptr() for bias, _ in seen[kind]} for kind in (True, False))
    assert len(trained) == 1 and trained.isdisjoint(acting)
    assert len({value for _, value in seen[False]}) > 1


def test_a_checkpoint_of_the_first_release_resumes(parse_for, train, capsys):
    """8fc6d67 saved it after a step on `pictures(2)`, and then gave these values for a ramp."""
    settings = parse_for(pictures(2), "--frames=60")
    shutil.copy(Path(__file__).parent / "compat/impala-1.pt", settings.folder / checkpoint.NAME)
    weights = checkpoint.read(settings)["model"]
    agent = Agent(settings, weights)
    agent.load_state_dict(weights)
    values = agent(10 * torch.arange(24).view(1, 2, 3, 2, 2), None, None)[1]
    assert values[0].tolist() == pytest.approx([0.0329726, 0.0353827], abs=1e-5)

    train(settings)
    assert "resumes at version 1" in capsys.readouterr().out
    assert checkpoint.read(settings)["version"] == 5


def test_a_checkpoint_of_another_kind_is_refused(club, tmp_path):
    settings = options.parse(["--folder", str(tmp_path)])
    agent = Agent(settings)
    accumulator = oxcart.Accumulator(club.join("alone"), agent, torch.optim.SGD(agent.parameters()))
    assert checkpoint.read(settings) is None
    checkpoint.save(settings, accumulator)
    path = tmp_path / checkpoint.NAME
    whole, state = path.read_bytes(), torch.load(path, weights_only=True)
    for change, message in [({"format": 2}, "has format 2"), ({"env": "Other"}, "is for 'Other'")]:
        torch.save(state | change, path)
        with pytest.raises(ValueError, match=message):
            checkpoint.read(settings)
    path.write_bytes(whole[:1000])
    with pytest.raises(ValueError, match="is no checkpoint"):
        checkpoint.read(settings)


def test_it_runs_on_one_host_and_resumes_under_torchrun(tmp_path):
    flags = "--learners=2", "--record-every=1", "--layout=local", "--lstm", f"--folder={tmp_path}"
    status, output = run("-m", "examples.impala", "--actors=1", "--frames=4000", *flags)
    assert status == 0 and "Done: " in output, output
    assert (tmp_path / "returns.png").read_bytes().startswith(b"\x89PNG")
    saved = torch.load(tmp_path / checkpoint.NAME, weights_only=True)["accumulator"]["version"]

    ranks = "--nproc-per-node=3", "--master-addr=127.0.0.1", f"--master-port={free_pair_of_ports()}"
    status, output = run(
        "-m", "torch.distributed.run", *ranks, "-m", "examples.impala", "--frames=8000", *flags
    )
    assert status == 0 and f"resumes at version {saved}" in output, output
    rows = [line for file in tmp_path.glob("*.jsonl") for line in file.read_text().splitlines()]
    assert max(json.loads(row)["frames"] for row in rows) >= 8000


def test_a_mistake_ends_the_run_with_its_cause(tmp_path):
    status, output = run("-m", "examples.impala", "--env=Pendulum-v1", f"--folder={tmp_path}")
    assert status == 1 and "needs discrete actions" in output and "Traceback" not in output, output


def test_it_survives_kills_and_a_crash_in_a_save():
    status, output = run("tests/trials/elastic.py", "--short")
    assert status == 0 and output.count("  ok  ") == 3, output


@pytest.mark.parametrize("layout", ["central", "local"])
def test_an_actor_with_no_learner_gives_up(make_peer, layout):
    flags = "--patience=0.2", "--dead-after=0.1", "--envs=1", f"--layout={layout}"
    settings = options.parse(list(flags))
    with pytest.raises(oxcart.Timeout, match="no learner has answered"):
        actor.act(make_peer(), settings, 0, threading.Event())
