"""A Replay that a peer serves."""

import ctypes
import itertools
import json
import os
import queue

import numpy as np
import pytest
import torch
from prometheus_client import CollectorRegistry
from support.compare import assert_same
from support.links import listen_address, transport_between, transport_option
from support.processes import MIB, is_in_shared_memory, thread_count
from support.replays import assert_drawn_in_proportion, held, numbered, numbers_in
from support.waiting import PATIENCE, eventually, in_background, results, wait_until_queued

import oxcart
from oxcart import BatchError, Replay, Timeout
from oxcart._cli.interval import Interval
from oxcart._cli.view import draw
from oxcart.metrics import Collector


def use_replay(parent, address, transport):
    with oxcart.Peer(transport=transport_option(transport)) as peer:
        peer.connect(address)
        remote = peer.remote("server")
        rows = {key: torch.from_numpy(leaf) for key, leaf in numbered(0, 4, 5000).items()}
        remote.add(rows, priority=[1, 2, 4, 8])
        sample = remote.sample(100, beta=0.5)
        assert type(sample) is oxcart.Sample
        assert_same(sample.weights, (0.5 ** numbers_in(sample).double()).sqrt().float())
        assert is_in_shared_memory(sample.data["wide"]) == (transport == "shm")
        kept = numbers_in(sample) == 2
        assert remote.update(sample.ids, priorities=kept) == 100
        assert (remote.len(), held(remote)) == (1, [2])
        numbers_in(sample)  # Later samples have left its memory alone.
        return transport_between(peer, "server")


def test_another_process_adds_samples_and_updates(server, transport, socket_dir, start_child):
    replay = Replay(4, alpha=1, seed=0)
    server.expose(replay)
    address = server.listen(listen_address(transport, socket_dir))
    assert start_child(use_replay, address, transport).receive() == transport
    assert len(replay) == 1
    assert set(server.stats()["functions"]) == {"add", "sample", "update", "len"}


def serve_while_holding_the_gil(parent):
    with oxcart.Peer("server") as peer:
        peer.expose(Replay(4))
        read = ctypes.PyDLL(None).read  # It keeps the GIL.
        parent.send(peer.listen())
        read(parent.fileno(), ctypes.create_string_buffer(1), 1)


def test_it_is_served_while_python_cannot_run(start_child, make_peer):
    child, peer = start_child(serve_while_holding_the_gil), make_peer()
    peer.connect(child.receive())
    remote = peer.remote("server")
    waiting = remote.sample.submit(50)
    remote.add({"x": torch.arange(2)})
    assert remote.update(waiting.result().ids, 0.0) == 50
    assert remote.len() == 0


def test_a_spawned_replay_is_served_alike():
    with oxcart.spawn(Replay, args=(4,), kwargs={"min_size": 2}) as replay:
        waiting = replay.sample.submit(100)
        replay.add(numbered(0, 2))
        assert set(numbers_in(waiting.result())) == {0, 1}


def test_a_prefix_lets_one_peer_serve_two(server, remote):
    class Counter:
        def add(self, x):
            return x + 1

    server.expose(Replay(4))
    server.expose(Replay(4), prefix="demo_")
    server.expose(Counter(), prefix="counter.")
    with pytest.raises(ValueError, match="'add' is already defined"):
        server.expose(Replay(4))
    remote.add(numbered(0, 2))
    remote.demo_add(torch.tensor([7]))
    assert remote.update(remote.demo_sample(1).ids, 0) == 0
    assert (held(remote), remote.demo_len(), remote["counter.add"](1)) == ([0, 1], 1, 2)


def test_shards_under_a_glob_keep_their_own_ids_and_priorities(make_peer):
    learner, shards = make_peer(), [make_peer(f"replay-{index}") for index in range(2)]
    for index, shard in enumerate(shards):
        shard.expose(Replay(20, alpha=1, seed=0))
        learner.connect(shard.listen())
        learner.call(shard.name, "add", numbered(20 * index, 20))
    remotes = [learner.remote(shard.name) for shard in shards]

    sample = learner.remote("replay-*").sample(1000)
    owner = numbers_in(sample)[0] // 20
    updated = [remote.update(sample.ids, 1 + numbers_in(sample) % 20) for remote in remotes]
    assert (updated[owner], updated[1 - owner]) == (1000, 0)
    assert_drawn_in_proportion(numbers_in(remotes[owner].sample(9000)) % 20, np.arange(1, 21))
    assert_drawn_in_proportion(numbers_in(remotes[1 - owner].sample(9000)) % 20, np.ones(20))


def serve_shards(make_peer, caller, **options):
    replays = {f"shard-{index}": Replay(10_000, **options) for index in range(2)}
    for name, replay in replays.items():
        shard = make_peer(name)
        shard.expose(replay)
        caller.connect(shard.listen())
        caller.call(name, "len")
    return replays


def test_shards_take_turns_at_each_method(make_peer):
    caller = make_peer()
    replays, shards = serve_shards(make_peer, caller), caller.remote("shard-*")
    for replay in replays.values():
        replay.add(numbered(0, 1))
    for _ in range(10):
        shards.add(numbered(0, 8))
        shards.sample(4)
    counts = [(each.stats()["inserted"], each.stats()["sampled"]) for each in replays.values()]
    assert counts == [(41, 20)] * 2


@pytest.mark.parametrize("to", ["shard-*", "shard-1"])
def test_a_sample_out_at_each_shard_never_leaves_a_writer_waiting(make_peer, to):
    peer, arrived = make_peer(), queue.SimpleQueue()
    replays = serve_shards(make_peer, peer, samples_per_insert=2)
    sizes = np.random.default_rng(0).integers(10, 200, 30).tolist()

    def ask(shard):
        shard.sample.submit(32).add_done_callback(lambda future: arrived.put((shard, future)))

    for name in replays:
        ask(peer.remote(name))
    writer = in_background(lambda: [peer.call(to, "add", numbered(0, size)) for size in sizes])
    drawn = 0
    while drawn < 2 * sum(sizes):
        shard, future = arrived.get(timeout=PATIENCE)
        ask(shard)
        drawn += shard.update(future.result().ids, 1.0)
    assert len(writer.result(PATIENCE)) == len(sizes)
    for stats in map(Replay.stats, replays.values()):
        assert stats["sampled"] < 2 * stats["inserted"] + 32


def test_a_call_through_a_glob_leaves_a_shard_that_would_keep_it_waiting(make_peer):
    peer = make_peer()
    replays = serve_shards(make_peer, peer, samples_per_insert=1)
    shards = peer.remote("shard-*")
    # Only one shard is ever written to, so every other draw first goes to one that has nothing.
    writer = in_background(lambda: [peer.call("shard-1", "add", numbered(0, 64)) for _ in range(8)])
    for _ in range(8):
        sample = shards.sample(64)
        updated = shards.update.all(sample.ids, 2.0)
        assert {name: each.result() for name, each in updated.items()} == {
            "shard-0": 0,
            "shard-1": 64,
        }
    writer.result(PATIENCE)
    with pytest.raises(oxcart.Timeout):
        peer.remote("shard-*", timeout=0.1).sample(64)

    replays["shard-0"].add(numbered(0, 1000))  # It takes no more until those have been drawn.
    for _ in range(2):
        shards.add(numbered(0, 8))
    assert replays["shard-1"].stats()["inserted"] == 8 * 64 + 16


def test_ids_from_before_a_restart_are_ignored(make_peer, tmp_path):
    replay, server = Replay(4), make_peer("server")
    server.expose(replay)
    replay.save(tmp_path / "saved")
    replay.add(numbered(0, 4))
    server.close()
    for successor in Replay(4), Replay.load(tmp_path / "saved"):
        with make_peer("server") as server:
            server.expose(successor)
            successor.add(numbered(100, 4))
            assert successor.update(replay.sample(5).ids, 0) == 0


def test_a_replay_whose_first_expose_failed_has_ids_of_its_own(server):
    first, second = Replay(4), Replay(4)
    server.expose(first)
    with pytest.raises(ValueError, match="already defined"):
        server.expose(second)
    server.expose(second, prefix="second_")
    for replay in first, second:
        replay.add(numbered(0, 4))
    assert second.update(first.sample(5).ids, 0) == 0


@pytest.mark.parametrize("n", [3.0, np.float64(3), np.int32(3), torch.tensor(3)])
def test_a_whole_number_of_any_type_counts_draws(server, remote, n):
    replay = Replay(4)
    replay.add(numbered(0, 4))
    server.expose(replay)
    assert len(remote.sample(n).ids) == len(replay.sample(n).ids) == 3


def test_ids_are_good_locally_and_from_before_it_was_served(server, remote):
    replay = Replay(2, seed=0)
    replay.add(numbered(0, 2))
    early = replay.sample(5).ids
    server.expose(replay)
    assert remote.update(early, 1) == replay.update(remote.sample(5).ids, 1) == 5


@pytest.mark.parametrize(
    ("method", "arguments", "error", "message"),
    [
        ("add", {"tree": np.zeros(1)}, BatchError, "does not match"),
        ("add", {"tree": numbered(0, 1), "priority": -1}, ValueError, "0 or more"),
        ("add", {}, oxcart.RemoteError, r"TypeError: add\(\) is missing the argument 'tree'"),
        ("sample", {"n": 0}, ValueError, "n must"),
        ("sample", {"n": 2.5}, oxcart.EncodeError, "'n'"),
        ("sample", {"n": "all"}, oxcart.EncodeError, "'n'"),
        ("sample", {"n": 1, "gamma": 1}, oxcart.RemoteError, "unexpected argument 'gamma'"),
        ("sample", {"n": 2**31}, ValueError, "max_message_bytes"),
        ("update", {"ids": [0], "priorities": [np.nan]}, ValueError, "not nan"),
    ],
)
def test_a_bad_call_fails_without_waiting(server, remote, method, arguments, error, message):
    replay = Replay(200, samples_per_insert=1)
    replay.add(numbered(0, 200))
    server.expose(replay)
    before = replay.stats()
    with pytest.raises(error, match=message):
        remote[method](**arguments)
    assert replay.stats() == before


# Waiting.


def test_waiting_calls_are_queued_and_hold_no_thread(server, remote):
    replay = Replay(4)
    server.expose(replay)
    assert remote.len() == 0
    threads = thread_count(os.getpid())
    waiting = [remote.sample.submit(1) for _ in range(300)]
    assert remote.len() == 0
    stats = server.stats()["functions"]["sample"]
    assert (stats["queued"], stats["running"]) == (300, 0)
    assert thread_count(os.getpid()) <= threads
    replay.add(numbered(7, 1))
    assert [numbers_in(sample).item() for sample in results(waiting)] == [7] * 300


def test_waiting_calls_go_by_priority_and_then_by_age(server, client, remote):
    replay = Replay(1, samples_per_insert=1)
    server.expose(replay)
    waiting = [client.remote("server", priority=each).sample.submit(1) for each in (0, 0, 1, 0)]
    wait_until_queued(server, "sample", 4)
    remote.len()
    for number, index in enumerate([2, 0, 1, 3]):
        remote.add(numbered(number, 1))
        assert numbers_in(waiting[index].result()).item() == number


def test_one_caller_can_wait_on_both_sides(make_peer):
    limits = oxcart.Limits(max_queued_bytes=MIB)
    server, client = make_peer("server", limits=limits), make_peer(limits=limits)
    server.expose(Replay(128, samples_per_insert=1))
    client.connect(server.listen())
    remote, rows = client.remote("server"), numbered(0, 128, 1500)
    remote.add(rows)
    adds = in_background(lambda: results([remote.add.submit(rows) for _ in range(4)]))
    wait_until_queued(server, "add", 1)  # The next has no credit, and is held at its caller.
    for _ in range(4):
        remote.sample(128)
    assert adds.result(PATIENCE) == [None] * 4


@pytest.mark.parametrize("end", ["argument", "deadline", "cancel", "lost"])
@pytest.mark.parametrize("method", ["add", "sample"])
def test_a_call_that_gives_up_leaves_the_queue_and_does_nothing(server, client, method, end):
    replay = Replay(128, samples_per_insert=1)
    replay.add(numbered(0, 128))
    if method == "sample":
        replay.sample(128)
    server.expose(replay)
    before, argument = replay.stats(), numbered(0, 1) if method == "add" else 1
    assert client.call("server", "len") == 128
    function = client.remote("server", timeout=0.05 if end == "deadline" else None)[method]
    if end == "argument":
        with pytest.raises(Timeout, match="samples_per_insert is 1") as caught:
            function(argument, timeout=0.02)
        assert not caught.value.may_have_run
    elif end == "deadline":
        with pytest.raises(Timeout):
            function(argument)
    else:
        future = function.submit(argument)
        client.call("server", "len")
        future.cancel() if end == "cancel" else client.close()
        with pytest.raises(oxcart.Cancelled):
            future.result()
    wait_until_queued(server, method, 0)
    assert replay.stats() == before


def test_closing_fails_waiting_calls_and_leaves_the_replay_usable(server, remote):
    replay = Replay(4)
    server.expose(replay)
    waiting = remote.sample.submit(1)
    remote.len()
    server.close()
    with pytest.raises(oxcart.PeerLost):
        waiting.result()
    replay.add(numbered(0, 1))
    assert held(replay) == [0]


def test_a_call_that_waits_outlives_its_function(server, remote):
    server.expose(Replay(4))
    waiting = remote.sample.submit(1)
    remote.len()
    server.undefine("sample")
    remote.add(numbered(3, 1))
    assert numbers_in(waiting.result()).item() == 3


def write_for_ever(parent, address, transport, first):
    peer = oxcart.Peer(transport=transport_option(transport))
    peer.connect(address)
    for number in itertools.count(first, 8):
        peer.submit("server", "add", numbered(number, 8, 50_000))


def test_killed_writers_leave_no_part_of_an_add(server, transport, socket_dir, start_child):
    replay = Replay(16, seed=0)
    server.expose(replay)
    address = server.listen(listen_address(transport, socket_dir))
    for first in 1000, 1_000_000:
        writer = start_child(write_for_ever, address, transport, first)
        eventually(lambda first=first: numbers_in(replay.sample(4, timeout=PATIENCE)).min() > first)
        writer.kill()
        eventually(lambda: not server.stats()["links"])
        assert replay.stats()["inserted"] % 8 == 0
        sample = replay.sample(2000)  # So many that the oldest row is among them.
        assert_same(numbers_in(sample) % 8, (sample.ids - sample.ids.min()) % 8)


# Seeing inside.


def test_it_shows_in_stats_top_metrics_and_traces(server, remote, tmp_path):
    replay, path = Replay(8), tmp_path / "trace.json"
    server.expose(replay)
    server.define("other", lambda: None)
    before = server.stats() | {"uptime_seconds": 1}
    with oxcart.trace(server, path):
        remote.add(numbered(0, 6))
        remote.update([*remote.sample(5).ids[:3], -1], 1)
        remote.len()
    now = server.stats() | {"uptime_seconds": 2}

    counts = {"size": 6, "capacity": 8, "inserted": 6, "sampled": 5, "updated": 3, "ignored": 1}
    assert now["functions"]["sample"]["replay"] == replay.stats() == replay.stats() | counts
    assert now["functions"]["other"]["replay"] == {}

    lines = [line.plain.split() for line in draw(Interval.of_peer(before, now), "", "", 80, 40)]
    heading = next(at for at, line in enumerate(lines) if line[:2] == ["REPLAY", "OF"])
    assert lines[heading + 1] == ["sample", "6", "8", "6", "5", "3", "1"]

    registry, labels = CollectorRegistry(), {"peer": "server", "function": "sample"}
    registry.register(Collector(server))
    assert registry.get_sample_value("oxcart_replay_items", labels) == 6
    assert registry.get_sample_value("oxcart_replay_sampled_items_total", labels) == 5

    events = json.loads(path.read_text())["traceEvents"]
    runs = {event["args"]["function"] for event in events if event["name"] == "handler"}
    assert {"add", "sample", "update"} <= runs
