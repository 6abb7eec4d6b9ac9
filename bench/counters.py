"""Weighs the counters, and tracing while it is off, in instructions. It needs valgrind."""

import argparse
import math
import re
import subprocess
import sys
import tempfile
from collections import Counter
from contextlib import ExitStack
from pathlib import Path

import torch

import oxcart

CALLS = 6400
# The batch size, and whether the peers are traced.
CASES = [(64, False), (1, False), (64, True)]

# Each of these weighs what the functions that match cost, with all that they call.
PARTS = {
    "counters": r"oxcart::Meter::",
    "tracing": r"oxcart::(rpc::ObserverSlot::|Recorder::|BatchJob::begin_trace)",
    "polling": r"oxcart::rpc::Poller::(wait|poll|on_io_thread_ready|on_tick)\(",
    "receiving": r"oxcart::rpc::Link::receive\(",
}


def make_calls() -> None:
    """Runs under callgrind, with the caller and the server in this one process."""
    torch.set_num_threads(1)
    row = torch.ones(128)
    with oxcart.Peer("server", timeout=math.inf) as server, oxcart.Peer(timeout=math.inf) as client:
        client.connect(server.listen())
        for index, (size, is_traced) in enumerate(CASES):
            # A handler that does nothing, so that no model's work makes the shares look small.
            server.define(f"f{index}", lambda x: x, batch=oxcart.Batching(size, max_wait=math.inf))
            function = client.remote("server")[f"f{index}"]
            with ExitStack() as stack:
                if is_traced:
                    folder = stack.enter_context(tempfile.TemporaryDirectory())
                    stack.enter_context(oxcart.trace(client, f"{folder}/trace", others="server"))
                for calls in (10 * size, CALLS):  # To warm up, and to be counted.
                    for _ in range(calls // size):
                        for future in [function.submit(row) for _ in range(size)]:
                            future.result()
                    print(flush=True)
                    input()


def count_instructions(folder: str) -> list[Path]:
    options = "--instr-atstart=no", "--compress-strings=no", f"--callgrind-out-file={folder}/out"
    command = ["valgrind", "-q", "--tool=callgrind", *options, sys.executable, __file__, "--inside"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as child:
        assert child.stdin and child.stdout
        for _ in CASES:
            for orders in (["--instr=on", "--zero"], ["--dump", "--instr=off"]):
                if not child.stdout.readline():
                    sys.exit("the calls failed under valgrind")
                for order in orders:
                    control = ["callgrind_control", order, str(child.pid)]
                    subprocess.run(control, check=True, capture_output=True)
                child.stdin.write(b"\n")
                child.stdin.flush()
    return [Path(f"{folder}/out.{index + 1}") for index in range(len(CASES))]


def weigh(profile: Path) -> Counter[str]:
    """A function's own lines, and its calls to those outside its part, make up that part's cost."""
    weights: Counter[str] = Counter()
    parts: set[str] = set()
    callee_parts: set[str] = set()
    is_call = False
    for line in profile.read_text().splitlines():
        key, _, name = line.partition("=")
        if key in ("fn", "cfn"):
            callee_parts = {part for part, pattern in PARTS.items() if re.match(pattern, name)}
            parts = callee_parts if key == "fn" else parts
        elif key == "calls":
            is_call = True
        elif cost := re.fullmatch(r"[-+*\d]\d* (\d+)", line):
            for part in parts - callee_parts if is_call else {"all", *parts}:
                weights[part] += int(cost[1])
            is_call = False
    return weights


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.counters", description=__doc__)
    parser.add_argument("--inside", action="store_true", help=argparse.SUPPRESS)
    if parser.parse_args().inside:
        return make_calls()
    print(f"Instructions per call, at both ends, over {CALLS} calls")
    with tempfile.TemporaryDirectory() as folder:
        for (size, is_traced), profile in zip(CASES, count_instructions(folder), strict=True):
            weights = weigh(profile)
            # Spinning is no work, but the thread that polls is also the one that takes messages in.
            work = weights["all"] - weights["polling"] + weights["receiving"]
            print(f"\nbatches of {size}, tracing {'on' if is_traced else 'off'}")
            print(f"  {'the call':10}{work / CALLS:8,.0f}")
            for part in ("counters", "tracing"):
                print(f"  {part:10}{weights[part] / CALLS:8,.0f}{weights[part] / work:8.2%}")


if __name__ == "__main__":
    main()
