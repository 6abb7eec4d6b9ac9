"""Runs a broker for moolib programs, until Ctrl-C."""

import argparse
import sys
import time
from contextlib import suppress

from oxcart import moolib
from oxcart.moolib import _listeners

__all__ = ["main"]

_UPDATE_EVERY = 0.25  # Seconds.


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m oxcart.moolib.broker", description=__doc__)
    parser.add_argument(
        "address", nargs="?", default="0.0.0.0:4431", help="to listen on (default: %(default)s)"
    )
    parser.add_argument("--insecure", action="store_true", help=_listeners.OPT_OUT_HELP)
    options = parser.parse_args()
    if options.insecure:
        _listeners.opt_out()

    with suppress(KeyboardInterrupt):
        broker = moolib.Broker()  # Through the module, where programs patch it.
        try:
            broker.listen(options.address)
        except RuntimeError as error:
            sys.exit(f"{parser.prog}: {error}")
        print(f"Broker listening at {options.address}", flush=True)
        while True:
            broker.update()
            time.sleep(_UPDATE_EVERY)


if __name__ == "__main__":
    main()
