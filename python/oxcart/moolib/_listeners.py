"""moolib's addresses, and where an Rpc listens: as told, and by itself so that it can be found."""

import gc
import hashlib
import ipaddress
import os
import socket
from contextlib import suppress

import oxcart
from oxcart.moolib import _log

_OPT_OUT = "OXCART_MOOLIB_INSECURE"
OPT_OUT_HELP = (
    "admit other hosts and users with no OXCART_TOKEN: whoever connects can run code here"
)


def opt_out() -> None:
    """Through the environment, so that child processes do too."""
    os.environ[_OPT_OUT] = "1"


def has_opted_out() -> bool:
    return os.environ.get(_OPT_OUT) == "1"


def native_address(address: str, any_host: str) -> str:
    """`any_host` stands in where the address has only a port."""
    if address.startswith("ipc://"):  # The name need not be a path, and is the same for the host.
        return f"unix:///tmp/oxcart-ipc-{hashlib.sha256(address.encode()).hexdigest()[:32]}"
    rest = address.strip().removeprefix("tcp://")
    host, _, port = rest.rpartition(":")
    if "://" in rest or not port.isdecimal() or int(port) >= 1 << 16:
        raise RuntimeError(
            f"bad address {address!r}: use host:port, [v6]:port, tcp://host:port, a port from 0 to "
            "65535, or ipc://name"
        )
    return f"{any_host if host in ('', '*') else host}:{int(port)}"


def _is_tcp(address: str) -> bool:
    return not address.startswith("unix://")


def _ip_of(address: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    """None for a Unix socket, and for a host that has no address at present."""
    if not _is_tcp(address):
        return None
    try:
        found = socket.getaddrinfo(address.rpartition(":")[0].strip("[]"), None)
    except socket.gaierror:
        return None
    return ipaddress.ip_address(found[0][4][0])


class Listeners:
    """Those of one peer. Addresses are native ones.

    moolib lets several Rpcs listen on one port. Here the first takes every connection, and the
    others stand by until it has gone.
    """

    def __init__(self, peer: oxcart.Peer, insecure: bool) -> None:
        self._peer = peer
        self._may_listen_widely = insecure or peer._has_token()
        self._has_tcp = False  # Whether it was told to listen on a port.
        self._automatic: set[str] = set()
        self._standing_by: set[str] = set()
        self._claims: list[socket.socket] = []

    def listen(self, address: str) -> None:
        ip = _ip_of(address)
        if ip is not None and not ip.is_loopback:
            self._check_guarded(f"{address} is beyond loopback")
        if ip is None or address.endswith(":0"):
            self._peer.listen(address)
        else:
            self._listen_or_stand_by(address)
        self._has_tcp |= _is_tcp(address)

    def become_reachable(self, dialled: str) -> None:
        """For the other peers that dial the same address."""
        if self._has_tcp:
            return
        ip = _ip_of(dialled)
        if not _is_tcp(dialled) or (ip is not None and (ip.is_loopback or ip.is_unspecified)):
            address = "127.0.0.1:0"
        else:
            self._check_guarded(
                f"to be found by the peers of {dialled}, it listens beyond loopback"
            )
            address = "[::]:0" if ip is not None and ip.version == 6 else "0.0.0.0:0"
        if address not in self._automatic:
            self._peer.listen(address)
            self._automatic.add(address)

    def take_over_free_ports(self) -> None:
        for address in list(self._standing_by):
            with suppress(OSError, ValueError, oxcart.Error):
                self._peer.listen(address)
                self._standing_by.remove(address)
                self._claim(address)

    def close(self) -> None:
        self._standing_by.clear()
        while self._claims:
            self._claims.pop().close()

    def _listen_or_stand_by(self, address: str) -> None:
        if not self._claim(address):
            gc.collect()  # The holder may be an Rpc that nothing refers to any more.
            if not self._claim(address):
                _log.info(f"another Rpc listens on {address}; this one takes over when it has gone")
                self._standing_by.add(address)
                return
        try:
            self._peer.listen(address)
        except BaseException:
            self._claims.pop().close()
            raise

    def _claim(self, address: str) -> bool:
        """Shows Rpcs in any process that the port is an Rpc's. Nothing can connect to the mark."""
        mark = socket.socket(socket.AF_UNIX)
        try:
            mark.bind(f"\0oxcart-moolib-{address[-90:]}")
        except OSError:
            mark.close()
            return False
        self._claims.append(mark)
        return True

    def _check_guarded(self, reason: str) -> None:
        if not self._may_listen_widely:
            raise RuntimeError(
                f"an Rpc unpickles what it receives, and {reason}, where anyone could make it run "
                "code. Set OXCART_TOKEN to one secret for all peers. On a network that you trust, "
                f"opt out with {_OPT_OUT}=1, or --insecure after python -m oxcart.moolib"
            )
