"""Measures how much of the time a saturated worker keeps its device computing."""

import argparse
import time
from collections import deque

import torch
from torch import Tensor, nn

import oxcart

BATCH = 256
IN_FLIGHT = 4 * BATCH


class Server:
    def __init__(self, device: str, width: int) -> None:
        self.device = torch.device(device)
        layers = [layer for _ in range(12) for layer in (nn.Linear(width, width), nn.ReLU())]
        self.model = nn.Sequential(*layers, nn.Linear(width, 16)).to(device).requires_grad_(False)
        self.example = torch.randn(BATCH, width, device=device)
        batching = oxcart.Batching(BATCH, max_wait=0.05, device=device)
        oxcart.current_peer().define("model", self.model, batch=batching)

    def seconds_per_batch(self, repeats: int) -> float:
        """Of the model alone, with its input on the device already."""
        start = time.perf_counter()
        outputs = [self.model(self.example) for _ in range(repeats)]
        outputs[-1].cpu()  # Waits for the device.
        return (time.perf_counter() - start) / repeats

    def check(self, row: Tensor, answer: Tensor) -> None:
        torch.testing.assert_close(self.model(row.to(self.device)).cpu(), answer, atol=1e-3, rtol=0)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.busy_worker", description=__doc__)
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--quick", action="store_true", help="only see that it runs")
    args = parser.parse_args()
    width, batches = (64, 8) if args.quick else (4096, 1000)
    row = torch.randn(width)

    with oxcart.spawn(Server, args=(args.device, width)) as server:
        server.seconds_per_batch(5)
        alone = server.seconds_per_batch(batches // 4)
        pending = deque(server.model.submit(row) for _ in range(IN_FLIGHT))
        pending[0].result()
        start = time.perf_counter()
        for _ in range(batches * BATCH):
            pending.popleft().result()
            pending.append(server.model.submit(row))
        served = (time.perf_counter() - start) / batches
        server.check(row, pending[-1].result())
    print(f"\nsaturated worker on {args.device}: batches of {BATCH} rows of {row.nbytes} bytes")
    print(f"  {alone * 1e3:.2f} ms alone, {served * 1e3:.2f} ms served: {alone / served:.0%} busy")


if __name__ == "__main__":
    main()
