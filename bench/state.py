"""Sessions, streams and async handlers, each beside what a program would do without them."""

import argparse
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from functools import partial
from multiprocessing.connection import Connection

import torch
from torch import Tensor

import oxcart
from bench import functions, workloads
from bench.contenders import OxcartClient
from bench.processes import server
from bench.timing import Measure, compare, microseconds, typical_seconds

MAX_BATCH = 256
OBSERVATION, HIDDEN = 16, 64
SEQUENCES = 1000
STREAMS = 250  # Fewer than a batch, since a stalled stream keeps its row.
ITEMS = 50

_gru = torch.nn.GRUCell(OBSERVATION, HIDDEN).requires_grad_(False)


def _recur(hidden: Tensor, obs: Tensor) -> tuple[Tensor, Tensor]:
    hidden = _gru(obs, hidden)
    return hidden, hidden[:, 0]


def _count_down(left: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    left = left - 1
    return left, left, left == 0


def _generator(left: Tensor) -> Iterator[int]:
    yield from reversed(range(left))


async def _async_generator(left: Tensor) -> AsyncIterator[int]:
    for item in reversed(range(left)):
        yield item


async def _async_nothing() -> None:
    pass


def _serve(parent: Connection) -> None:
    batch = oxcart.Batching(MAX_BATCH)
    with oxcart.Peer("server") as peer:
        peer.define("stateless", lambda obs: _gru(obs)[:, 0], batch=batch)
        peer.define("recur", _recur, batch=batch)
        peer.define("sessions", _recur, batch=batch, state=oxcart.State(torch.zeros(HIDDEN)))
        peer.define("count_down", _count_down, batch=batch)
        peer.define("steps", oxcart.Steps(lambda left: left, _count_down), batch=batch)
        peer.define("generator", _generator)
        peer.define("async gen", _async_generator)
        peer.define("plain", functions.nothing)
        peer.define("async", _async_nothing)
        parent.send(peer.listen())
        parent.poll(None)


def _timed(work: Callable[[], object], count: int) -> Measure:
    return lambda budget: typical_seconds(work, budget) / count


def _recurrent(remote: oxcart.Remote, sequences: int) -> dict[str, Measure]:
    obs, states = torch.randn(OBSERVATION), [torch.zeros(HIDDEN)] * sequences
    sessions = [remote.sessions.open().submit for _ in states]

    def step(submits: Sequence[Callable[[Tensor], oxcart.Future]]) -> list[Tensor]:
        return [future.result() for future in [submit(obs) for submit in submits]]

    def carry() -> None:
        submit = remote.recur.submit
        states[:] = [future.result()[0] for future in [submit(state, obs) for state in states]]

    for _ in range(2):
        carry()
        torch.testing.assert_close(torch.stack(step(sessions)), torch.stack(states)[:, 0])
    return {
        "sessions": _timed(partial(step, sessions), sequences),
        "carried": _timed(carry, sequences),
        "stateless": _timed(partial(step, [remote.stateless.submit] * sequences), sequences),
    }


def _streamed(function: oxcart.RemoteFunction, streams: int, items: int) -> Measure:
    def read() -> None:
        left, count = torch.tensor(items), 0
        for last in zip(*[function.stream(left) for _ in range(streams)], strict=True):
            count += len(last)
        assert (count, list(map(int, last))) == (streams * items, [0] * streams)

    return _timed(read, streams * items)


def _carried(function: oxcart.RemoteFunction, streams: int, items: int) -> Measure:
    def ask() -> None:
        states, submit = [torch.tensor(items)] * streams, function.submit
        for _ in range(items):
            states = [future.result()[0] for future in [submit(state) for state in states]]
        assert list(map(int, states)) == [0] * streams

    return _timed(ask, streams * items)


def _beside_a_stall(function: oxcart.RemoteFunction, measure: Measure, budget: float) -> float:
    """The stalled stream fills its window while the others warm up."""
    with function.stream(torch.tensor(1 << 40)) as stalled:
        next(stalled)
        return measure(budget)


def _pipelined(client: OxcartClient, name: str, budget: float) -> float:
    seconds, answers = workloads.in_flight(client, budget, name)
    assert answers == [None] * workloads.IN_FLIGHT
    return seconds


def _rate(unit: str) -> Callable[[float], str]:
    return lambda seconds: f"{1 / seconds:,.0f} {unit}/s"


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.state", description=__doc__)
    parser.add_argument("--quick", action="store_true", help="only see that it runs")
    quick = parser.parse_args().quick
    sequences, streams, items = (8, 8, 4) if quick else (SEQUENCES, STREAMS, ITEMS)
    report = partial(compare, rounds=1 if quick else 20, budget=0.01 if quick else 0.15)
    torch.set_num_threads(1)
    with server(_serve) as (address, _), oxcart.Peer() as peer:
        peer.connect(address)
        remote = peer.remote("server")
        title = f"sessions: {sequences:,} sequences through a GRU; carried sends the state each way"
        report(title, _rate("steps"), _recurrent(remote, sequences))

        kinds = "steps", "generator", "async gen"
        streamed = {name: _streamed(remote[name], streams, items) for name in kinds}
        title = f"streams: {streams} of {items} items; carried asks for each item with a call"
        carried = _carried(remote.count_down, streams, items)
        report(title, _rate("items"), streamed | {"carried": carried})

        for name in "steps", "generator":
            stalled = partial(_beside_a_stall, remote[name], streamed[name])
            title = f"a stalled reader: the other streams of {name}"
            report(title, _rate("items"), {"one stalled": stalled, "none": streamed[name]})

        client = OxcartClient(address, "auto")
        handlers: dict[str, Measure] = {
            name: partial(_pipelined, client, name) for name in ("async", "plain")
        }
        report(f"async handlers: {workloads.IN_FLIGHT} calls in flight", microseconds, handlers)


if __name__ == "__main__":
    main()
