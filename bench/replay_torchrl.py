"""TorchRL's side of bench.replay, which runs in the environment that `make rivals` gives it.

For each line of input, which is a budget, it prints the seconds of one draw.
"""

import logging
import sys

import torch
from tensordict import TensorDict
from torchrl import data

from bench.replay_rows import ALPHA, DRAWS, PRIORITIES, make_rows
from bench.timing import typical_seconds


def main(workload: str, count: int) -> None:
    logging.disable(logging.INFO)  # TorchRL logs to the output that carries the figures.
    torch.set_num_threads(1)
    is_uniform, priorities = workload == "frames", torch.from_numpy(PRIORITIES)
    sampler = None if is_uniform else data.PrioritizedSampler(count, ALPHA, beta=1.0)
    storage = data.LazyTensorStorage(count)
    buffer = data.ReplayBuffer(storage=storage, sampler=sampler, batch_size=DRAWS[workload])
    buffer.extend(TensorDict(make_rows(workload, count), [count]))

    def work() -> None:
        if is_uniform:
            buffer.sample()
        else:
            buffer.update_priority(buffer.sample(return_info=True)[1]["index"], priorities)

    for line in sys.stdin:
        print(typical_seconds(work, float(line)), flush=True)


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]))
