"""Refuses to load the extension under a torch other than the one it was compiled against.

libtorch has no stable C++ ABI, so the alternative is an undefined symbol or a crash. The build
runs this file by path to record the torch that it used: it must not import the package.
"""

import json
import shlex
import sys
from importlib import metadata
from pathlib import Path
from typing import TypedDict
from urllib.parse import unquote, urlparse

import torch


class TorchBuild(TypedDict):
    """What tells one build of torch from another."""

    version: str
    accelerator: str
    commit: str
    cxx11_abi: bool


def torch_build() -> TorchBuild:
    """Describes the torch that is installed now."""
    accelerator = "CPU only"
    if torch.version.cuda:
        accelerator = f"CUDA {torch.version.cuda}"
    elif torch.version.hip:
        accelerator = f"ROCm {torch.version.hip}"
    return {
        "version": str(torch.__version__),
        "accelerator": accelerator,
        "commit": torch.version.git_version[:12],
        "cxx11_abi": torch.compiled_with_cxx11_abi(),
    }


def check_torch() -> None:
    """Raises ImportError unless the extension was built against the installed torch."""
    record = Path(__file__).with_name("_torch_build.json")
    if not record.exists():
        raise ImportError(f"oxcart's extension is not built in {record.parent}; run: make build")
    built, installed = json.loads(record.read_text()), torch_build()
    if built != installed:
        raise ImportError(
            f"oxcart was built against {describe(built)}, "
            f"but this environment has {describe(installed)}. {_how_to_rebuild()}"
        )


def describe(build: TorchBuild) -> str:
    abi = "C++11" if build["cxx11_abi"] else "pre-C++11"
    return f"torch {build['version']} ({build['accelerator']}, {abi} ABI, commit {build['commit']})"


def _how_to_rebuild() -> str:
    # --no-deps leaves torch alone. --no-cache-dir keeps pip from reusing the stale wheel.
    pip = [sys.executable, "-m", "pip", "install", "--force-reinstall", "--no-deps"]
    source = _installed_from()
    where = "" if source else " in a checkout of oxcart"
    command = shlex.join([*pip, "--no-cache-dir", *(source or ["."])])
    return f"To rebuild it, run{where}:\n    {command}"


def _installed_from() -> list[str] | None:
    """pip's arguments for the source of this install (PEP 610), or None if there is none."""
    distribution = next(iter(metadata.distributions(name="oxcart")), None)
    text = distribution.read_text("direct_url.json") if distribution else None
    if text is None:
        return None
    origin = json.loads(text)
    url = origin["url"]
    if vcs := origin.get("vcs_info"):
        return [f"{vcs['vcs']}+{url}@{vcs['commit_id']}"]
    if not url.startswith("file:"):
        return None if url.endswith(".whl") else [url]
    path = Path(unquote(urlparse(url).path))
    if path.suffix == ".whl" or not path.exists():
        return None
    editable = origin.get("dir_info", {}).get("editable")
    return ["--editable", str(path)] if editable else [str(path)]
