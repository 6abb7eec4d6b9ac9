"""Saving and loading a Replay."""

import hashlib
import os
import random
import resource
import signal
import struct
from contextlib import suppress

import numpy as np
import pytest
from compat.replay import SAVED_REPLAY, make_replay
from support.compare import assert_same
from support.replays import held, numbered, numbers_in
from support.waiting import PATIENCE, in_background

from oxcart import EncodeError, Replay, Timeout

SAVED = SAVED_REPLAY.read_bytes()
HEADER_END = 16 + struct.unpack_from("<I", SAVED, 12)[0]


@pytest.fixture
def path(tmp_path):
    return tmp_path / "replay.oxcart"


def with_checksums(data):
    data = data[:HEADER_END] + hashlib.sha256(data[:HEADER_END]).digest() + data[HEADER_END + 32 :]
    return data[:-32] + hashlib.sha256(data[:-32]).digest()


def test_the_stored_file_gives_the_replay_that_it_was_saved_from():
    loaded, original = Replay.load(SAVED_REPLAY), make_replay()
    assert loaded.stats() == original.stats()
    for replay in loaded, original:
        assert replay.update([0, 4, 5, 11], 3) == 2
    assert_same(loaded.sample(500), original.sample(500))
    with pytest.raises(Timeout, match="samples_per_insert is 50"):
        loaded.sample(1, timeout=0)


def test_a_file_is_as_the_manual_says(path):
    make_replay().save(path)
    data = path.read_bytes()
    assert data == SAVED == with_checksums(data)
    assert struct.unpack_from("<8sI", data) == (b"OXREPLAY", 1)
    assert struct.unpack_from("<3q2dq", data, 16) == (12, 2, 2, 1.0, 50.0, 3)
    *counters, _, highest = struct.unpack_from("<6qQd", data, 64)
    assert (counters, highest) == ([6, 9, 5, 2, 1, 0], 8.0)
    record = np.dtype(
        [("mass", "f8", 2), ("obs", "u1", 8), ("reward", "f8", 3), ("valid", "?", 3), ("h", "u2")]
    )
    records = np.frombuffer(data[HEADER_END + 32 : -32], record)
    assert_same(records["mass"].copy(), np.array([[1, -0.0], [0, 8], [1, -0.0], [2, 4]]))
    assert records["reward"][:, 0].tolist() == [100, 101, 200, 201]


@pytest.mark.parametrize("rows", [0, 5, 40_000])
def test_a_loaded_replay_goes_on_as_the_saved_one_does(path, rows):
    saved = Replay(30_000, alpha=0.6)
    saved.add(numbered(0, rows, 20), np.arange(rows) % 7)
    saved.save(path)
    loaded = Replay.load(str(path))
    assert loaded.stats() == saved.stats()
    for replay in saved, loaded:
        replay.add(numbered(rows, 9, 20))
    assert_same(loaded.sample(1000), saved.sample(1000))
    assert os.listdir(path.parent) == [path.name]


def test_ids_that_a_served_replay_gave_are_good_after_loading(server, remote, path):
    replay = Replay(3)
    replay.add(numbered(0, 3))
    server.expose(replay)
    replay.save(path)
    assert Replay.load(path).update(remote.sample(4).ids, 1) == 4


def test_a_save_holds_the_rows_of_one_moment_while_callers_go_on(server, remote, path):
    replay = Replay(64, seed=0)
    replay.add(numbered(0, 64, 20_000))
    server.expose(replay)
    end = 64
    for add in replay.add, remote.add:
        saving = in_background(replay.save, path)
        while not saving.done():
            add(numbered(end, 40, 20_000))
            end += 40
        saving.result(PATIENCE)
        loaded = Replay.load(path)
        sample, last = loaded.sample(200), loaded.stats()["inserted"]
        first_id = sample.ids[0] - numbers_in(sample)[0]
        assert_same(numbers_in(sample), sample.ids - first_id)
        assert last - 64 <= sample.data["number"].min() <= sample.data["number"].max() < last


def save_past_the_limit(parent, path, is_fatal):
    signal.signal(signal.SIGXFSZ, signal.SIG_DFL if is_fatal else signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))
    replay = Replay(100)
    replay.add(numbered(0, 100, 10_000))
    with pytest.raises(OSError, match=f"cannot save the replay to '{path}': File too large"):
        replay.save(path)
    replay.add(numbered(100, 100, 10_000), timeout=0)  # The save has let go of its rows.
    return os.listdir(path.parent)


@pytest.mark.parametrize("is_fatal", [False, True])
def test_a_save_that_fails_or_dies_leaves_the_old_file(start_child, path, is_fatal):
    path.write_bytes(SAVED)
    child = start_child(save_past_the_limit, path, is_fatal)
    if is_fatal:
        with pytest.raises(EOFError):
            child.receive()
        assert len(list(path.parent.glob("replay.oxcart.*.partial"))) == 1
    else:
        assert child.receive() == [path.name]
    assert path.read_bytes() == SAVED


def test_a_save_keeps_a_link_and_the_permissions(path):
    path.touch(0o600)
    (link := path.with_name("latest")).symlink_to(path.name)
    replay = Replay(2)
    replay.add(numbered(0, 2))
    replay.save(link)
    assert link.is_symlink() and path.stat().st_mode & 0o777 == 0o600
    assert held(Replay.load(path)) == [0, 1]


def test_a_path_that_is_no_file_is_refused(path):
    with pytest.raises(FileNotFoundError, match=str(path)):
        Replay.load(path)
    with pytest.raises(FileNotFoundError, match=str(path)):
        Replay(1).save(path / "inner")
    os.mkfifo(path)
    for use in Replay.load, Replay(1).save:
        for other in path, path.parent:
            with pytest.raises(ValueError, match=f"'{other}': it is not a regular file"):
                use(other)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"PK\x03\x04" + SAVED, "it is not a saved replay"),
        (SAVED[:8] + b"\x02" + SAVED[9:], "its format has the version 2"),
        (SAVED[:-33] + b"!" + SAVED[-32:], "it is damaged"),
        (SAVED + b"\0", "data follows its end"),
    ],
    ids=["foreign", "newer", "changed", "longer"],
)
def test_a_file_is_refused_with_its_name_and_the_cause(path, data, message):
    path.write_bytes(data)
    with pytest.raises(ValueError, match=f"'{path}': {message}"):
        Replay.load(path)


def overwrite(path, data):
    path.unlink(missing_ok=True)  # To truncate a file makes ext4 write it out.
    path.write_bytes(data)


def test_every_cut_and_every_changed_byte_is_refused(path):
    for at in range(len(SAVED)):
        overwrite(path, SAVED[:at])
        with pytest.raises(ValueError, match="it is cut short"):
            Replay.load(path)
        overwrite(path, SAVED[:at] + bytes([SAVED[at] ^ 1 << at % 8]) + SAVED[at + 1 :])
        with pytest.raises(ValueError, match=path.name):
            Replay.load(path)


def test_a_changed_file_with_true_checksums_is_refused_or_usable(path):
    rng, outcomes = random.Random(0), set()
    for _ in range(600):
        data = bytearray(SAVED)
        for at in rng.sample(range(16, len(data) - 32), rng.randint(1, 3)):
            data[at] = rng.choice([0, 1, 0x7F, 0x80, 0xFF, data[at] ^ 1, rng.randrange(256)])
        overwrite(path, with_checksums(bytes(data)))
        try:
            replay = Replay.load(path)
        except ValueError as error:
            assert path.name in str(error)
            outcomes.add("refused")
            continue
        with suppress(Timeout, EncodeError):  # Its ratio or the name of a class may have changed.
            sample = replay.sample(20, timeout=0)
            assert ((sample.weights >= 0) & (sample.weights <= 1)).all()
            assert replay.update(sample.ids, 1) == 20
            outcomes.add("usable")
    assert outcomes == {"refused", "usable"}
