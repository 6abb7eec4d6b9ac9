"""The reference lists the public names, and no others, with their true signatures."""

import dataclasses
import inspect
import operator
import pkgutil
import re
from pathlib import Path

import pytest
import torch

import oxcart
import oxcart.metrics

PAGE = (Path(__file__).parents[2] / "docs/python-reference.md").read_text()
ENTRY = re.compile(r"`([\w.]+)(\(.*?\))?`")
ROWS = [
    (name, written, dict(ENTRY.findall(members)))
    for names, members in re.findall(r"^\| (`.*?`) \|(.*)\|$", PAGE, re.MULTILINE)
    for name, written in ENTRY.findall(names)
]
ATTRIBUTES_OF_ERRORS = {
    "Error": set(vars(oxcart.Error())),
    "RemoteError": set(vars(oxcart.RemoteError("E"))) - set(vars(oxcart.Error())),
    "EnvError": set(vars(oxcart.EnvError())) - set(vars(oxcart.Error())),
}


def public(names):
    return {name for name in names if not name.startswith("_")}


def parameters(function):
    every = inspect.signature(function).parameters.values()
    return [(each.name, each.kind, each.default) for each in every if each.name != "self"]


def parse(written):
    return parameters(eval(f"lambda {written[1:-1]}: 0", {"torch": torch, "Limits": oxcart.Limits}))


def test_every_name_is_listed_once():
    assert sorted(name for name, *_ in ROWS) == sorted([*oxcart.__all__, "metrics.Collector"])


def test_nothing_else_looks_public():
    modules = public(module.name for module in pkgutil.iter_modules(oxcart.__path__))
    assert modules == {"metrics", "moolib"}
    assert public(dir(oxcart)) - modules == set(oxcart.__all__)


@pytest.mark.parametrize(("name", "written", "members"), ROWS, ids=[row[0] for row in ROWS])
def test_a_row_is_true_and_whole(name, written, members):
    subject = operator.attrgetter(name)(oxcart)
    if written:
        assert parse(written) == parameters(subject)
    if not inspect.isclass(subject):
        return

    foreign = [base for base in subject.__mro__ if not base.__module__.startswith("oxcart")]
    own = public(dir(subject)) - {member for base in foreign for member in dir(base)}
    if dataclasses.is_dataclass(subject):
        own |= {field.name for field in dataclasses.fields(subject)}
        own -= {parameter for parameter, *_ in parse(written)} if written else set()
    if subject is oxcart.metrics.Collector:
        own -= {"describe"}  # For the registry.
    assert set(members) == own | ATTRIBUTES_OF_ERRORS.get(name, set())

    for member, signature in members.items():
        if signature and inspect.isfunction(method := getattr(subject, member)):
            assert parse(signature) == parameters(method)
