"""What `oxcart doctor` finds out by linking to an address."""

import time
from collections.abc import Callable, Iterator
from functools import partial
from statistics import median, quantiles

import numpy as np
from numpy.typing import NDArray

from oxcart._calls.remote import Remote
from oxcart._cli import text
from oxcart._cli.findings import Finding
from oxcart._cli.probe import PING, Dialling, Probe
from oxcart._core import DialStep
from oxcart._errors import EncodeError, Error

# The subject of each step, and what to try if it fails.
_STEPS = {
    DialStep.RESOLVE: ("resolve", "Check the host's name, or give its IP address."),
    DialStep.CONNECT: ("connect", "Does the peer listen there? Is a firewall in the way?"),
    DialStep.GREET: ("greet", "Is another program on this port? Is the peer frozen?"),
    DialStep.AUTHENTICATE: (
        "authenticate",
        "OXCART_TOKEN must be the peer's, or unset if it has none. Then be the peer's user.",
    ),
    DialStep.ADMIT: ("link", "The peer's log may say more."),
}
_BULK_BYTES = 8 << 20
_MEASURE_FOR = 0.5  # Seconds.


def check_link(address: str, timeout: float) -> Iterator[Finding]:
    try:
        probe = Probe("doctor", address, timeout, "auto")
    except ValueError as error:
        yield Finding("FAIL", "dial", str(error))
        return
    with probe:
        dialling = probe.dialling()
        for step, (subject, advice) in _STEPS.items():
            if step == dialling.step:
                why = dialling.error.removeprefix(f"{subject}: ") or f"no answer in {timeout:g} s"
                yield Finding("FAIL", subject, why, advice)
                return
            yield Finding("ok", subject, _success(step, dialling, probe))
        try:
            yield from _measure(probe)
        except Error as error:
            yield Finding("FAIL", "call", str(error))


def _success(step: DialStep, dialling: Dialling, probe: Probe) -> str:
    authentication = "the tokens match" if probe.peer._has_token() else "neither end has a token"
    return {
        DialStep.RESOLVE: dialling.endpoint,
        DialStep.CONNECT: "something listens there",
        DialStep.GREET: "it is an Oxcart peer",
        DialStep.AUTHENTICATE: authentication,
        DialStep.ADMIT: f"its name is '{dialling.name}'",
    }[step]


def _measure(probe: Probe) -> Iterator[Finding]:
    remote = probe.remote()
    trips = _time(remote[PING], least=10)
    for link in probe.peer.stats()["links"].values():
        is_encrypted = link["authenticated"] and link["transport"] != "shm"
        yield Finding("ok", "transport", link["transport"] + ", under TLS" * is_encrypted)
    typical, slow = median(trips), quantiles(trips, n=100, method="inclusive")[-1]
    latency = f"{text.duration(typical)} a round trip, p99 {text.duration(slow)}"
    yield Finding("ok", "latency", latency)
    load = _largest_load(remote)
    rate = load.nbytes / median(_time(partial(remote[PING], load), least=2))
    yield Finding(
        "ok", "bandwidth", f"{text.size(rate)}/s to it, in {text.size(load.nbytes)} calls"
    )


def _largest_load(remote: Remote) -> NDArray[np.uint8]:
    """It grows from small, so that neither a slow link nor a low limit fails the check."""
    load: NDArray[np.uint8] = np.ones(64, np.uint8)
    while load.nbytes < _BULK_BYTES:
        larger = load.repeat(2)
        try:
            if _seconds_of(partial(remote[PING], larger)) > _MEASURE_FOR:
                return larger
        except EncodeError:
            break
        load = larger
    return load


def _time(call: Callable[[], object], least: int) -> list[float]:
    call()
    samples: list[float] = []
    end = time.perf_counter() + _MEASURE_FOR
    while len(samples) < least or time.perf_counter() < end:
        samples.append(_seconds_of(call))
    return samples


def _seconds_of(call: Callable[[], object]) -> float:
    start = time.perf_counter()
    call()
    return time.perf_counter() - start
