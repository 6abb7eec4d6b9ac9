"""An earlier release's side of `make compat`. It takes orders on stdin, and answers on stdout."""

import json
import sys

import oxcart
from compat.exchanges import LIVE_EXCHANGES


def play_part(name, address, options):
    """It is the guest if there is an address to dial, and otherwise the host."""
    exchange = LIVE_EXCHANGES[name]
    with oxcart.Peer("guest" if address else "broker", **options) as peer:
        if address:
            peer.connect(address)
            kept = exchange.guest(peer)
        else:
            kept = exchange.prepare(peer)
            print(peer.listen(), flush=True)
            exchange.host(kept)
        print("finished", flush=True)
        sys.stdin.readline()  # The other side has finished too.


if __name__ == "__main__":
    print(oxcart.__file__, flush=True)
    play_part(**json.loads(sys.argv[1]))
