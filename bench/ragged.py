"""Measures pad, unpad and collation beside torch's own, on the CPU or a GPU."""

import argparse
from collections.abc import Callable
from functools import partial
from statistics import median

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

import oxcart
from bench.timing import Measure, compare, microseconds, typical_seconds

Work = Callable[[], object]

# Items, the longest, and floats in a row. The last is a batch of 256 MiB.
SIZES = [(8, 32, 16), (256, 128, 16), (64, 512, 256), (256, 256, 1024)]
QUEUED = 10  # On a GPU, operations between synchronisations, as in a model.


def timed(work: Work, device: torch.device) -> Measure:
    if device.type == "cpu":
        return partial(typical_seconds, work)

    def several() -> None:
        for _ in range(QUEUED):
            work()
        torch.cuda.synchronize(device)

    return lambda budget: typical_seconds(several, budget) / QUEUED


def sequences(count: int, longest: int, width: int, device: torch.device) -> list[Tensor]:
    lengths = torch.randint(
        1, longest + 1, (count - 1,), generator=torch.Generator().manual_seed(0)
    )
    return [torch.randn(length, width, device=device) for length in [longest, *lengths.tolist()]]


def against_torch(items: list[Tensor], rounds: int) -> None:
    device, padded = items[0].device, oxcart.pad(items)
    data, lengths, packed = padded.data, padded.lengths, torch.cat(items)
    positions, offsets = (
        torch.arange(data.shape[1], device=device),
        torch.zeros(len(items) + 1).long(),
    )
    offsets[1:] = lengths.cumsum(0)
    on_device, offsets, spare = lengths.to(device), offsets.to(device), torch.empty_like(data)

    def mask() -> Tensor:
        return positions < torch.tensor([len(item) for item in items], device=device)[:, None]

    def by_nested() -> Tensor:
        return torch.nested.as_nested_tensor(items, layout=torch.jagged).to_padded_tensor(0.0)

    def from_nested() -> Tensor:
        starts = torch.zeros_like(on_device)
        view = torch.nested.narrow(data, 1, starts, on_device, layout=torch.jagged)
        return view.contiguous().values()

    assert data.equal(pad_sequence(items, batch_first=True)) and data.equal(by_nested())
    assert padded.mask.equal(mask())
    assert packed.equal(padded.unpad("packed")) and packed.equal(from_nested())

    # A plain copy of as many bytes as the operation reads and writes together.
    flat, moved = data.view(-1), (data.numel() + packed.numel()) // 2
    pads: dict[str, Work] = {
        "copy": lambda: spare.view(-1)[:moved].copy_(flat[:moved]),
        "pad_sequence": lambda: (pad_sequence(items, batch_first=True), mask()),
        "torch.nested": lambda: (by_nested(), mask()),
        "oxcart": lambda: oxcart.pad(items),
    }
    unpads: dict[str, Work] = {
        "copy": lambda: spare.view(-1)[: packed.numel()].copy_(packed.view(-1)),
        "mask indexing": lambda: data[positions < on_device[:, None]],
        "torch.nested": from_nested,
        "oxcart": lambda: oxcart.unpad(data, lengths, layout="packed"),
    }
    for name, works, rival in ("pad", pads, "pad_sequence"), ("unpad", unpads, "mask indexing"):
        base = "copy" if device.type == "cuda" else rival
        works[base] = works.pop(base)
        title = f"{name}: {tuple(data.shape)} floats, {data.nbytes / 2**20:.2f} MiB"
        systems = {system: timed(work, device) for system, work in works.items()}
        compare(title, microseconds, systems, rounds, budget=0.02)


def growth(rounds: int, device: torch.device) -> None:
    """The dense sizes are past the CPU's caches and malloc's, so that those do not skew it."""

    def round_trip(count: int, longest: int, gradients: bool = False) -> Work:
        items = [item.requires_grad_(gradients) for item in sequences(count, longest, 64, device)]
        if gradients:
            return lambda: torch.autograd.grad(torch.cat(oxcart.pad(items).unpad()).sum(), items)
        return lambda: oxcart.pad(items).unpad("packed")

    def sparse(entries: int, extent: int) -> Work:
        indices, values = torch.randint(extent, (3, entries)), torch.ones(entries)
        shapes = [(extent + extra, extent, extent) for extra in range(16)]
        samples = [
            torch.sparse_coo_tensor(indices, values, s, check_invariants=True) for s in shapes
        ]
        return partial(oxcart.PadCollate(), samples)

    cases: dict[str, Callable[[int], Work]] = {
        "items": lambda scale: round_trip(2048 * scale, 256),
        "length": lambda scale: round_trip(2048, 256 * scale),
        "items, with gradients": lambda scale: round_trip(2048 * scale, 4, gradients=True),
        "sparse entries": lambda scale: sparse(100_000 * scale, 1000),
        "sparse extent": lambda scale: sparse(100_000, 1000 * scale),
    }
    print("\ntime for ten times the")
    for name, make in cases.items():
        small, large = timed(make(1), device), timed(make(10), device)
        print(f"  {name:24}{median(large(0) / small(0) for _ in range(rounds)):6.1f} x", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.ragged", description=__doc__)
    parser.add_argument("--device", type=torch.device, default="cpu")
    parser.add_argument("--quick", action="store_true", help="only see that it runs")
    args = parser.parse_args()
    torch.set_num_threads(1)
    sizes = SIZES[:1] if args.quick else SIZES if args.device.type == "cuda" else SIZES[:3]
    for size in sizes:
        against_torch(sequences(*size, args.device), 1 if args.quick else 20)
    if not args.quick:
        growth(3, args.device)


if __name__ == "__main__":
    main()
