"""The learner: serves the policy in batches, and trains it on the unrolls that it collects."""

import math
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import torch

import oxcart
from oxcart._demo.actor import ENVS, Actor
from oxcart._demo.agent import Agent
from oxcart._demo.progress import Progress

ACTORS = 4


def train(progress: Progress, seed: int, address: str) -> None:
    torch.manual_seed(seed)
    torch.set_num_threads(1)  # The model is tiny, and the actors need the cores.
    unrolls = oxcart.Batcher(ENVS, dim=1, capacity=1)

    with oxcart.Peer("learner") as peer, ExitStack() as actors:
        address = peer.listen(address)
        print(f"To watch the learner, run: oxcart top {address}", flush=True)

        def spawn(_: int) -> oxcart.Remote:
            return actors.enter_context(oxcart.spawn(Actor, timeout=math.inf))

        with ThreadPoolExecutor() as pool:
            remotes = pool.map(spawn, range(ACTORS))
            agent = Agent()  # Meanwhile, since torch takes seconds over its first optimizer.
        peer.define("act", agent.act, batch=oxcart.Batching(ACTORS * ENVS, mode="cat"))
        peer.collect("unroll", unrolls, mode="cat")
        runs = [actor.run.submit(address, seed * ACTORS + i) for i, actor in enumerate(remotes)]
        for run in runs:  # Closing an actor fails its run, which is not worth a log line.
            run.add_done_callback(oxcart.Future.exception)

        while not any(run.done() for run in runs):
            try:
                batch = unrolls.get(timeout=0.1)
            except oxcart.Timeout:
                continue
            agent.learn(batch)
            progress.add(batch, peer.stats())
            if progress.is_over():
                return
        next(run for run in runs if run.done()).result()  # Raises why that actor has stopped.
