"""Writes the fixtures that are missing. Run it once, with the release that they are to stand for:

PYTHONPATH=build/release/python:tests/python .venv/bin/python -m compat.record
"""

import torch
from support.waiting import in_background

import oxcart
from compat.exchanges import EXCHANGES, PATIENCE
from compat.recording import FOLDER, Recorder
from compat.replay import SAVED_REPLAY, make_replay
from compat.training import CHECKPOINT, LATER_MODEL, Run


def record(name, exchange):
    options = {"transport": "tcp", "timeout": PATIENCE}
    with oxcart.Peer("broker", **options) as host, oxcart.Peer("guest", **options) as guest:
        recorder = Recorder(host.listen())
        prepared = exchange.prepare(host)
        hosting = in_background(exchange.host, prepared)
        guest.connect(recorder.address)
        kept = exchange.guest(guest)  # noqa: F841
        hosting.result()
        recorder.save(name)


def save_checkpoint():
    with oxcart.Peer("broker") as peer, oxcart.Broker(peer), oxcart.Group(peer, "all") as group:
        run = Run(group, seed=0)
        run.train_to(3)
        torch.save(run.accumulator.state_dict(), CHECKPOINT)
        run.train_to(6)
        torch.save(run.model.state_dict(), LATER_MODEL)


if __name__ == "__main__":
    FOLDER.mkdir(exist_ok=True)
    for name, exchange in EXCHANGES.items():
        if not (FOLDER / f"{name}.xz").exists():
            record(name, exchange)
    if not CHECKPOINT.exists():
        save_checkpoint()
    if not SAVED_REPLAY.exists():
        make_replay().save(SAVED_REPLAY)
