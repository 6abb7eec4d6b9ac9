"""Child processes, and what /proc says about them."""

import contextlib
import multiprocessing
import os
import traceback
from pathlib import Path

from support.waiting import PATIENCE

MIB = 1 << 20

# Importing torch takes seconds, so children are forked from one process that has done only that.
FORKED = multiprocessing.get_context("forkserver")
# A child that becomes another user may be unable to read what Oxcart imports on its first use.
FORKED.set_forkserver_preload(["torch", "tensordict", "pytest", "oxcart", "oxcart._trees.tensors"])
FRESH = multiprocessing.get_context("spawn")


class Child:
    """Runs `fn(parent, *args)` in another process; `parent` is its end of a two-way pipe."""

    def __init__(self, fn, *args, context=FORKED):
        self.pipe, theirs = context.Pipe()
        self._process = context.Process(target=_run, args=(fn, theirs, args))
        self._process.start()
        self.pid = self._process.pid
        theirs.close()

    def send(self, message):
        self.pipe.send(message)

    def receive(self, timeout=PATIENCE):
        """Returns what the child sends next, or at last what `fn` returns."""
        assert self.pipe.poll(timeout), "the child has hung"
        message = self.pipe.recv()
        if isinstance(message, ChildFailed):
            raise message
        return message

    def signal(self, number):
        os.kill(self.pid, number)

    def kill(self):
        self._process.kill()
        self._process.join()
        self.pipe.close()


class ChildFailed(Exception):
    pass


def _run(fn, parent, args):
    try:
        parent.send(fn(parent, *args))
    except BaseException:
        parent.send(ChildFailed(traceback.format_exc()))


def is_running(pid):
    """False for a zombie too: whether an orphan is reaped depends on the machine's init."""
    try:
        return not _status(pid)["State"].startswith("Z")
    except (FileNotFoundError, ProcessLookupError):
        return False


def resident_bytes(pid):
    """Private and shared memory, leaving out the pages of libraries."""
    status = _status(pid)
    return sum(int(status[kind].removesuffix("kB")) for kind in ("RssAnon", "RssShmem")) * 1024


def descriptor_count(pid):
    return len(os.listdir(f"/proc/{pid}/fd"))


def thread_count(pid):
    """It leaves out the few readers that a peer on four cores or more starts under load."""
    count = 0
    for task in Path(f"/proc/{pid}/task").iterdir():
        with contextlib.suppress(FileNotFoundError, ProcessLookupError):  # It has just ended.
            count += (task / "comm").read_text() != "oxcart-reader\n"
    return count


def cpu_seconds(pid):
    fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")


def shared_mappings(pid):
    """Returns (addresses, file name) for each mapping of writable shared memory."""
    mappings = []
    for line in Path(f"/proc/{pid}/maps").read_text().splitlines():
        span, permissions, *_, name = line.split(maxsplit=5)
        if permissions == "rw-s":
            mappings.append((range(*(int(edge, 16) for edge in span.split("-"))), name))
    return mappings


def is_in_shared_memory(tensor):
    return any(tensor.data_ptr() in addresses for addresses, _ in shared_mappings(os.getpid()))


def _status(pid):
    lines = Path(f"/proc/{pid}/status").read_text().splitlines()
    return {key: value.strip() for key, _, value in (line.partition(":") for line in lines)}
