"""Sessions that open through a glob are spread over its replicas."""

from collections import Counter

import pytest
from support.service import Gate
from support.waiting import eventually, results

import oxcart

NAMES = [f"model-{index}" for index in range(4)]


def count(total):
    return total + 1, total + 1


def broken(total):
    raise RuntimeError("out of memory")


@pytest.fixture
def start(make_peer):
    def start_replica(name):
        replica = make_peer(name)
        replica.define("count", count, state=oxcart.State(0))
        replica.define("other", count, state=oxcart.State(0))
        return replica

    return start_replica


@pytest.fixture
def replicas(start):
    return [start(name) for name in NAMES]


@pytest.fixture
def make_caller(make_peer, replicas):
    addresses = [replica.listen() for replica in replicas]

    def make():
        caller = make_peer()
        for address in addresses:
            caller.connect(address)
        caller.members("model-*", at_least=len(NAMES))
        return caller

    return make


def places(sessions):
    return Counter(session.peer for session in sessions)


def wait_for_answers(caller):
    """Until a replica has answered a `close`, it looks busier than the others."""
    eventually(lambda: not any(one["calls_in_flight"] for one in caller.stats()["links"].values()))


def test_replicas_that_are_busy_for_the_moment_get_their_share(make_caller, replicas, cleanup):
    caller, gate = make_caller(), Gate()
    cleanup.callback(gate.open)
    for replica in replicas[1:]:
        replica.define("hold", gate.hold)
    held = [caller.submit(name, "hold") for name in NAMES[1:]]
    sessions = [caller.remote("model-*").count.open() for _ in range(32)]
    assert places(sessions) == dict.fromkeys(NAMES, 8)
    gate.open()
    results(held)


def test_each_function_is_spread_by_itself(make_caller):
    models = make_caller().remote("model-*")
    pairs = [(models.count.open(), models.other.open()) for _ in range(8)]
    for sessions in zip(*pairs, strict=True):
        assert places(sessions) == dict.fromkeys(NAMES, 2)


def test_a_closed_or_dropped_session_makes_room(make_caller):
    caller = make_caller()
    sessions = [caller.remote(name).count.open() for name in NAMES for _ in range(2)]
    sessions[2].close()
    del sessions[3]
    wait_for_answers(caller)
    later = [caller.remote("model-*").count.open() for _ in range(2)]
    assert places(later) == {"model-1": 2}


def test_a_replica_that_has_restarted_is_filled_first(make_caller, replicas, start):
    caller = make_caller()
    sessions = [caller.remote("model-*").count.open() for _ in range(12)]
    replicas[2].close()
    eventually(lambda: "model-2" not in caller.members("model-*", timeout=0))
    caller.connect(start("model-2").listen())
    caller.members("model-*", at_least=len(NAMES))
    later = [caller.remote("model-*").count.open() for _ in range(3)]
    assert places(later) == {"model-2": 3}

    # The lost sessions no longer count, so closing them makes no room.
    for session in sessions:
        if session.peer == "model-2":
            session.close()
    later = [caller.remote("model-*").count.open() for _ in range(4)]
    assert places(later) == dict.fromkeys(NAMES, 1)


@pytest.mark.parametrize("fault", ["raises", "raises before a reset", "hangs"])
def test_a_bad_replica_does_not_draw_the_sessions_by_losing_them(
    make_caller, replicas, cleanup, fault
):
    gate = Gate()
    cleanup.callback(gate.open)
    replicas[0].undefine("count")
    handler = (lambda total: (total, gate.hold())) if fault == "hangs" else broken
    replicas[0].define("count", handler, state=oxcart.State(0))
    caller, kept, failures = make_caller(), [], 0
    for _ in range(100):
        session = caller.remote("model-*").count.open()
        if session.peer != "model-0":
            assert session() == 1
            kept.append(session)
            continue
        failures += 1
        if fault == "hangs":
            assert session.submit().cancel()
        else:
            with pytest.raises(oxcart.RemoteError, match="out of memory"):
                session()
        if fault == "raises before a reset":
            session.reset()
        session.close()
    assert 1 <= failures <= 4


def test_a_replica_that_recovers_gets_sessions_again(make_caller, replicas):
    behaviour = [broken]
    replicas[0].undefine("count")
    replicas[0].define("count", lambda total: behaviour[0](total), state=oxcart.State(0))
    caller = make_caller()
    with caller.remote("model-0").count.open() as session:
        assert all(session.submit().exception() for _ in range(20))
    behaviour[0] = count

    def is_shared_evenly():
        sessions = [caller.remote("model-*").count.open() for _ in range(8)]
        results([session.submit() for session in sessions for _ in range(4)])
        return places(sessions) == dict.fromkeys(NAMES, 2)

    eventually(is_shared_evenly)


def test_callers_with_one_session_each_do_not_all_start_at_one_replica(make_caller):
    caller = make_caller()
    # A glob that is new to its caller chooses as a new caller does, among links in the same order.
    globs = [f"model-[0-3{chr(0x100 + index)}]" for index in range(100)]
    first = Counter()
    for glob in globs:
        with caller.remote(glob).count.open() as session:
            first[session.peer] += 1
        wait_for_answers(caller)
    assert set(first) == set(NAMES)  # Chance fails this once in 10**11 runs.
