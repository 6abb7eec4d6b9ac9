"""Runs a moolib program, unedited, on Oxcart."""

import argparse
import runpy
import sys
from pathlib import Path
from types import ModuleType

from oxcart.moolib import _listeners, install


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="python -m oxcart.moolib",
        usage="%(prog)s [--insecure] (SCRIPT | -m MODULE) [ARGUMENT ...]",
        description=__doc__,
    )
    parser.add_argument("--insecure", action="store_true", help=_listeners.OPT_OUT_HELP)
    parser.add_argument("-m", action="store_true", help="run a module, as python -m does")
    parser.add_argument("program", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if not options.program:
        parser.error("name a script, or a module after -m")
    target = options.program[0]
    if not options.m and not Path(target).is_file():
        parser.error(f"there is no file {target!r}")

    if options.insecure:
        _listeners.opt_out()
    if not options.m and not sys.flags.safe_path:
        sys.path[0] = str(Path(target).resolve().parent)
    install()
    sys.argv[:] = options.program
    if options.m:
        runpy.run_module(target, run_name="__main__", alter_sys=True)
    else:
        _run_script(Path(target).absolute())


def _run_script(path: Path) -> None:
    """Unlike with runpy, it stays `__main__` afterwards, for the threads that it has started."""
    script = sys.modules["__main__"] = ModuleType("__main__")
    script.__file__ = str(path)
    exec(compile(path.read_bytes(), path, "exec"), vars(script))


if __name__ == "__main__":
    main()
