"""Reads a function's parameters, whatever its annotations name."""

import inspect
import sys
from functools import partial

if sys.version_info >= (3, 14):
    from annotationlib import Format

    # By default it would evaluate them, and fail on a name that only type checkers import.
    signature = partial(inspect.signature, annotation_format=Format.FORWARDREF)
else:
    signature = partial(inspect.signature)
