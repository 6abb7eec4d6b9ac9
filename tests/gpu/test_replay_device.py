"""A Replay with a device."""

import torch

import oxcart


def test_rows_and_priorities_come_from_the_device_and_samples_go_to_it(device):
    replay = oxcart.Replay(4, alpha=1, seed=0, device=device)
    rows = {"x": torch.arange(4.0).to(device), "y": torch.arange(4)}
    replay.add(rows, torch.tensor([0.0, 1.0, 2.0, 0.0]).to(device))
    data, ids, weights = replay.sample(50)
    assert data["x"].device == data["y"].device == weights.device == device
    assert data["x"].tolist() == data["y"].tolist() == ids.tolist()
    assert weights.tolist() == (1 / ids).tolist()
    assert replay.update(ids.to(device), weights - 0.5) == 50
    assert set(replay.sample(50).ids.tolist()) == {1}
