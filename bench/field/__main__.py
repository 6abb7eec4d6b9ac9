"""Races Oxcart against each installed rival, in a network namespace that has only loopback."""

import argparse
import json
import os
import signal
import sys
import time
from dataclasses import replace
from pathlib import Path

from bench.field import heat, namespace
from bench.field.roster import SYSTEMS, WORKLOADS

BUDGET, QUICK_BUDGET = 0.5, 0.02


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m bench.field", description=__doc__)
    add = parser.add_argument
    add("systems", nargs="*", metavar="SYSTEM", help=f"by default all: {', '.join(SYSTEMS)}")
    add("--only", metavar="A,B", default=",".join(WORKLOADS), help="by default %(default)s")
    add("--rounds", type=int, help="how many to take the medians of; by default 3")
    add("--quick", action="store_true", help="only see that it runs, in one short round")
    add("--time-limit", type=int, default=90, metavar="S", help="of a workload; by default 90")
    add("--learn-limit", type=int, metavar="S", help="of a rival's training; by default 60")
    add("--json", type=Path, metavar="FILE", help="also write every round's figures here")
    args = parser.parse_args()
    args.only = args.only.split(",")
    for kind, given, known in ("system", args.systems, SYSTEMS), ("workload", args.only, WORKLOADS):
        if unknown := [name for name in given if name not in known]:
            parser.error(f"no {kind} is named {unknown[0]!r}; choose from {', '.join(known)}")
    if args.rounds is None:
        args.rounds = 1 if args.quick else 3
    if args.learn_limit is None:
        args.learn_limit = 1 if args.quick else 60
    if min(args.rounds, args.time_limit, args.learn_limit) < 1:
        parser.error("--rounds, --time-limit and --learn-limit must be at least 1")
    if args.json and (args.json.is_dir() or not os.access(args.json.parent, os.W_OK)):
        parser.error(f"cannot write {args.json}")
    args.entries = {
        name: workloads
        for name, system in SYSTEMS.items()
        if name in (args.systems or SYSTEMS)
        and (workloads := [each for each in system.workloads if each in args.only])
    }
    if not args.entries:
        parser.error("none of these systems runs any of these workloads")
    return args


def race(
    entries: dict[str, list[str]], rounds: int, terms: heat.Terms
) -> dict[str, dict[str, list[heat.Outcome]]]:
    """Systems take turns within a round. What has failed is not tried again."""
    results: dict[str, dict[str, list[heat.Outcome]]] = {}
    for name, workloads in entries.items():
        system = SYSTEMS[name]
        missing = f"{system.package} is not installed; `make rivals` tries to install it"
        results[name] = {each: [] if system.version() else [missing] for each in workloads}
    for number in range(1, rounds + 1):
        terms = replace(terms, seed=number - 1)
        for name, own in results.items():
            if left := [w for w in own if not any(isinstance(each, str) for each in own[w])]:
                start = time.monotonic()
                for workload, outcome in heat.run(SYSTEMS[name], left, terms).items():
                    own[workload].append(outcome)
                print(f"round {number}: {name} took {time.monotonic() - start:.0f} s", flush=True)
    return results


def main() -> None:
    args = parse()
    try:
        namespace.enter()
    except OSError as error:
        sys.exit(
            f"bench.field: cannot make a network namespace ({error}), and starts no system "
            "outside one. It needs user namespaces, as `unshare --map-root-user --net true` does."
        )
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))  # Ends the heat too.
    os.environ["OMP_NUM_THREADS"] = "1"  # Torch's threads would take the cores from the callers.

    # This imports torch, once for all heats. It may start threads, so it follows the namespace.
    from bench.field import report

    budget = QUICK_BUDGET if args.quick else BUDGET
    terms = heat.Terms(budget, args.time_limit, args.learn_limit)
    summary = report.summarize(race(args.entries, args.rounds, terms), args.rounds, terms)
    print(report.render(summary), end="")
    if args.json:
        args.json.write_text(json.dumps(summary, indent=1) + "\n")
    ours = [system for system in summary["systems"].values() if system["package"] == "oxcart"]
    if any("error" in entry for system in ours for entry in system["workloads"].values()):
        sys.exit("bench.field: Oxcart itself failed")


if __name__ == "__main__":
    main()
