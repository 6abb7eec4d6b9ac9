"""Advantage actor-critic on CartPole, written against moolib's API. Start one for each peer:

    python -m oxcart.moolib.broker 127.0.0.1:4431
    python -m oxcart.moolib examples/moolib_a2c.py --peers 2

A peer stops once the group's recent episodes reach the goal, and exits with 1 if they never do.
"""

import argparse
import sys
import time
from collections import deque
from statistics import fmean
from typing import TYPE_CHECKING

import gymnasium
import torch
from torch import Tensor, nn

if TYPE_CHECKING:
    from oxcart import moolib
else:
    import moolib

ENVS = 16
UNROLL = 16
DISCOUNT = 0.98
REPORT_EVERY = 25  # Versions.


class Agent(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.policy = nn.Sequential(nn.Linear(4, 64), nn.Tanh(), nn.Linear(64, 2))
        self.value = nn.Sequential(nn.Linear(4, 64), nn.Tanh(), nn.Linear(64, 1))

    @torch.no_grad()
    def act(self, state: Tensor) -> Tensor:
        return torch.multinomial(self.policy(state).softmax(-1), 1).squeeze(-1)

    def loss(self, unroll: dict[str, Tensor]) -> Tensor:
        """Row t has a state and the action taken in it. Row t + 1 has what came of that."""
        values = self.value(unroll["state"]).squeeze(-1)
        returns = [values[-1].detach()]
        for t in range(UNROLL, 0, -1):
            reward = unroll["reward"][t] * (1 - DISCOUNT)  # So that values are at most 1.
            returns.append(reward + DISCOUNT * ~unroll["done"][t] * returns[-1])
        advantages = torch.stack(returns[:0:-1]) - values[:-1]
        weights = (advantages - advantages.mean()).detach() / (advantages.detach().std() + 0.01)
        log_policy = self.policy(unroll["state"][:-1]).log_softmax(-1)
        chosen = log_policy.gather(-1, unroll["action"][:-1, :, None]).squeeze(-1)
        entropy = -(log_policy.exp() * log_policy).sum(-1)
        loss: Tensor = (advantages.square() - chosen * weights - 0.01 * entropy).mean()
        return loss


class Actor:
    """Plays, and cuts what happens into unrolls that overlap by one row."""

    def __init__(self, envs: moolib.EnvPool, agent: Agent) -> None:
        self.recent_returns = deque([0.0], maxlen=32)
        self._envs, self._agent = envs, agent
        self._step = envs.step(0, torch.zeros(ENVS, dtype=torch.int64))
        self._rows = moolib.Batcher(UNROLL + 1)
        self._returns = torch.zeros(ENVS)

    def unroll(self) -> dict[str, Tensor]:
        while self._rows.empty():
            # The next step overwrites these.
            row = {key: tensor.clone() for key, tensor in self._step.result().items()}
            row["action"] = self._agent.act(row["state"])
            self._step = self._envs.step(0, row["action"])
            self._rows.stack(row)
            self._returns += row["reward"]
            self.recent_returns.extend(self._returns[row["done"]].tolist())
            self._returns *= ~row["done"]
        unroll: dict[str, Tensor] = self._rows.get()
        self._rows.stack({key: rows[-1] for key, rows in unroll.items()})
        return unroll


def train(options: argparse.Namespace) -> bool:
    envs = moolib.EnvPool(lambda: gymnasium.make("CartPole-v1"), 1, ENVS, num_batches=1)
    agent = Agent()
    actor = Actor(envs, agent)
    optimizer = torch.optim.Adam(agent.parameters(), lr=5e-3)

    rpc = moolib.Rpc()
    rpc.connect(options.broker)
    group = moolib.Group(rpc, "a2c")
    group.set_timeout(options.timeout)
    accumulator = moolib.Accumulator("agent", agent.parameters(), agent.buffers(), group)
    accumulator.set_virtual_batch_size(options.peers * ENVS)

    has_contributed = False
    report = None
    while True:
        if group.update():
            has_contributed, report = False, None
        accumulator.update()
        if accumulator.wants_state():
            accumulator.set_state({"optimizer": optimizer.state_dict()})
        if accumulator.has_new_state():
            optimizer.load_state_dict(accumulator.state()["optimizer"])

        version, peers = accumulator.model_version(), len(group.members())
        if not accumulator.connected() or peers < options.peers:
            time.sleep(0.05)
        elif accumulator.has_gradients():
            nn.utils.clip_grad_norm_(agent.parameters(), 1.0)
            optimizer.step()
            accumulator.zero_gradients()
            has_contributed = False
            if version % REPORT_EVERY == 0:
                report = group.all_reduce("returns", torch.tensor(fmean(actor.recent_returns)))
        elif report is not None and report.done():
            if report.exception() is None:
                mean_return = float(report.result()) / peers
                print(f"version {version}: {peers} peers, return {mean_return:.0f}", flush=True)
                if mean_return >= options.goal or version >= options.versions:
                    print(f"weights {sum(p.detach().double().sum() for p in agent.parameters())}")
                    say_goodbye(group)
                    return bool(mean_return >= options.goal)
            report = None
        elif accumulator.wants_gradients() and report is None and not has_contributed:
            torch.autograd.backward(agent.loss(actor.unroll()))
            accumulator.reduce_gradients(ENVS)
            has_contributed = True
        else:
            if accumulator.wants_gradients() and report is None:
                accumulator.skip_gradients()
            time.sleep(0.001)


def say_goodbye(group: moolib.Group) -> None:
    """Others may still need this peer to pass the last report on. Some may go without answering."""
    goodbye, deadline = group.all_reduce("goodbye", torch.zeros(())), time.monotonic() + 5
    while not goodbye.done() and time.monotonic() < deadline:
        group.update()
        time.sleep(0.01)


def main() -> None:
    parser = argparse.ArgumentParser(description="Trains on CartPole, as one of a group of peers.")
    parser.add_argument("--broker", default="127.0.0.1:4431", help="its address")
    parser.add_argument("--peers", type=int, default=1, help="how many to wait for")
    parser.add_argument("--goal", type=float, default=200, help="the mean return to stop at")
    parser.add_argument("--versions", type=int, default=2000, help="when to give up")
    parser.add_argument("--timeout", type=float, default=10, help="seconds until a peer is evicted")
    torch.set_num_threads(1)
    sys.exit(0 if train(parser.parse_args()) else 1)


if __name__ == "__main__":
    main()
