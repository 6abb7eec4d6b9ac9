"""What the install tests share: commands, environments, and the checks of an installed package."""

import json
import os
import shutil
import subprocess
import sys
from importlib import metadata
from pathlib import Path

from packaging.requirements import Requirement

CHECKOUT = Path(__file__).resolve().parents[2]
IMPORT_ORDERS = ["oxcart, torch", "torch, oxcart"]

ROUND_TRIP = """
import json, sys
import {modules}
from oxcart._core import build_info

with oxcart.Peer("server") as server, oxcart.Peer("client") as client:
    server.define("double", lambda x: {{"y": 2 * x}}, batch=oxcart.Batching(max_size=4))
    client.connect(server.listen("127.0.0.1:0"))
    reply = client.call("server", "double", {library}.arange(3))["y"]
seen = {{"reply": reply.tolist(), "library": type(reply).__module__, "file": oxcart.__file__}}
print(json.dumps(seen | build_info()))
"""


def run(*command, fails=False, env=None, cwd="/", stdin=""):
    """Returns the command's stdout, or its stdout and stderr if it is meant to fail."""
    inherited = {k: v for k, v in os.environ.items() if k not in ("PYTHONPATH", "VIRTUAL_ENV")}
    done = subprocess.run(
        command, env=inherited | (env or {}), cwd=cwd, input=stdin, capture_output=True, text=True
    )
    output = done.stdout + done.stderr
    assert (done.returncode != 0) == fails, f"{command} gave {done.returncode}:\n{output}"
    return output if fails else done.stdout


def only_complaint(output):
    """The one line in which the build says why it stopped."""
    lines = [line.strip() for line in output.splitlines() if line.strip().startswith("oxcart: ")]
    assert len(lines) == 1, output
    assert "Building CXX" not in output
    assert "Traceback" not in output
    return lines[0]


def copy_checkout(folder):
    """The sources with no build products, so that a build leaves the checkout alone."""
    products = [".*", "build", "dist", "*.egg-info", "__pycache__"]
    products += ["*.so", "_prefix"]
    return shutil.copytree(CHECKOUT, folder, ignore=shutil.ignore_patterns(*products))


def build_wheel(folder, env=None):
    """As `make wheels` does, for the running Python, from a copy of the sources in `folder`."""
    source = copy_checkout(folder / "source")
    run(sys.executable, "build_backend/wheels.py", sys.executable, cwd=source, env=env)
    (wheel,) = source.glob("dist/*.whl")
    return wheel


def dependencies_of(name, extras=()):
    for requirement in map(Requirement, metadata.requires(name) or []):
        marker = requirement.marker
        if marker is None or any(marker.evaluate({"extra": extra}) for extra in ("", *extras)):
            if requirement.name != name:  # An extra may be made of others.
                yield metadata.distribution(requirement.name)
            yield from dependencies_of(requirement.name, requirement.extras)


class Environment:
    """A virtual or conda environment."""

    def __init__(self, root):
        self.root = root
        self.python = root / "bin/python"

    @classmethod
    def create(cls, root):
        run(sys.executable, "-m", "venv", root)
        return cls(root)

    def pip(self, *arguments, **options):
        return run(self.python, "-m", "pip", *arguments, **options)

    def evaluate(self, code, **options):
        return run(self.python, "-c", code, **options).strip()

    def add_to_path(self, folder):
        """Makes the packages in `folder` count as installed. pip cannot remove or change them."""
        site = self.evaluate("import sysconfig; print(sysconfig.get_path('purelib'))")
        Path(site, f"{folder.name}.pth").write_text(f"{folder}\n")

    def borrow_dependencies(self, *extras):
        """Links in what oxcart declares that it needs, and no more, from the running Python."""
        borrowed = self.root / "borrowed"
        borrowed.mkdir()
        for distribution in {d.name: d for d in dependencies_of("oxcart", extras)}.values():
            for name in {file.parts[0] for file in distribution.files} - {"..", "__pycache__"}:
                if not (borrowed / name).exists():
                    (borrowed / name).symlink_to(distribution.locate_file(name))
        self.add_to_path(borrowed)
        return self

    def assert_oxcart_works(self, modules):
        """Imports `modules` in that order, and makes a call with this environment's oxcart."""
        library = "torch" if "torch" in modules else "numpy"
        seen = json.loads(self.evaluate(ROUND_TRIP.format(modules=modules, library=library)))
        assert Path(seen["file"]).is_relative_to(self.root)
        assert seen["reply"] == [0, 2, 4]
        assert seen["library"] == library
        assert Path(seen["libuv_path"]).name.startswith("libuv")
