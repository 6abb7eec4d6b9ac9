"""Gives this process its role or, with no launcher, starts a whole run on this host."""

import multiprocessing
import signal
import sys
from multiprocessing.connection import wait

import oxcart

from .envs import make_env
from .options import Options, parse
from .roles import play, run_cleanly, serve_broker


def main(options: Options) -> None:
    make_env(options.env).close()  # Says once what is wrong with it, before every worker does.
    place = oxcart.placement()
    if options.role:
        return play(options.role, options, place.broker, None)
    if place.world_size == 1:
        return run_here(options)
    if place.world_size <= options.learners:
        raise ValueError(
            f"{place.world_size} ranks leave no actor beside {options.learners} learners"
        )
    if place.serves_broker:
        serve_broker(options, place.serves_broker)
    role = "learner" if place.rank < options.learners else "actor"
    return play(role, options, place.broker, place.rank, place.local_rank)


def run_here(options: Options) -> None:
    """It goes on for as long as it has a learner and an actor."""
    context = multiprocessing.get_context("forkserver")
    # Torch imports `_dynamo` for the first optimizer, which takes seconds.
    context.set_forkserver_preload([f"{__package__}.learner", "torch._dynamo"])
    broker = serve_broker(options, "127.0.0.1:0")
    roles = ["learner"] * options.learners + ["actor"] * options.actors
    processes = [
        context.Process(target=run_cleanly, args=(play, role, options, broker, rank, rank))
        for rank, role in enumerate(roles)
    ]
    learners, actors = processes[: options.learners], processes[options.learners :]
    try:
        for process in processes:
            process.start()
        while any(p.is_alive() for p in learners) and not all(p.exitcode for p in actors):
            wait([p.sentinel for p in processes if p.is_alive()], timeout=1)
        if not any(p.exitcode == 0 for p in learners):
            sys.exit("impala: the run has lost all its learners, or all its actors")
    finally:
        for process in processes:
            if process.is_alive():
                process.kill()


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(128 + signal.SIGTERM))
    run_cleanly(main, parse())
