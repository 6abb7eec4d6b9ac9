"""Measures Oxcart beside a hand-written ZeroMQ service and beside memcpy."""

import argparse
import secrets
from collections.abc import Callable
from functools import partial

import torch

from bench import native, upkeep, workloads
from bench.contenders import Client, OxcartClient, ZmqClient, serve_oxcart, serve_zmq
from bench.processes import idle_share, server
from bench.timing import Measure, compare, microseconds


def gigabytes(seconds: float) -> str:
    return f"{workloads.BULK_BYTES / seconds / 1e9:.1f} GB/s"


def report(clients: dict[str, Client], server_pid: int, quick: bool) -> None:
    rounds, calls, transfer_bytes = (1, 10_000, 10**7) if quick else (20, 1_000_000, 10**9)

    def each(workload: Callable[[Client, float], float]) -> dict[str, Measure]:
        return {name: partial(workload, client) for name, client in clients.items()}

    compare("noop: round trip", microseconds, each(workloads.noop), rounds)
    print("\nnoop: median, p99 and their ratio")
    for name in ("oxcart", "oxcart-tcp"):
        middle, tail = upkeep.median_and_p99(clients[name], calls // 5)
        print(f"  {name:14}{microseconds(middle):>10}{microseconds(tail):>10}{tail / middle:7.1f}")
    with native.round_trips() as in_cpp:
        in_python = {"oxcart, Python": each(workloads.noop)["oxcart"]}
        compare("noop: C++ to C++", microseconds, in_cpp | in_python, rounds)
    compare(
        "bulk: 64 MiB one way",
        gigabytes,
        each(workloads.bulk) | {"memcpy": workloads.bulk_limit},
        rounds,
    )
    compare(
        "batched: 128 in flight", lambda s: f"{1 / s:,.0f} calls/s", each(workloads.batched), rounds
    )

    bulk = each(workloads.bulk)
    tls_and_tcp = {name: bulk[name] for name in ("oxcart-tls", "oxcart-tcp")}
    compare("bulk: what encryption costs", gigabytes, tls_and_tcp, rounds)

    print(f"\nan empty call beside transfers of {transfer_bytes / 1e9:g} GB: median, p99, longest")
    for name in ("oxcart", "oxcart-tcp", "oxcart-tls"):
        times = workloads.beside_transfers(clients[name], transfer_bytes)
        print(f"  {name:14}" + "".join(f"{1e3 * time:9.2f} ms" for time in times), flush=True)

    print(f"\nidle: {idle_share(server_pid, 0.25 * rounds):.3%} of a core")
    print(f"\ngrowth over {calls:,} calls, both processes together")
    for name in ("oxcart", "oxcart-tcp"):
        memory, descriptors = upkeep.growth(clients[name], server_pid, calls)
        print(f"  {name:14}{memory / 1024:+14,.0f} KiB{descriptors:+9} descriptors", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench", description=__doc__)
    parser.add_argument("--quick", action="store_true", help="only see that it runs")
    quick = parser.parse_args().quick
    torch.set_num_threads(1)
    token = secrets.token_hex()
    with (
        server(serve_oxcart) as (address, pid),
        server(partial(serve_oxcart, token=token)) as (secure_address, _),
        server(serve_zmq) as (zmq_address, _),
    ):
        clients: dict[str, Client] = {
            "oxcart": OxcartClient(address, "auto"),
            "oxcart-tcp": OxcartClient(address, "tcp"),
            "oxcart-tls": OxcartClient(secure_address, "tcp", token),
            "zmq": ZmqClient(zmq_address),
        }
        report(clients, pid, quick)


if __name__ == "__main__":
    main()
