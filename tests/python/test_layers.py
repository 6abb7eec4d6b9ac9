"""The C++ keeps to its layers: includes go only downward, and folders form no cycle."""

import graphlib
import itertools
import re
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]

# Each layer, and the others that it may include.
BELOW = {
    "base": set(),
    "rpc": {"base"},
    "tree": {"base"},
    "batching": {"base", "tree"},
    "src": {"base", "rpc", "tree", "batching"},
    "libtorch": {"base", "rpc", "tree", "batching", "src"},
    "python/bindings": {"base", "rpc", "tree", "batching", "src"},
}
# The adapter, its tests and its fuzzer. Those in tests/install, like examples/ and bench/, are
# users' programs.
MAY_USE_TORCH = ("libtorch", "tests/libtorch", "tests/fuzz/tensors.cc", "tests/install")

INCLUDE = re.compile(r'^\s*#\s*include\s*([<"])(.+?)[>"]', re.MULTILINE)
# A public header gives the users of the adapter its part too, and the core never sees that.
FOR_THE_ADAPTER = re.compile(r"^#ifdef OXCART_LIBTORCH$.*?^#(else|endif)", re.MULTILINE | re.DOTALL)
TORCH_HEADER = re.compile(r"(ATen|c10|torch)/")


def sources(folder: Path) -> list[Path]:
    return sorted(path for path in folder.rglob("*") if path.suffix in (".h", ".cc", ".cu"))


def includes(root: Path) -> Iterator[tuple[str, Path, Path | str]]:
    """Each file's layer, the file, and a header of the project or the name of a missing one."""
    shared = [root / layer / part for layer in BELOW for part in ("include", "internal")]
    for layer in BELOW:
        for source in sources(root / layer):
            for quote, name in INCLUDE.findall(FOR_THE_ADAPTER.sub("", source.read_text())):
                if quote == "<" and not name.startswith("oxcart/"):
                    continue
                places = (folder / name for folder in (source.parent, root / layer, *shared))
                header = next((place.resolve() for place in places if place.is_file()), None)
                yield layer, source.relative_to(root), header.relative_to(root) if header else name


def upward_includes(root: Path) -> list[str]:
    """Also those of another layer's private headers, which are found nowhere."""
    return [
        f"{source} includes {header}"
        for layer, source, header in includes(root)
        if isinstance(header, str) or not any(map(header.is_relative_to, {layer} | BELOW[layer]))
    ]


def folder_of(path: Path) -> Path:
    """A layer's public headers count as one folder, and so do its internal ones."""
    return Path(*path.parts[:2]) if path.parts[1] in ("include", "internal") else path.parent


def cycle(root: Path) -> list[str]:
    """The includes that make up one cycle between folders, if there is any."""
    uses: dict[Path, dict[Path, str]] = defaultdict(dict)
    for _, source, header in includes(root):
        if isinstance(header, Path) and folder_of(source) != folder_of(header):
            uses[folder_of(source)][folder_of(header)] = f"{source} includes {header}"
    try:
        graphlib.TopologicalSorter(uses).prepare()
    except graphlib.CycleError as error:
        return [uses[user][used] for used, user in itertools.pairwise(error.args[1])]
    return []


def torch_includes(root: Path) -> list[str]:
    adapters = {
        path.relative_to(folder) for folder in root.glob("libtorch/in*") for path in sources(folder)
    }
    return [
        f"{source.relative_to(root)} includes {name}"
        for top in (*BELOW, "tests")
        for source in sources(root / top)
        if not any(source.is_relative_to(root / folder) for folder in MAY_USE_TORCH)
        for _, name in INCLUDE.findall(FOR_THE_ADAPTER.sub("", source.read_text()))
        if TORCH_HEADER.match(name) or Path(name) in adapters
    ]


def test_includes_go_only_downward():
    found = upward_includes(ROOT)
    assert not found, "\n".join(found)


def test_folders_form_no_cycle():
    found = cycle(ROOT)
    assert not found, "\n".join(found)


def test_only_the_adapter_includes_torch():
    found = torch_includes(ROOT)
    assert not found, "\n".join(found)


@pytest.mark.parametrize(
    ("check", "files"),
    [
        (upward_includes, {"rpc/a.cc": '"oxcart/b.h"', "tree/include/oxcart/b.h": "<set>"}),
        (upward_includes, {"src/a.cc": '"net/b.h"', "rpc/net/b.h": "<set>"}),
        (upward_includes, {"base/a.cc": '"../rpc/b.h"', "rpc/b.h": "<set>"}),
        (cycle, {"src/a/a.h": '"b/b.h"', "src/b/b.h": '"c.h"', "src/c.h": '"a/a.h"'}),
        (torch_includes, {"tests/runtime/a.cc": "<c10/core/Device.h>"}),
        (torch_includes, {"tests/a.cc": '"oxcart/b.h"', "libtorch/include/oxcart/b.h": "<set>"}),
    ],
)
def test_each_check_finds_a_breach(tmp_path, check, files):
    for name, header in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"#include {header}\n")
    assert check(tmp_path.resolve())
