"""Matches peers' names as the core does. Python's fnmatch reads `[^a]` as the opposite."""

import ctypes

_FNM_NOESCAPE = 2
_libc = ctypes.CDLL(None)


def matches(name: str, glob: str) -> bool:
    encoded = (text.encode(errors="surrogateescape") for text in (glob, name))
    return not _libc.fnmatch(*encoded, _FNM_NOESCAPE)
