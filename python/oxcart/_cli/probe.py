"""A peer of the command's own, which reaches another by its address alone."""

import logging
import secrets
import tempfile
import time
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from typing import Any, Literal, Self, TypeAlias

from oxcart import _core
from oxcart._calls.peer import Peer
from oxcart._calls.remote import Remote
from oxcart._core import DialStep
from oxcart._errors import AuthError, Error, PeerLost, Timeout

Stats: TypeAlias = dict[str, Any]

STATS = "oxcart/stats/inspector"
PING = "oxcart/ping/inspector"


@dataclass(frozen=True)
class Dialling:
    """How far the last attempt came. There is no `error` if it is linked, or still trying."""

    step: DialStep
    error: str
    endpoint: str
    peer: bytes

    @property
    def name(self) -> str:
        return self.peer.decode(errors="backslashreplace")


class Probe:
    """It follows the address: if another peer comes to listen there, that one is asked."""

    def __init__(
        self, command: str, address: str, timeout: float, transport: Literal["auto", "tcp"]
    ) -> None:
        self.address = address.strip()
        self.timeout = timeout
        name = f"oxcart-{command}-{secrets.token_hex(4)}"
        # It serves nothing, so it may ask any peer that admits it.
        self.peer = Peer(name, timeout=timeout, transport=transport, insecure=True)
        self._folders = ExitStack()
        logging.getLogger("oxcart").addFilter(self._is_news)
        try:
            self.peer.connect(address)
        except BaseException:
            self.close()
            raise

    def listen(self) -> None:
        """Lets peers of this host dial the probe, if they do not listen themselves."""
        if self.peer._has_token():
            self.peer.listen()
        else:  # It would admit other users, and tell them the names of the peers that it asks.
            folder = self._folders.enter_context(tempfile.TemporaryDirectory(prefix="oxcart-"))
            self.peer.listen(f"unix://{folder}/socket")

    def dialling(self) -> Dialling:
        """Waits for the first attempt to end, or for the timeout."""
        deadline = time.monotonic() + self.timeout
        while True:
            step, error, endpoint, peer = _core.dial_status(self.peer, self.address)
            if step == DialStep.LINKED or error or time.monotonic() >= deadline:
                return Dialling(step, error, endpoint, peer)
            time.sleep(0.005)

    def remote(self) -> Remote:
        """Raises unless it is linked."""
        dialling = self.dialling()
        if dialling.step == DialStep.AUTHENTICATE:
            raise AuthError(f"cannot link to {self.address}: {dialling.error}; check OXCART_TOKEN")
        if dialling.error:
            raise Error(f"cannot link to {self.address}: {dialling.error}")
        if dialling.step != DialStep.LINKED:
            raise Timeout(f"cannot link to {self.address}: no answer in {self.timeout:g} s")
        try:
            return self.peer.remote(dialling.peer.decode())
        except UnicodeDecodeError:
            raise Error(f"cannot call the peer {dialling.peer!r}: its name is not UTF-8") from None

    def stats(self) -> Stats:
        """Those of the other peer."""
        return self.without_own_link(self._ask(STATS))

    def without_own_link(self, stats: Stats) -> Stats:
        """Leaves out another peer's link to this one, and its bytes."""
        if own := stats["links"].pop(self.peer.name, None):
            for key in ("bytes_sent", "bytes_received"):
                stats[key] -= own[key]
        return stats

    def close(self) -> None:
        self.peer.close()
        self._folders.close()
        logging.getLogger("oxcart").removeFilter(self._is_news)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _ask(self, function: str) -> Any:
        """Watches the link, since a call made just as that ends would wait for it to come back."""
        remote = self.remote()
        future = remote[function].submit()
        try:
            while not future.done():
                with suppress(Timeout):
                    future.exception(timeout=0.1)
                if not future.done() and self.remote()._to != remote._to:
                    raise PeerLost(f"another peer now listens at {self.address}")
        finally:
            future.cancel()
        return future.result()

    def _is_news(self, record: logging.LogRecord) -> bool:
        """The commands say themselves why they cannot link."""
        return not record.getMessage().startswith(f"{self.peer.name}: cannot link")
