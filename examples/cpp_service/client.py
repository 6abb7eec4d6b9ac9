"""Exports a model, starts the C++ service on it, and checks the service's answers."""

import argparse
import subprocess
import sys
import tempfile
from pathlib import Path

import torch

import oxcart

FEATURES = 16
LABELS = ["ant", "bee", "cat", "dog"]


def export(model: torch.nn.Module, path: Path) -> None:
    any_batch_size = ({0: torch.export.Dim("batch", min=1)},)
    program = torch.export.export(model, (torch.zeros(2, FEATURES),), dynamic_shapes=any_batch_size)
    torch._inductor.aoti_compile_and_package(program, package_path=str(path))


def check(model: torch.nn.Module, address: str) -> None:
    rows = torch.randn(500, FEATURES)
    logits = model(rows)
    with oxcart.Peer() as peer:
        peer.define("label", lambda index: LABELS[index])
        peer.connect(address)
        service = peer.remote("service")

        futures = [service.predict.submit(row) for row in rows]
        torch.testing.assert_close(torch.stack([f.result()["logits"] for f in futures]), logits)
        print(f"The service's logits for {len(rows)} calls are the model's own.")

        futures = [service.classify.submit(features=row) for row in rows]
        assert [f.result() for f in futures] == [LABELS[best] for best in logits.argmax(-1)]
        print("So are its labels, for which it called back into Python.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("service", type=Path, help="the program built from service.cc")
    program = parser.parse_args().service.resolve()

    torch.manual_seed(0)
    layers = torch.nn.Linear(FEATURES, 64), torch.nn.ReLU(), torch.nn.Linear(64, len(LABELS))
    model = torch.nn.Sequential(*layers).requires_grad_(False)
    with tempfile.TemporaryDirectory() as folder:
        export(model, path := Path(folder, "model.pt2"))
        pipe = subprocess.PIPE
        with subprocess.Popen([program, path], stdin=pipe, stdout=pipe, text=True) as service:
            assert service.stdout
            if address := service.stdout.readline():
                check(model, address)
    sys.exit(service.returncode)


if __name__ == "__main__":
    main()
