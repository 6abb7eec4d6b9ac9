"""A learner: serves the policy, and trains it on its share of the unrolls with the others.

The oldest is the chief. It hears of every episode, shows the progress, and saves the checkpoints.
"""

import math
import threading
import time
from contextlib import suppress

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


def learn(peer: oxcart.Peer, options: Options, device: torch.device, stop: threading.Event) -> None:
    torch.manual_seed(options.seed)
    agent, progress = Agent(options).to(device), Progress(options, peer.name)
    optimizer = torch.optim.Adam(agent.parameters(), options.learning_rate)
    group = oxcart.Group(peer, "learners")
    accumulator = oxcart.Accumulator(
        group,
        agent,
        optimizer,
        batch_size=options.batch_size,
        extra={"progress": progress},
        clip=MAX_GRADIENT_NORM,
    )
    if checkpoint.load(options, accumulator):
        print(f"{peer.name} resumes at version {accumulator.version}", flush=True)

    peer.define("scores", progress.add_scores)
    share = math.ceil(options.batch_size / options.learners)
    batches = oxcart.Batcher(share, dim=1, capacity=1, device=device)
    peer.collect("unroll", batches, mode="cat")
    if options.layout == "central":
        peer.define("act", agent.act, batch=oxcart.Batching(1024, mode="cat"), device=device)
    else:
        peer.publish("weights", agent.state_dict(), version=accumulator.version)

    saved_at, is_chief = time.monotonic(), False
    while not stop.is_set() and not progress.is_finished():
        samples = 0
        with suppress(oxcart.Timeout):
            batch = batches.get(timeout=PASS_AFTER)
            torch.autograd.backward(loss_of(agent, batch, options))
            scores = batch["score"][~batch["score"].isnan()].tolist()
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
        if options.layout == "local":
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
