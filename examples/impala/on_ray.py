"""The same run, with each role in a Ray actor that Ray replaces if it dies.

Start it as `python -m examples.impala.on_ray`, with the same flags. It uses the cluster at
RAY_ADDRESS, whose nodes must all have this folder, or else starts one on this host.
"""

import os
import secrets

import ray

from .options import Options, parse
from .roles import play, run_cleanly, serve_broker


class Role:
    def play(self, role: str, options: Options, broker: str, rank: int, token: str) -> None:
        os.environ["OXCART_TOKEN"] = token  # A runtime_env would put it on a command line.
        play(role, options, broker, rank)


def main(options: Options) -> None:
    ray.init()
    token = os.environ.setdefault("OXCART_TOKEN", secrets.token_hex())
    broker = serve_broker(options, f"{ray.util.get_node_ip_address()}:0")
    remote = ray.remote(max_restarts=-1, max_task_retries=-1, num_cpus=1)(Role)
    actors, runs = [], []
    for rank, role in enumerate(["learner"] * options.learners + ["actor"] * options.actors):
        gpus = int(role == "learner" and options.device != "cpu")
        actors.append(remote.options(num_gpus=gpus).remote())
        runs.append(actors[-1].play.remote(role, options, broker, rank, token))
    ray.get(runs[: options.learners])


if __name__ == "__main__":
    run_cleanly(main, parse())
