"""moolib's addresses and names, in Oxcart's terms."""

import hashlib
import ipaddress
import socket
import string
from functools import lru_cache
from urllib.parse import quote

_PLAIN_IN_NAMES = " " + "".join(sorted(set(string.punctuation) - set("%*?[/")))
_LONGEST_NAME = 255


@lru_cache(maxsize=4096)
def native_name(name: str) -> str:
    """moolib takes any name. Oxcart has globs and reserved prefixes, and takes 1 to 255 bytes."""
    quoted = quote(name, _PLAIN_IN_NAMES, errors="surrogatepass") or "%"
    if len(quoted) <= _LONGEST_NAME:
        return quoted
    digest = hashlib.sha256(quoted.encode()).hexdigest()[:32]
    return f"{quoted[: _LONGEST_NAME - len(digest) - 2]}%%{digest}"  # Quoting never gives %%.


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


def is_tcp(address: str) -> bool:
    return not address.startswith("unix://")


def ip_of(address: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    """Of a native TCP address. None if its host has none at present."""
    try:
        found = socket.getaddrinfo(address.rpartition(":")[0].strip("[]"), None)
    except socket.gaierror:
        return None
    return ipaddress.ip_address(found[0][4][0])
