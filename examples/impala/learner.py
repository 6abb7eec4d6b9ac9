"""A learner: serves the policy, and trains it on its share of the unrolls with the others.

The oldest is the chief. It hears of every episode, shows the progress, and saves the checkpoints.
"""

import math
import threading
import time
from contextlib import suppress
from copy import deepcopy

import torch

import oxcart

from . import checkpoint
from .loss import loss_of
from .networks import Agent
from .options import Options
from .progress import Progress

MAX_GRADIENT_NORM = 1.0
# Seconds without an unroll, after which a learner passes so that the others need not wait for it.
PASS_AFTER = 0.02


def learn(peer: oxcart.Peer, options: Options, local_rank: int, stop: threading.Event) -> None:
    device = _device(options.device, local_rank)
    torch.manual_seed(options.seed)
    saved, progress = checkpoint.read(options), Progress(options, peer.name)
    agent = Agent(options, saved["model"] if saved else ()).to(device)
    optimizer = torch.optim.Adam(agent.parameters(), options.learning_rate, fused=True)
    group = oxcart.Group(peer, "learners")
    accumulator = oxcart.Accumulator(
        group,
        agent,
        optimizer,
        batch_size=options.batch_size,
        extra={"progress": progress},
        clip=MAX_GRADIENT_NORM,
    )
    if saved:
        accumulator.load_state_dict(saved)
        print(f"{peer.name} resumes at version {accumulator.version}", flush=True)

    peer.define("scores", progress.add_scores)
    share = math.ceil(options.batch_size / options.learners)
    batches = oxcart.Batcher(share, dim=1, capacity=1, device=device)
    peer.collect("unroll", batches, mode="cat")
    if options.layout == "central":
        # It acts on a copy, which each step replaces, and never on weights that are being written.
        served, batching = deepcopy(agent), oxcart.Batching(1024, mode="cat")
        peer.define("act", lambda *inputs: served.act(*inputs), batch=batching, device=device)
    else:
        peer.publish("weights", agent.state_dict(), version=accumulator.version)

    if not options.role and not progress.is_finished():
        with suppress(oxcart.Timeout):  # Or a short run could be over before a slow rank joins it.
            group.wait(options.learners, options.patience)

    saved_at, is_chief = time.monotonic(), False
    while not stop.is_set() and not progress.is_finished():
        samples = 0
        with suppress(oxcart.Timeout):
            batch = batches.get(timeout=PASS_AFTER)
            torch.autograd.backward(loss_of(agent, batch, options))
            scores = batch["episode_return"][batch["terminated"] | batch["truncated"]].tolist()
            for member in group.members[:1] if scores else ():
                peer.submit(member, "scores", scores)
            samples = share
        try:
            if not accumulator.step(samples):
                continue
        except oxcart.Timeout as error:  # The broker may yet come back.
            print(f"{peer.name} waits: {error}", flush=True)
            continue

        is_chief = is_chief if stop.is_set() else group.members[:1] == [peer.name]
        progress.add_step(accumulator, agent, len(group.members), is_shown=is_chief)
        optimizer.param_groups[0]["lr"] = options.learning_rate * progress.share_left()
        if options.layout == "central":
            served = deepcopy(agent)
        else:
            peer.publish("weights", agent.state_dict(), version=accumulator.version)
        if is_chief and time.monotonic() - saved_at >= options.save_every:
            checkpoint.save(options, accumulator)
            saved_at = time.monotonic()

    for call in [peer.remote(name, timeout=1).stop.submit() for name in peer.stats()["links"]]:
        call.exception()  # Before leaving, or another would become the chief.
    group.leave()
    if is_chief:
        progress.conclude()
        checkpoint.save(options, accumulator)
        progress.plot()


def _device(name: str, local_rank: int) -> torch.device:
    kind, _, index = name.strip().partition(":")
    if kind == "cpu":
        return torch.device(kind)
    if kind != "cuda" or not torch.cuda.is_available():
        raise ValueError(f"--device is {name!r}, which this host does not have")
    return torch.device(kind, int(index) if index else local_rank % torch.cuda.device_count())
