"""The run that the stored checkpoints come from."""

from pathlib import Path

import torch

import oxcart

CHECKPOINT = Path(__file__).with_name("checkpoint-1.pt")
LATER_MODEL = Path(__file__).with_name("checkpoint-1-three-steps-later.pt")


class Run:
    def __init__(self, group, seed):
        torch.manual_seed(seed)
        layers = torch.nn.Linear(3, 4, bias=False), torch.nn.BatchNorm1d(4), torch.nn.Linear(4, 1)
        self.model = torch.nn.Sequential(*layers)
        optimizer = torch.optim.AdamW(self.model.parameters(), lr=0.1, amsgrad=True)
        self.scheduler = torch.optim.lr_scheduler.MultiStepLR(optimizer, [2, 5])
        self.accumulator = oxcart.Accumulator(
            group, self.model, optimizer, batch_size=8, clip=1.0, extra={"lr": self.scheduler}
        )

    def train_to(self, version):
        while self.accumulator.version < version:
            data = torch.arange(24.0).add(self.accumulator.version).square().sin().view(8, 3)
            (self.model(data) - data[:, :1]).square().mean().backward()
            if self.accumulator.step(8):
                self.scheduler.step()
