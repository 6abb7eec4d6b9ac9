"""Answers `import moolib` with Oxcart's layer."""

import sys

import oxcart.moolib

sys.modules[__name__] = oxcart.moolib
