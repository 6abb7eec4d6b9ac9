"""Does what the interpreter does at exit, for a process that ends without that.

An env worker would be slow to unload torch. An actor may have threads that never end.
"""

import atexit
import ctypes
import gc
import io
import os
import stat
import sys
import threading
from contextlib import suppress
from typing import NoReturn

_PLAIN_FILES = io.TextIOWrapper, io.BufferedWriter, io.BufferedRandom, io.FileIO


def disown_inherited() -> None:
    """Keeps a fork of a program from running that program's exit handlers or closing its files."""
    # The older handlers would run after this. To drop them would free what they alone refer to.
    atexit.register(_write_out_and_exit, with_c_streams=False)
    gc.freeze()


def join_threads() -> None:
    """Joins executors and all threads but daemons, as multiprocessing does in its children."""
    threading._shutdown()  # type: ignore[attr-defined]


def finalize() -> NoReturn:
    """Runs the exit handlers, writes out the files, and ends the process."""
    atexit._run_exitfuncs()
    _write_out_and_exit(with_c_streams=True)


def _write_out_and_exit(with_c_streams: bool) -> NoReturn:
    try:
        flush_files()  # A collection may close a file before the buffer that is in front of it.
        gc.collect()
        for file in _open_files():
            if not isinstance(file, _PLAIN_FILES):  # A compressed one has an end to write.
                with suppress(OSError, ValueError):
                    file.close()
        flush_files()
        if with_c_streams:
            ctypes.CDLL(None).fflush(None)
    finally:
        os._exit(0)


def flush_files() -> None:
    for file in _open_files():
        with suppress(OSError, ValueError):
            file.flush()
    flush_output()


def flush_output() -> None:
    for stream in sys.stdout, sys.stderr:
        with suppress(AttributeError, ValueError, OSError):  # It may be missing or closed.
            stream.flush()


def _open_files() -> list[io.IOBase]:
    """The regular files that are open for writing. A pipe or a socket could block for ever."""
    objects = gc.get_objects()
    kinds = {kind for kind in set(map(type, objects)) if issubclass(kind, io.IOBase)}
    return [each for each in objects if type(each) in kinds and _writes_to_disk(each)]


def _writes_to_disk(file: io.IOBase) -> bool:
    with suppress(Exception):  # It may be closed, half made, or in memory.
        return file.writable() and stat.S_ISREG(os.fstat(file.fileno()).st_mode)
    return False
