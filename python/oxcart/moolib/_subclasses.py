"""Subclasses of dict, list and tuple, on their way through a pickle.

moolib sends them as their bases, so programs count on neither end needing the class. Here one keeps
its class if that can be pickled and the receiver can find it, and otherwise arrives as its base.
"""

import copy
import pickle
from dataclasses import dataclass
from typing import Any

from oxcart.moolib._trees import is_container, tuple_of


@dataclass(slots=True)
class _Parted:
    shell: bytes  # The pickle of a tuple's class, or of an emptied list or dict.
    contents: Any

    def __reduce__(self) -> tuple[Any, ...]:
        return _reunited, (self.shell, self.contents)


def parted(node: Any) -> Any:
    """What to pickle in place of `node`."""
    if not is_container(node):
        return node
    contents: Any
    if isinstance(node, dict):
        contents = {key: parted(child) for key, child in node.items()}
    else:
        contents = (list if isinstance(node, list) else tuple)(map(parted, node))
    if type(node) is type(contents):
        return contents
    try:
        shell = _shell_of(node)
    except Exception:  # It is immutable.
        return node
    try:
        return _Parted(pickle.dumps(shell, pickle.HIGHEST_PROTOCOL), contents)
    except Exception:
        return contents


def _shell_of(node: Any) -> object:
    if isinstance(node, tuple):
        return type(node)
    shell = copy.copy(node)
    shell.clear()
    return shell


def _reunited(pickled: bytes, contents: Any) -> Any:
    try:
        shell = pickle.loads(pickled)
    except Exception:
        return contents
    if isinstance(contents, tuple):
        return tuple_of(shell, list(contents))
    if isinstance(contents, list):
        shell.extend(contents)
    else:
        for key, child in contents.items():
            shell[key] = child
    return shell
