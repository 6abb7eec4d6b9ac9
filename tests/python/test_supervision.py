"""Replicas and restarts of actors. They import no torch, so that each starts in a moment."""

import asyncio
import gc
import logging
import math
import os
import queue
import re
import signal
import threading
import time
from pathlib import Path

import numpy as np
import pytest
from support.processes import is_running
from support.waiting import PATIENCE, eventually, results

import oxcart
from oxcart._actors import supervisor
from oxcart._processes.process import Process
from oxcart.metrics import Collector


def make_worker_class():
    class Worker:  # It goes by value, so that no replica imports this module.
        def __init__(self, folder=None):
            self.folder, self.seen = folder, []
            if folder and (folder / "broken").exists():
                raise LookupError("no weights")

        def who(self):
            return oxcart.current_peer().name, os.getpid()

        def note(self, value):
            self.seen.append(value)
            return self.seen

        def exit(self, status):
            os._exit(status)

        def fail(self):
            self._count("fail")
            raise KeyError("mine")

        def die_at_first(self, deaths, array=None):
            if array is not None:
                array += 1
            if self._count("die") <= deaths:
                os.kill(os.getpid(), signal.SIGKILL)
            return array

        def items(self, items_before_death):
            if self._count("items") == 1:
                yield from range(items_before_death)
                os._exit(5)
            yield from range(3)

        def hold(self):
            self._count("hold")
            time.sleep(600)

        def drain_on_sigterm(self):
            signal.signal(signal.SIGTERM, lambda *_: oxcart.current_peer().close(drain=60))

        def members(self, glob):
            return oxcart.current_peer().members(glob)

        @oxcart.batched(state=oxcart.State({"n": np.zeros(())}))
        def step(self, state, dies):
            if dies:
                os._exit(4)
            return state, 0

        def _count(self, name):
            with open(self.folder / name, "a") as file:
                file.write("x")
                return file.tell()

    return Worker


Worker = make_worker_class()


def pids_of(actor):
    return [process.pid for process in oxcart.processes(actor)]


def kill(pid):
    os.kill(pid, signal.SIGKILL)
    eventually(lambda: not is_running(pid))


def stop(pid):
    os.kill(pid, signal.SIGSTOP)
    threads = Path(f"/proc/{pid}/task")
    eventually(lambda: all(") T " in (each / "stat").read_text() for each in threads.iterdir()))


def test_replicas_are_numbered_share_the_calls_and_end_with_the_block():
    with oxcart.spawn(Worker, name="model", replicas=3) as model:
        listed = oxcart.processes(model)
        assert [(each.name, each.restarts) for each in listed] == [
            (f"model-{index}", 0) for index in range(3)
        ]
        expected = {(each.name, each.pid) for each in listed}
        assert {model.who() for _ in range(30)} == expected
        futures = model.who.all()
        assert {(name, future.result()[1]) for name, future in futures.items()} == expected
    assert not any(is_running(each.pid) for each in listed)
    assert oxcart.processes(model) == []
    with pytest.raises(oxcart.Error, match=r"'model-\*' is closed"):
        model.who()


def test_a_busy_replica_is_passed_over(tmp_path):
    with oxcart.spawn(Worker, args=(tmp_path,), replicas=2) as model:
        held = model.hold.submit()
        assert len({model.who() for _ in range(10)}) == 1
        assert not held.done()
        for pid in pids_of(model):
            kill(pid)


def test_a_call_is_refused_once_every_replica_has_max_queued_waiting(tmp_path):
    with oxcart.spawn(Worker, args=(tmp_path,), replicas=2, max_queued=1) as model:
        held = model.hold.all()
        eventually(lambda: (tmp_path / "hold").exists() and (tmp_path / "hold").read_text() == "xx")
        waiting = [model.who.submit(), model.who.submit()]
        with pytest.raises(oxcart.Overloaded, match="max_queued"):
            model.who()
        assert not any(future.done() for future in [*held.values(), *waiting])
        for pid in pids_of(model):
            kill(pid)


@pytest.mark.parametrize("transport", ["auto", "tcp"])
def test_a_death_names_its_cause_and_the_replica_is_made_again(transport, caplog):
    exits = queue.SimpleQueue()
    options = {"name": "w", "restarts": 2, "on_exit": exits.put, "transport": transport}
    with oxcart.spawn(Worker, **options) as actor:
        [first] = pids_of(actor)
        with pytest.raises(oxcart.PeerLost, match="'w' exited with status 3") as error:
            actor.exit(3)
        assert error.value.may_have_run
        reason = "the actor 'w' exited with status 3"
        assert exits.get(timeout=PATIENCE) == oxcart.Exit("w", first, 3, True, reason)

        second = actor.who()[1]
        assert oxcart.processes(actor) == [oxcart.ProcessInfo("w", second, 1)]
        kill(second)
        assert exits.get(timeout=PATIENCE).returncode == -9

        with pytest.raises(oxcart.PeerLost, match="exited with status 0"):
            actor.exit(0)
        assert not exits.get(timeout=PATIENCE).will_restart
        with pytest.raises(oxcart.PeerLost, match="exited with status 0") as error:
            actor.who()
        assert not error.value.may_have_run
        assert oxcart.processes(actor) == []
    assert exits.empty()
    assert reason in caplog.text


def test_calls_that_a_dead_process_never_read_keep_their_order_in_the_next():
    with oxcart.spawn(Worker, restarts=1) as actor:
        [pid] = pids_of(actor)
        stop(pid)
        unread = [actor.note.submit(number) for number in range(20)]
        os.kill(pid, signal.SIGKILL)
        later = [actor.note.submit(number) for number in range(20, 200)]
        assert results(unread + later)[-1] == list(range(200))


def test_calls_that_never_ran_move_to_another_replica():
    with oxcart.spawn(Worker, replicas=2) as model:
        doomed, survivor = pids_of(model)
        stop(doomed)
        futures = [model.who.submit() for _ in range(10)]
        os.kill(doomed, signal.SIGKILL)
        assert {pid for _, pid in results(futures)} == {survivor}
        assert len(model.who.all()) == 1
        kill(survivor)
        with pytest.raises(oxcart.PeerLost, match="killed by signal 9"):
            model.who()


@pytest.mark.parametrize("transport", ["auto", "tcp"])
@pytest.mark.parametrize("blocks", [True, False])
def test_retries_send_the_arguments_as_they_were(tmp_path, transport, blocks):
    array = np.zeros(100_000)
    options = {"restarts": math.inf, "retries": 2, "transport": transport, "arrays": "numpy"}
    with oxcart.spawn(Worker, args=(tmp_path,), **options) as actor:
        if blocks:
            answer = actor.die_at_first(2, array)
        else:
            future = actor.die_at_first.submit(2, array)
            array[:] = 7
            answer = future.result()
    assert set(answer.tolist()) == {1}
    assert (tmp_path / "die").read_text() == "xxx"


def test_retries_run_out_and_are_never_spent_on_a_handlers_error(tmp_path):
    with oxcart.spawn(Worker, args=(tmp_path,), restarts=math.inf, retries=1) as actor:
        with pytest.raises(oxcart.RemoteError, match="mine"):
            actor.fail()
        with pytest.raises(oxcart.PeerLost, match="killed by signal 9") as error:
            actor.die_at_first(99)
    assert error.value.may_have_run
    assert [(tmp_path / name).read_text() for name in ("fail", "die")] == ["x", "xx"]


def test_a_stream_is_retried_only_before_its_first_item(tmp_path):
    with oxcart.spawn(Worker, args=(tmp_path,), restarts=math.inf, retries=5) as actor:
        assert list(actor.items.stream(0)) == [0, 1, 2]
        (tmp_path / "items").unlink()
        stream = actor.items.stream(1)
        assert next(stream) == 0
        with pytest.raises(oxcart.PeerLost, match="status 5"):
            next(stream)


def test_a_session_is_lost_with_its_process_and_a_new_one_opens():
    with oxcart.spawn(Worker, restarts=1, retries=1) as actor:
        with actor.step.open() as session, pytest.raises(oxcart.SessionLost, match="status 4"):
            session(True)
        with actor.step.open() as session:
            assert session(False) == 0


def test_a_failing_constructor_backs_off_and_its_traceback_reaches_the_caller(tmp_path, caplog):
    exits = []
    options = {"name": "w", "restarts": 3, "on_exit": exits.append}
    with oxcart.spawn(Worker, args=(tmp_path,), **options) as actor:
        (tmp_path / "broken").touch()
        kill(*pids_of(actor))
        with pytest.raises(oxcart.PeerLost, match=r"(?s)LookupError: no weights.*in __init__"):
            actor.who()
        eventually(lambda: len(exits) == 4)
    assert [(each.returncode, each.will_restart) for each in exits] == [
        (-9, True),
        (1, True),
        (1, True),
        (1, False),
    ]
    assert len({each.pid for each in exits}) == 4
    assert pauses_in(caplog) == ["now", "in 0.1 s", "in 0.2 s"]


def pauses_in(caplog):
    return re.findall(r"restarting (.*?), since", caplog.text)


def test_a_replica_that_answers_between_deaths_comes_back_at_once(caplog):
    with oxcart.spawn(Worker, restarts=math.inf) as actor:
        for _ in range(4):
            kill(actor.who()[1])
        actor.who()
    assert pauses_in(caplog) == ["now"] * 4


def test_a_call_that_waits_for_a_failing_constructor_times_out_with_its_traceback(tmp_path):
    exits = []
    with oxcart.spawn(Worker, args=(tmp_path,), restarts=math.inf, on_exit=exits.append) as actor:
        (tmp_path / "broken").touch()
        kill(*pids_of(actor))
        eventually(lambda: len(exits) > 1)
        hasty = actor._peer.remote(actor._to, timeout=0.05)
        with pytest.raises(oxcart.Timeout, match="LookupError: no weights") as error:
            hasty.who()
        assert not error.value.may_have_run
        cancelled, waiting = actor.note.submit("cancelled"), actor.note.submit("kept")
        assert cancelled.cancel()
        (tmp_path / "broken").unlink()
        assert waiting.result() == ["kept"]


def test_leaving_the_block_ends_a_pause_and_the_calls_that_wait(tmp_path, monkeypatch):
    monkeypatch.setattr(supervisor, "_FIRST_PAUSE", 600.0)
    monkeypatch.setattr(supervisor, "_LONGEST_PAUSE", 600.0)
    exits = []
    with oxcart.spawn(Worker, args=(tmp_path,), restarts=9, on_exit=exits.append) as actor:
        (tmp_path / "broken").touch()
        kill(*pids_of(actor))
        eventually(lambda: len(exits) == 2)
        waiting = actor.who.submit()
    assert type(waiting.exception(PATIENCE)) is oxcart.Cancelled
    eventually(lambda: "oxcart-restart" not in [each.name for each in threading.enumerate()])
    assert len(exits) == 2


def test_leaving_the_block_during_a_restart_leaves_no_process_or_descriptor(tmp_path):
    def make():
        if (tmp_path / "slow").exists():
            (tmp_path / f"pid-{os.getpid()}").touch()
            time.sleep(600)
        return Worker()

    gc.collect()
    descriptors = set(os.listdir("/proc/self/fd"))
    with oxcart.spawn(make, replicas=3, restarts=math.inf) as model:
        (tmp_path / "slow").touch()
        for pid in pids_of(model):
            kill(pid)
        eventually(lambda: len(list(tmp_path.glob("pid-*"))) == 3)
    assert not any(is_running(int(path.name[4:])) for path in tmp_path.glob("pid-*"))
    del model
    eventually(lambda: gc.collect() >= 0 and len(os.listdir("/proc/self/fd")) <= len(descriptors))


def test_one_failing_constructor_at_the_start_leaves_no_replica(tmp_path):
    def make():
        if oxcart.current_peer().name.endswith("-0"):
            (tmp_path / "written").write_text(str(os.getpid()))
            (tmp_path / "written").rename(tmp_path / "pid")
            time.sleep(600)  # As if it waited for the other.
        while not (tmp_path / "pid").exists():
            time.sleep(0.01)
        raise LookupError("no GPU")

    with pytest.raises(oxcart.RemoteError, match="no GPU"):
        oxcart.spawn(make, replicas=2, restarts=math.inf)
    assert not is_running(int((tmp_path / "pid").read_text()))


def test_on_exit_may_call_the_new_process_and_may_raise(caplog):
    restored = queue.SimpleQueue()

    def restore(exit):
        restored.put(actor.note(exit.returncode))
        raise ValueError("from on_exit")

    with oxcart.spawn(Worker, restarts=2, on_exit=restore) as actor:
        for _ in range(2):
            kill(actor.who()[1])
            assert restored.get(timeout=PATIENCE) == [-9]
    eventually(lambda: [each.levelno for each in caplog.records].count(logging.ERROR) == 2)


def test_a_replica_that_drains_is_replaced_and_loses_no_call():
    exits = queue.SimpleQueue()
    with oxcart.spawn(Worker, restarts=1, on_exit=exits.put) as actor:
        actor.drain_on_sigterm()
        [pid] = pids_of(actor)
        os.kill(pid, signal.SIGTERM)
        eventually(lambda: actor.who()[1] != pid)
        assert exits.get(timeout=PATIENCE).returncode == 0


def test_a_replica_that_has_closed_its_peer_is_replaced_though_a_thread_runs_on():
    class Lingering(Worker):
        def leave(self):
            threading.Thread(target=time.sleep, args=(600,)).start()
            oxcart.current_peer().close(drain=60)

    with oxcart.spawn(Lingering, restarts=1) as actor:
        [pid] = pids_of(actor)
        actor.leave()
        eventually(lambda: actor.who()[1] != pid)


def test_an_actor_with_no_methods_of_its_own_is_supervised():
    options = {"replicas": 2, "restarts": 1, "arrays": "numpy"}
    with oxcart.spawn(oxcart.Replay, args=(10,), **options) as shards:
        results(shards.add.all(np.ones((3, 2))).values())
        kill(pids_of(shards)[0])
        eventually(lambda: [each.restarts for each in oxcart.processes(shards)] == [1, 0])
        assert results(shards.len.all().values()) == [0, 3]


def test_frozen_replicas_share_one_grace(monkeypatch):
    waits = []
    with oxcart.spawn(Worker, replicas=3) as model:
        for pid in pids_of(model):
            stop(pid)
        monkeypatch.setattr("oxcart._actors.process._GRACE", 0.1)
        wait = Process.wait
        monkeypatch.setattr(Process, "wait", lambda it, s=None: waits.append(s) or wait(it, s))
    assert sum(filter(None, waits)) <= 0.1


def test_leaving_the_block_waits_for_on_exit():
    exits = []

    def note_slowly(exit):
        time.sleep(0.2)
        exits.append(exit.returncode)

    with pytest.raises(oxcart.PeerLost), oxcart.spawn(Worker, on_exit=note_slowly) as actor:
        actor.exit(3)
    assert exits == [3]


def test_one_actors_callback_may_wait_for_anothers():
    second_ran, outcomes = threading.Event(), queue.SimpleQueue()
    with oxcart.spawn(Worker) as one, oxcart.spawn(Worker) as other:
        pids = pids_of(one) + pids_of(other)
        for pid in pids:
            stop(pid)
        first, second = one.who.submit(), other.who.submit()
        first.add_done_callback(lambda _: outcomes.put(second_ran.wait(PATIENCE)))
        second.add_done_callback(lambda _: second_ran.set())
        os.kill(pids[0], signal.SIGCONT)
        first.result()
        os.kill(pids[1], signal.SIGCONT)
        assert outcomes.get(timeout=2 * PATIENCE)


def test_replicas_outlive_their_fork_server():
    with oxcart.spawn(Worker, replicas=2, restarts=1, retries=2) as model:
        before = pids_of(model)
        kill(int(Path(f"/proc/{before[0]}/stat").read_text().rpartition(")")[2].split()[1]))
        eventually(lambda: len(set(pids_of(model)) - set(before)) == 2)
        assert model.who()[1] not in before


def test_a_death_reaches_a_coroutine():
    async def call_twice(actor):
        with pytest.raises(oxcart.PeerLost, match="status 6"):
            await actor.exit.submit(6)
        return await actor.note.submit(1)

    with oxcart.spawn(Worker, restarts=1) as actor:
        assert asyncio.run(call_twice(actor)) == [1]


def test_actors_share_one_peer_and_no_thread_is_theirs_alone(cleanup):
    def spawn():
        return cleanup.enter_context(oxcart.spawn(Worker))

    first = spawn()
    threads = set(os.listdir("/proc/self/task"))
    others = [spawn() for _ in range(5)]
    assert {actor._peer for actor in others} == {first._peer}
    assert set(os.listdir("/proc/self/task")) <= threads
    others[0].__exit__()
    kill(*pids_of(others[1]))
    assert [actor.note(1) for actor in (first, *others[2:])] == [[1]] * 4


def test_actors_with_like_names_stay_apart():
    with (
        oxcart.spawn(Worker, name="model", replicas=2) as pair,
        oxcart.spawn(Worker, name="model-big") as big,
    ):
        assert sorted(pair.who.all()) == ["model-0", "model-1"]
        assert big.members("model-*") == []
        with oxcart.spawn(Worker, name="model-big") as namesake:
            assert namesake.who() != big.who()
        with oxcart.spawn(Worker, name="brief") as old:
            call_old = old.who
        with oxcart.spawn(Worker, name="brief") as new:
            assert new.who()[0] == "brief"
            with pytest.raises(oxcart.Error, match="closed"):
                call_old()


@pytest.mark.parametrize(
    ("options", "kind"),
    [
        ({"replicas": 0}, ValueError),
        ({"replicas": 10**6}, ValueError),
        ({"replicas": "2"}, TypeError),
        ({"restarts": -1}, ValueError),
        ({"restarts": math.nan}, TypeError),
        ({"retries": 0.5}, TypeError),
        ({"on_exit": "log"}, TypeError),
        ({"on_exit": asyncio.sleep}, TypeError),
    ],
)
def test_bad_options_are_refused_by_name(options, kind):
    with pytest.raises(kind, match=next(iter(options))):
        oxcart.spawn(Worker, **options)


def test_processes_takes_only_an_actor(make_peer):
    with pytest.raises(TypeError, match="what spawn returned"):
        oxcart.processes(make_peer().remote("model-*"))


def test_frozen_replicas_that_have_lost_their_links_are_still_named(cleanup):
    limits = oxcart.Limits(dead_after=2)
    model = cleanup.enter_context(oxcart.spawn(Worker, name="model", replicas=2, limits=limits))
    collector = Collector(model)

    def scraped(name):
        (family,) = (each for each in collector.collect() if each.name == name)
        return {
            value: sample.value for sample in family.samples for value in sample.labels.values()
        }

    for pid in pids_of(model):
        cleanup.callback(os.kill, pid, signal.SIGCONT)
        stop(pid)
    eventually(lambda: scraped("oxcart_members") == {"model-*": 0})
    assert scraped("oxcart_up") == {"model-0": 0, "model-1": 0}
    with pytest.raises(oxcart.Timeout, match=r"'model-\d' is running, and was dialled at"):
        model._peer.remote("model-*", timeout=0.05).who()
