"""Writes the fixtures that are missing. Run it once, on the code that is about to be released:

PYTHONPATH=tests/python .venv/bin/python -m compat.record
"""

import torch
from support.waiting import in_background

import oxcart
from compat.exchanges import PATIENCE
from compat.feature_exchanges import RECORDED
from compat.recording import Recorder, path_of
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
    for name, exchange in RECORDED.items():
        if not path_of(name).exists():
            record(name, exchange)
    if not CHECKPOINT.exists():
        save_checkpoint()
    if not SAVED_REPLAY.exists():
        make_replay().save(SAVED_REPLAY)
