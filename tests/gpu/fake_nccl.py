"""`ProcessGroupNCCL` as torch 2.16 has it, for members in one process on the fake GPUs."""

import os
import secrets
import types

import torch
import torch.distributed as dist

made = []
_parts = {}  # By the group's id and the reduction's number, and then by rank.


class ProcessGroupNCCL:
    Options = types.SimpleNamespace
    is_stuck = False  # Then no work completes, as when a member has died in the middle.

    def __init__(self, store, rank, size, options, device_id=None):
        self.rank, self.size, self.options = rank, size, options
        self.device = device_id or torch.device("cuda", rank % torch.cuda.device_count())
        self.environment = dict(os.environ)
        self.error, self.is_aborted, self.started = "SUCCESS", False, 0
        if rank == 0:
            store.set("id", secrets.token_bytes(8))
        self._id = store.get("id")
        store.set(f"gpu/{rank}", str(self.device).encode())
        if len({store.get(f"gpu/{other}") for other in range(size)}) < size:
            raise RuntimeError("Duplicate GPU detected")
        made.append(self)

    def allreduce(self, tensors, options):
        [tensor] = tensors
        if tensor.device != self.device:
            raise RuntimeError(f"Expected tensor on {self.device} but found on {tensor.device}")
        assert options.reduceOp == dist.ReduceOp.SUM
        parts = _parts.setdefault((self._id, self.started), {})
        parts[self.rank] = tensor.cpu()
        self.started += 1
        return types.SimpleNamespace(
            is_completed=lambda: len(parts) == self.size and not self.is_stuck,
            wait=lambda: tensor.copy_(sum(parts[rank] for rank in range(self.size))),
        )

    def get_error(self):
        return types.SimpleNamespace(name=self.error)

    def abort(self):
        self.is_aborted = True


def install():
    dist.ProcessGroupNCCL = ProcessGroupNCCL
