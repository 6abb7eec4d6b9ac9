"""Serves a batched policy to C++ cart-pole simulators, and checks that it keeps their poles up."""

import argparse
import subprocess
from pathlib import Path
from typing import TypedDict

import torch

import oxcart

ACTORS = 4
EPISODES = 5  # For each actor.
MOST_STEPS = 200  # As in actor.cc.


class Episode(TypedDict):
    steps: int
    angles: torch.Tensor


def evaluate(program: Path, weights: torch.Tensor) -> list[Episode]:
    """Plays episodes with a linear policy on the position, speed, angle and spin."""
    episodes: list[Episode] = []
    with oxcart.Peer("policy") as peer:

        @peer.define("act", batch=oxcart.Batching(max_size=ACTORS))
        def act(observations: torch.Tensor) -> torch.Tensor:
            return observations @ weights > 0  # Whether to push to the right.

        @peer.define("report")
        def report(episode: Episode) -> None:
            episodes.append(episode)

        address = peer.listen()
        actors = [
            subprocess.Popen([program, address, str(seed), str(EPISODES)]) for seed in range(ACTORS)
        ]
        if any(codes := [actor.wait() for actor in actors]):
            raise SystemExit(f"The actors ended with the codes {codes}.")
        stats = peer.stats()["functions"]["act"]

    assert len(episodes) == ACTORS * EPISODES
    assert stats["calls"] == sum(episode["steps"] for episode in episodes)
    print(
        f"Weights {weights.tolist()}: {stats['calls'] / len(episodes):.0f} steps an episode, "
        f"in batches of {stats['mean_batch_size']:.1f}."
    )
    return episodes


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("actor", type=Path, help="the program built from actor.cc")
    program = parser.parse_args().actor.resolve()

    for episode in evaluate(program, torch.zeros(4)):
        assert episode["steps"] < 15, "a cart that is only ever pushed left must drop its pole"
    for episode in evaluate(program, torch.tensor([0.25, 0.5, 8.0, 2.0])):
        assert episode["angles"].shape == (MOST_STEPS,)
        assert episode["angles"].abs().max() < 0.1
    print("The second policy kept every pole within 0.1 radians of upright.")


if __name__ == "__main__":
    main()
