"""The package's modules form no cycle, whether at load time, in a function, or for typing."""

import ast
from graphlib import TopologicalSorter
from pathlib import Path

import oxcart

ROOT = Path(oxcart.__file__).parent


def name_of(path):
    return ".".join(path.relative_to(ROOT.parent).with_suffix("").parts).removesuffix(".__init__")


MODULES = {name_of(path): path for path in ROOT.rglob("*.py") if "_prefix" not in path.parts}


def imports_of(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, f"{path} has a relative import"
            for alias in node.names:
                member = f"{node.module}.{alias.name}"
                yield member if member in MODULES or member == "oxcart._core" else node.module


def test_modules_form_no_cycle():
    graph = {name: set(imports_of(path)) & MODULES.keys() for name, path in MODULES.items()}
    assert "oxcart._calls.handlers" in graph["oxcart._calls.peer"]
    TopologicalSorter(graph).prepare()  # Its error lists the cycle.
