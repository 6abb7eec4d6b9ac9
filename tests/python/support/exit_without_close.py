"""Forks as many children as the argument says. Each exits normally in the midst of traffic.

Prints their exit codes. Forking before any peer exists saves importing torch in each.
"""

import asyncio
import gc
import os
import signal
import sys
import threading
import time
from contextlib import suppress

import torch

import oxcart

AT_ONCE = 2


def in_daemon_thread(fn):
    def repeat():
        with suppress(oxcart.Error):  # The peers close at exit.
            while True:
                fn()

    threading.Thread(target=repeat, daemon=True).start()


def start_traffic(transport):
    server, client = oxcart.Peer("server"), oxcart.Peer(transport=transport)
    server.define("echo", lambda x: x)
    server.define("double", lambda x: x * 2, batch=oxcart.Batching(4))
    server.define("nap", asyncio.sleep)
    server.define("stuck", lambda: time.sleep(3600))
    client.connect(server.listen())
    remote = client.remote("server")
    fired = threading.Semaphore(0)

    def call_with_callback():
        future = remote.echo.submit(torch.ones(10_000))
        future.add_done_callback(lambda _: fired.release())
        future.result()

    in_daemon_thread(remote.stuck.submit().result)
    in_daemon_thread(oxcart.Batcher(2).get)
    in_daemon_thread(lambda: remote.double(torch.ones(2)))
    in_daemon_thread(lambda: remote.nap(0.001))
    in_daemon_thread(call_with_callback)
    for _ in range(50):
        fired.acquire()
    return server, client, remote.echo(torch.ones(10_000))


def wait_for_one():
    print(os.waitstatus_to_exitcode(os.wait()[1]), flush=True)


if __name__ == "__main__":
    gc.freeze()  # Spares each child from collecting torch's modules as it exits.
    count = int(sys.argv[1])
    for index in range(count):
        if index >= AT_ONCE:
            wait_for_one()
        if os.fork() == 0:
            signal.alarm(30)  # Turns a hang into an exit code.
            still_referenced = start_traffic("tcp" if index % 2 else "auto")
            sys.exit()
    for _ in range(min(count, AT_ONCE)):
        wait_for_one()
