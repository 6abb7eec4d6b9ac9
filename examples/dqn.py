"""A prioritized DQN. Actor processes fill a replay, which the learner serves and trains from."""

import argparse
import copy
import importlib
import math
import os
from collections import deque
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import Any

import gymnasium
import torch
from torch import Tensor, nn

import oxcart

ENVS, LENGTH, WINDOW, BATCH, WIDTH, GAMMA, LEARNING_RATE = 16, 32, 3, 128, 128, 0.99, 5e-4
EXPLORE_FOR, TARGET_EVERY, PUBLISH_EVERY = 2000, 100, 10  # In updates.
PATIENCE = 120  # The seconds that the learner waits for experience, and an actor for its envs.


def make_env(name: str) -> Any:
    if name.startswith("MinAtar/") and name not in gymnasium.registry:
        importlib.import_module("minatar.gym").register_envs()
    return gymnasium.wrappers.FlattenObservation(gymnasium.make(name))


class Network(nn.Sequential):
    def __init__(self, name: str) -> None:
        with make_env(name) as env:
            seen, actions = env.observation_space, env.action_space
        if not isinstance(actions, gymnasium.spaces.Discrete) or actions.start != 0:
            raise SystemExit(f"{name} needs discrete actions from 0, but has {actions}.")
        super().__init__()
        for inputs in (seen.shape[0], WIDTH):
            self.extend([nn.Linear(inputs, WIDTH), nn.LayerNorm(WIDTH), nn.ReLU()])
        self.append(nn.Linear(WIDTH, int(actions.n)))


class Actor:
    def pid(self) -> int:
        return os.getpid()

    def run(self, address: str, env: str, seed: int) -> None:
        peer, model = oxcart.current_peer(), Network(env)
        peer.connect(address)
        learner, weights = peer.remote("learner"), peer.subscribe("learner", "weights")

        def policy(obs: Tensor) -> Tensor:
            values = model(obs.float())
            explores = torch.rand(len(obs)) < epsilon
            return torch.where(explores[:, None], torch.rand_like(values), values).argmax(1)

        make = partial(make_env, env)
        with oxcart.Rollout(
            make, ENVS, policy, length=LENGTH, num_workers=1, seed=seed, step_timeout=PATIENCE
        ) as rollout:
            while True:
                updates = weights.load_into(model, timeout=PATIENCE) or 0
                epsilon = max(0.01, 1 - updates / EXPLORE_FOR)
                unroll = next(rollout)
                learner.add(unroll)  # It waits while the actors are ahead of the learner.
                ended = unroll["terminated"] | unroll["truncated"]
                learner.report(unroll["episode_return"][ended].tolist())


def errors(model: Network, target: Network, batch: dict[str, Tensor]) -> Tensor:
    """Of double Q-learning, over each window or as much of it as is in its first episode."""
    obs, counts = batch["obs"].float(), batch["valid"].cumprod(0)
    with torch.no_grad():
        steps = counts.sum(0)
        last = obs[steps, torch.arange(len(steps))]
        future = target(last).gather(1, model(last).argmax(1, keepdim=True))[:, 0]
        future[(batch["terminated"] * counts).any(0)] = 0
        goal = GAMMA ** torch.arange(WINDOW) @ (batch["reward"] * counts) + GAMMA**steps * future
    return torch.sub(model(obs[0]).gather(1, batch["action"][0, :, None].long())[:, 0], goal)


def draw(replay: oxcart.Replay, runs: list[oxcart.Future]) -> oxcart.Sample:
    """Waits for a batch, as long as there is an actor to add to the replay."""
    for _ in range(PATIENCE):
        for run in [run for run in runs if run.done()]:
            runs.remove(run)
            print(f"An actor is lost, which leaves {len(runs)}: {run.exception()}", flush=True)
        if not runs:
            raise SystemExit("There is no actor.")
        with suppress(oxcart.Timeout):
            return replay.sample(BATCH, beta=0.5, timeout=1)
    raise SystemExit(f"The actors have added too little for {PATIENCE} s.")


def train(
    env: str, actors: int, seed: int, updates: int, goal: float, every: int, folder: Path | None
) -> None:
    if min(actors, updates, every) < 1:
        raise SystemExit("--actors, --updates and --every must be at least 1.")
    torch.manual_seed(seed)
    model = Network(env)
    target = copy.deepcopy(model)
    optimizer = torch.optim.Adam(model.parameters(), LEARNING_RATE, fused=True)
    parts: dict[str, Any] = {"model": model, "target": target, "optimizer": optimizer}
    replay = oxcart.Replay(
        200_000, window=WINDOW, alpha=0.6, min_size=1000, samples_per_insert=4, seed=seed
    )
    done, returns = 0, deque[float](maxlen=100)
    if folder and (folder / "learner.pt").exists():
        state = torch.load(folder / "learner.pt")
        if state["env"] != env:
            raise SystemExit(f"{folder} is for {state['env']}, not {env}.")
        for name, part in parts.items():
            part.load_state_dict(state[name])
        done, replay = state["updates"], oxcart.Replay.load(folder / "replay.oxcart")
        print(f"Resuming after {done} updates, with {len(replay)} items.", flush=True)

    with oxcart.Peer("learner") as peer, ExitStack() as stack:
        peer.expose(replay)
        peer.define("report", lambda new: returns.extend(new))
        # `publish` copies, and runs only between the optimizer's steps, on their thread.
        peer.publish("weights", model.state_dict(), version=done)
        address, runs = peer.listen(), []
        for index in range(actors):
            actor = stack.enter_context(oxcart.spawn(Actor, timeout=math.inf))
            print(f"An actor runs in process {actor.pid()}.", flush=True)
            runs.append(actor.run.submit(address, env, done + (seed * actors + index) * ENVS))

        while done < updates:
            sample = draw(replay, runs)
            error = errors(model, target, sample.data)
            loss = nn.functional.huber_loss(error, torch.zeros_like(error), reduction="none")
            optimizer.zero_grad()
            (sample.weights * loss).mean().backward()
            optimizer.step()
            replay.update(sample.ids, error.abs() + 0.01)
            done += 1
            if done % PUBLISH_EVERY == 0:
                peer.publish("weights", model.state_dict(), version=done)
            if done % TARGET_EVERY == 0:
                target.load_state_dict(model.state_dict())
            if done % every == 0 or done == updates:
                if folder:  # The replay goes first, so that learner.pt never lacks one.
                    folder.mkdir(parents=True, exist_ok=True)
                    replay.save(folder / "replay.oxcart")
                    state = {name: part.state_dict() for name, part in parts.items()}
                    torch.save({"env": env, "updates": done, **state}, folder / "learner.partial")
                    (folder / "learner.partial").replace(folder / "learner.pt")
                recent, items = list(returns), replay.stats()["inserted"]
                mean = fmean(recent or [math.nan])
                print(f"{done} updates, {items} items, mean return {mean:.1f}", flush=True)
                if len(recent) == returns.maxlen and mean >= goal:
                    break


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--env", default="CartPole-v1", help="or, say, MinAtar/Breakout-v1")
    parser.add_argument("--actors", type=int, default=2)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--updates", type=int, default=30_000, help="stop after so many in all")
    parser.add_argument("--goal", type=float, default=475, help="or at this mean return")
    parser.add_argument("--every", type=int, default=500, help="updates between reports and saves")
    parser.add_argument("--folder", type=Path, help="where to save, and to resume from")
    torch.set_num_threads(1)
    train(**vars(parser.parse_args()))
