"""Starts a new interpreter, since a fork would inherit OpenMP's and CUDA's state."""

import os
import subprocess
import sys

# The parent's script is not run again, so it needs no main guard. Ctrl-C is the parent's to act on.
_BOOTSTRAP = """\
import importlib, signal, sys
signal.signal(signal.SIGINT, lambda *_: None)
_, module, parent, channel, *sys.path[:] = sys.argv
del sys.argv[1:]
importlib.import_module(module).main(int(parent), int(channel))
"""


def start_python(module: str, channel: int, own_group: bool = False) -> subprocess.Popen[bytes]:
    """Runs the module's `main` with this process's id and the descriptor `channel`."""
    arguments = module, os.getpid(), channel, *sys.path
    return subprocess.Popen(
        [sys.executable, "-P", "-c", _BOOTSTRAP, *map(str, arguments)],
        stdin=subprocess.DEVNULL,
        pass_fds=[channel],
        process_group=0 if own_group else None,
    )


def describe_exit(status: int) -> str:
    return f"was killed by signal {-status}" if status < 0 else f"exited with status {status}"
