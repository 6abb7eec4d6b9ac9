"""`oxcart top`."""

import json
import os
import select
import sys
import termios
import time
import tty
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial

from rich.console import Console, Group
from rich.live import Live
from rich.text import Text

from oxcart._cli.fleet import Fleet, Sample
from oxcart._cli.interval import Interval
from oxcart._cli.probe import Probe, Stats
from oxcart._cli.view import draw, draw_fleet
from oxcart._errors import Error

# Draws a screen of this width and height.
_Screen = Callable[[int, int], list[Text]]
# Seconds for which a screen waits for a fleet's answers. Later ones are on the next.
_ANSWERS_WITHIN = 0.25


def top(address: str, globs: Sequence[str], timeout: float, interval: float, as_json: bool) -> None:
    """Draws until it is stopped. Without a terminal it draws one interval."""
    with Probe("top", address, timeout, "tcp") as probe:
        fleet = Fleet(probe, globs) if globs else None
        if as_json:
            print(json.dumps(_fleet_stats(fleet) if fleet else probe.stats(), indent=2))
            return
        console = Console()
        is_live = console.is_terminal and not console.is_dumb_terminal
        screens = _of_fleet(fleet, probe, is_live) if fleet else _of_peer(probe, is_live)
        screen = next(screens)
        if not is_live:
            time.sleep(interval)
            for line in next(screens)(console.width, sys.maxsize):
                print(line.plain.rstrip())
            return
        with _single_keys(), Live(console=console, screen=True, auto_refresh=False) as live:
            while True:
                live.update(Group(*screen(*console.size)), refresh=True)
                if _is_quit_within(interval):
                    return
                screen = next(screens)


def _of_peer(probe: Probe, is_live: bool) -> Iterator[_Screen]:
    shown, staleness = Interval.of_peer({}, probe.stats()), ""
    while True:
        yield partial(draw, shown, probe.address, staleness)
        try:
            shown, staleness = Interval.of_peer(shown.now, probe.stats()), ""
        except Error as error:
            if not is_live:
                raise
            staleness = f"stale: {error}"


def _of_fleet(fleet: Fleet, probe: Probe, is_live: bool) -> Iterator[_Screen]:
    title = f"{' '.join(fleet.globs)} through {probe.address}"
    while True:
        sample = fleet.sample(_ANSWERS_WITHIN) if is_live else _whole_sample(fleet)
        yield partial(draw_fleet, sample, title, fleet.lack(sample))


def _whole_sample(fleet: Fleet) -> Sample:
    sample = fleet.sample()
    if lack := fleet.lack(sample):
        raise ValueError(lack)
    return sample


def _fleet_stats(fleet: Fleet) -> dict[str, Stats]:
    sample = _whole_sample(fleet)
    answers = {name: interval.now for name, interval in sample.intervals.items()}
    return answers | {name: {"error": problem} for name, problem in sample.problems.items()}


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
