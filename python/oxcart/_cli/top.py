"""`oxcart top`."""

import json
import os
import select
import sys
import termios
import time
import tty
from collections.abc import Iterator
from contextlib import contextmanager

from rich.console import Console, Group
from rich.live import Live

from oxcart._cli.interval import Interval
from oxcart._cli.probe import Probe
from oxcart._cli.view import draw
from oxcart._errors import Error


def top(address: str, timeout: float, interval: float, as_json: bool) -> None:
    """Draws until it is stopped. Without a terminal it draws one interval."""
    with Probe("top", address, timeout, "tcp") as probe:
        first = probe.stats()
        console = Console()
        if as_json:
            print(json.dumps(first, indent=2))
        elif console.is_terminal and not console.is_dumb_terminal:
            _follow(probe, Interval.of_peer({}, first), interval, console)
        else:
            time.sleep(interval)
            shown = Interval.of_peer(first, probe.stats())
            for line in draw(shown, probe.address, "", console.width, sys.maxsize):
                print(line.plain.rstrip())


def _follow(probe: Probe, shown: Interval, interval: float, console: Console) -> None:
    staleness = ""
    with _single_keys(), Live(console=console, screen=True, auto_refresh=False) as live:
        while True:
            live.update(Group(*draw(shown, probe.address, staleness, *console.size)), refresh=True)
            if _is_quit_within(interval):
                return
            try:
                shown, staleness = Interval.of_peer(shown.now, probe.stats()), ""
            except Error as error:
                staleness = f"stale: {error}"


@contextmanager
def _single_keys() -> Iterator[None]:
    if not os.isatty(0):
        yield
        return
    settings = termios.tcgetattr(0)
    tty.setcbreak(0)
    try:
        yield
    finally:
        termios.tcsetattr(0, termios.TCSAFLUSH, settings)


def _is_quit_within(seconds: float) -> bool:
    keyboards = [0] if os.isatty(0) else []
    deadline = time.monotonic() + seconds
    while (left := deadline - time.monotonic()) > 0:
        # A signal that another thread takes is acted on only when this wakes.
        if select.select(keyboards, [], [], min(left, 0.2))[0] and os.read(0, 1) in b"qQ":
            return True
    return False
