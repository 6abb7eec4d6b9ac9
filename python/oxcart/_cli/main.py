"""The `oxcart` command."""

import argparse
import io
import logging
import signal
import sys
import time
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from pathlib import Path

import oxcart
from oxcart._cli.findings import Finding
from oxcart._cli.fleet_checks import check_fleet
from oxcart._cli.host_checks import check_host
from oxcart._cli.link_checks import check_link
from oxcart._cli.record import record
from oxcart._cli.text import printable_lines
from oxcart._optional import extra

_AddParser = Callable[..., argparse.ArgumentParser]


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="oxcart", description=oxcart.__doc__)
    commands = parser.add_subparsers(dest="command", required=True)
    for add in (_add_demo, _add_broker, _add_top, _add_doctor, _add_trace):
        add(partial(commands.add_parser, formatter_class=argparse.ArgumentDefaultsHelpFormatter))
    parsed, rest = parser.parse_known_args(argv)
    options = vars(parsed)
    if rest and ("globs" not in options or any(word.startswith("-") for word in rest)):
        parser.error(f"unrecognized arguments: {' '.join(rest)}")
    if rest:  # argparse takes no more of a list once an option has come between.
        options["globs"] = [*options["globs"], *rest]
    del options["command"]
    if isinstance(sys.stdout, io.TextIOWrapper):  # Its encoding may lack a character of a name.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        status: int = options.pop("run")(**options)
        return status
    except KeyboardInterrupt:
        print("\nInterrupted.", file=sys.stderr)
        return 128 + signal.SIGINT
    except (oxcart.Error, ModuleNotFoundError, OSError, ValueError) as error:
        print(f"oxcart: {printable_lines(str(error))}", file=sys.stderr)
        return 1


def _add_demo(add_parser: _AddParser) -> None:
    demo = add_parser(
        "demo",
        help="train an agent on CartPole, with actors in other processes",
        description="Trains on CartPole-v1 until the mean return of 100 episodes reaches 400. "
        "Exits with 1 if time runs out first.",
    )
    demo.add_argument("--seed", type=_seed, default=0, help="of the model and the environments")
    demo.add_argument("--seconds", type=_seconds, default=120, help="when to give up")
    demo.add_argument("--plot", type=_new_file, default="oxcart-demo.png", help="the PNG to write")
    demo.add_argument("--address", default="127.0.0.1:0", help="for the learner to listen on")
    demo.add_argument("--keep-going", action="store_true", help="train on until --seconds")
    demo.set_defaults(run=_demo)


def _add_broker(add_parser: _AddParser) -> None:
    broker = add_parser(
        "broker",
        help="run a broker, which tells the members of groups about each other",
        description="Runs until it is stopped. Its token is OXCART_TOKEN.",
    )
    broker.add_argument("address", nargs="?", default="127.0.0.1:4411", help="to listen on")
    broker.add_argument("--name", default="broker", help="of its peer")
    broker.add_argument("--dead-after", type=_seconds, default=10, help="seconds of silence")
    broker.add_argument("--insecure", action="store_true", help="admit anyone, with no token")
    broker.set_defaults(run=_broker)


def _add_top(add_parser: _AddParser) -> None:
    top = add_parser(
        "top",
        help="watch the functions, batches and links of a peer or a fleet",
        description="Draws until q is pressed, or once if its output is no terminal. "
        "Its token is OXCART_TOKEN.",
    )
    top.add_argument("address", help="that the peer listens on")
    top.add_argument("globs", nargs="*", metavar="glob", help="of the peers to watch through it")
    top.add_argument("--json", action="store_true", dest="as_json", help="print one sample")
    top.add_argument("--interval", type=_interval, default=1, help="seconds between samples")
    _add_timeout(top)
    top.set_defaults(run=_top)


def _add_doctor(add_parser: _AddParser) -> None:
    doctor = add_parser(
        "doctor",
        help="check this installation, the way to a peer, and a fleet",
        description="Exits with 1 if a check fails. Its token is OXCART_TOKEN.",
    )
    doctor.add_argument("address", nargs="?", help="of a peer to link to")
    doctor.add_argument("globs", nargs="*", metavar="glob", help="of peers to compare through it")
    _add_timeout(doctor)
    doctor.set_defaults(run=_doctor)


def _add_trace(add_parser: _AddParser) -> None:
    trace = add_parser(
        "trace",
        help="record a running peer's calls, for Perfetto",
        description="Open the file at ui.perfetto.dev. Its token is OXCART_TOKEN.",
    )
    trace.add_argument("address", help="that the peer listens on")
    trace.add_argument("globs", nargs="*", metavar="glob", help="of its neighbours to record too")
    trace.add_argument("--seconds", type=_seconds, default=1, help="to record for")
    trace.add_argument("--output", type=_new_file, default="oxcart-trace.json", help="to write")
    _add_timeout(trace)
    trace.set_defaults(run=_trace)


def _add_timeout(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--timeout", type=_seconds, default=5, help="seconds to wait for an answer")


def _top(address: str, globs: list[str], as_json: bool, interval: float, timeout: float) -> int:
    with extra("cli"):
        from oxcart._cli.top import top

    top(address, globs, timeout, interval, as_json)
    return 0


def _doctor(address: str | None, globs: list[str], timeout: float) -> int:
    is_well = _report(check_host(timeout))
    if address is not None:
        is_linked = _report(check_link(address, timeout))
        is_well &= is_linked and (not globs or _report(check_fleet(address, globs, timeout)))
    return int(not is_well)


def _report(findings: Iterable[Finding]) -> bool:
    """Prints each as it comes, and says whether none has failed."""
    is_well = True
    for finding in findings:
        print(finding, flush=True)
        is_well &= finding.verdict != "FAIL"
    return is_well


def _trace(address: str, globs: list[str], seconds: float, output: Path, timeout: float) -> int:
    record(address, globs, seconds, output, timeout)
    print(f"The trace is in {output}. Open it at https://ui.perfetto.dev")
    return 0


def _broker(address: str, name: str, dead_after: float, insecure: bool) -> int:
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(message)s")
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    with oxcart.Peer(name, insecure=insecure, limits=oxcart.Limits(dead_after=dead_after)) as peer:
        oxcart.Broker(peer)
        print(f"The broker listens on {peer.listen(address)}", flush=True)
        while True:
            time.sleep(0.2)  # A signal that another thread takes is acted on only when this wakes.


def _demo(seed: int, seconds: float, plot: Path, address: str, keep_going: bool) -> int:
    with extra("demo"):
        from oxcart._demo.progress import GOAL, Progress
        from oxcart._demo.train import ACTORS, train

    print(f"Starting {ACTORS} actors on CartPole-v1. The goal is a return of {GOAL}.", flush=True)
    progress = Progress(seconds, keep_going)
    train(progress, seed, address)
    verdict = "Learned" if progress.has_learned() else "Did not learn"
    print(f"{verdict}: a mean return of {progress.mean_return:.0f} after {progress.seconds:.0f} s.")
    progress.plot(plot)
    print(f"The learning curve is in {plot}")
    return 0 if progress.has_learned() else 1


def _seed(text: str) -> int:
    if not text.strip().isdecimal() or int(text) >= 2**32:
        raise argparse.ArgumentTypeError(f"{text!r} is not an integer from 0 to 2**32 - 1")
    return int(text)


def _seconds(text: str) -> float:
    try:
        if (seconds := float(text)) > 0:
            return seconds
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"{text!r} is not a positive number")


def _interval(text: str) -> float:
    if (seconds := _seconds(text)) > 86_400:
        raise argparse.ArgumentTypeError(f"{text!r} is more than a day")
    return seconds


def _new_file(text: str) -> Path:
    path = Path(text).expanduser()
    if path.is_dir() or not path.parent.is_dir():
        raise argparse.ArgumentTypeError(f"{text!r} is not a file in a folder that exists")
    return path
