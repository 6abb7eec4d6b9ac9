"""Matches peers' names as the core does. Python's fnmatch reads `[^a]` as the opposite."""

import ctypes
import os

_FNM_NOESCAPE = 2
_libc = ctypes.CDLL(None)


def matches(name: str, glob: str) -> bool:
    return not _libc.fnmatch(os.fsencode(glob), os.fsencode(name), _FNM_NOESCAPE)
