"""Python and a C++ program, which uses the typed API, as each other's peers."""

import os
import subprocess
from collections import OrderedDict
from pathlib import Path

import numpy as np
import pytest
import torch
from support.compare import assert_same
from support.corpus import CORPUS, DTYPES, LAYOUTS, VIEWS, Point, Sample
from support.waiting import PATIENCE
from tensordict import TensorDict

import oxcart

PROGRAM = Path(__file__).parents[2] / "build/dev/tests/typed_peer"
TOKEN = "a secret of both languages"


@pytest.fixture(scope="module", params=["auto", "tcp"])
def peer(request):
    with oxcart.Peer("broker", timeout=PATIENCE, transport=request.param, token=TOKEN) as peer:
        peer.define("echo", lambda x: x)
        environment = {**os.environ, "OXCART_TOKEN": f" {TOKEN}\n"}
        streams = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
        with subprocess.Popen([PROGRAM, peer.listen()], env=environment, **streams) as program:
            yield peer
            assert program.communicate(timeout=PATIENCE) == (b"", b"")
        assert program.returncode == 0


@pytest.fixture
def cpp(peer):
    return peer.remote("cpp")


@pytest.mark.parametrize("name", CORPUS)
def test_the_corpus_passes_through_cpp_both_ways(cpp, name):
    assert_same(cpp.tree(CORPUS[name]()), CORPUS[name]())
    assert_same(cpp.relay(CORPUS[name]()), CORPUS[name]())


ONLY_PYTHONS = [name for name in LAYOUTS if name.startswith(("quantized", "nested-jagged"))]


@pytest.mark.parametrize(
    "name", [*VIEWS, *(name for name in LAYOUTS if name not in ONLY_PYTHONS), *map(str, DTYPES)]
)
def test_the_corpus_s_tensors_become_cpp_tensors(cpp, name):
    tensors = CORPUS[name]()
    assert_same(cpp["tensors" if isinstance(tensors, list) else "tensor"](tensors), tensors)


@pytest.mark.parametrize("name", ["floats", "complex", "strings", "bytes"])
def test_the_corpus_s_plain_values_become_cpp_values(cpp, name):
    assert_same(cpp[name](CORPUS[name]()), CORPUS[name]())


SAMPLE = {"data": torch.ones(2), "label": None}


@pytest.mark.parametrize(
    ("function", "given", "expected"),
    [
        ("tensor", np.arange(3, dtype=np.int16), torch.arange(3, dtype=torch.int16)),
        ("tensor", [[1, 2], (3, 4)], torch.tensor([[1, 2], [3, 4]])),
        ("tensor", [1, 2.5, True, np.float64(4)], torch.tensor([1, 2.5, 1, 4])),
        ("tensor", [True], torch.tensor([True])),
        ("tensor", [[], []], torch.tensor([[], []])),
        ("tensor", 3, torch.tensor(3)),
        ("tensors", torch.eye(2), list(torch.eye(2))),
        ("floats", np.array([0.5, 2], np.float32), [0.5, 2.0]),
        ("floats", (1, torch.tensor(2.0), np.int8(3)), [1.0, 2.0, 3.0]),
        ("numbers", [True, -128, 2**64 - 1], (True, -128, 2**64 - 1)),
        ("numbers", (np.True_, torch.tensor(5), np.uint64(2**63)), (True, 5, 2**63)),
        ("map", OrderedDict({(1, "a"): 2, (2, "b"): "c"}), {(1, "a"): 2, (2, "b"): "c"}),
        ("sample", {"data": torch.ones(2)}, SAMPLE),
        ("sample", Sample([1.0, 1.0], "cat"), {**SAMPLE, "label": "cat"}),
        ("sample", TensorDict({"data": torch.ones(2)}, [2]), SAMPLE),
    ],
)
def test_what_python_programs_write_suits_cpp_types(cpp, function, given, expected):
    assert_same(cpp[function](given), expected)


def test_a_padded_keeps_its_form(cpp):
    items = [torch.ones(2, 1), torch.ones(2, 3)]
    back = cpp.padded(oxcart.pad(items, dims=1, side="left", batch_first=False))
    assert_same(back.unpad(), items)


@pytest.mark.parametrize(
    ("function", "given", "message"),
    [
        ("tensor", "abc", "'x' must be a tensor, not 'abc'"),
        ("tensor", np.array(["a"]), "'x' must be a tensor, not '<U1' of shape (1,)"),
        ("tensor", [[1, 2], [3]], "'x.1' must be a list of 2, not a list of 1"),
        ("tensor", [1, None], "'x.1' must be a real number of at most 64 bits, not None"),
        ("tensors", torch.empty(2**40, 0), "'x' must be a list of fewer empty rows"),
        ("numbers", (True, 128, 0), "'x.1' must be an int from -128 to 127, not 128"),
        ("numbers", (True, 1, -1), f"'x.2' must be an int from 0 to {2**64 - 1}, not -1"),
        ("numbers", (True, 1, 2**64), f"'x.2' must be an int from 0 to {2**64 - 1}, not <int"),
        ("numbers", (True, 1.0, 1), "'x.1' must be an int, not 1.0"),
        ("numbers", (1, 1, 1), "'x.0' must be a bool, not 1"),
        ("numbers", (True, 1), "'x' must be a tuple of 3, not a tuple of 2"),
        ("floats", {"a": 1}, "'x' must be a list, not a dict"),
        ("floats", torch.ones(1, 2), "'x.0' must be a float, not float32 of shape (2,)"),
        ("map", {(1, 2): 0}, "'x.<key>.1' must be a str, not 2"),
        ("map", {(1, "a"): 0.5}, "'x.(1, 'a')' must be one of its variant's alternatives, not 0.5"),
        ("sample", {"label": "cat"}, "'x' lacks the field 'data'"),
        ("sample", Point(1, 2), "'x.x' is none of the fields 'data', 'label'"),
        ("sample", {"data": 1, "label": 2}, "'x.label' must be a str, not 2"),
        ("padded", torch.ones(2), "'x' must be a Padded, not float32 of shape (2,)"),
    ],
)
def test_a_mismatch_names_the_argument(cpp, function, given, message):
    with pytest.raises(oxcart.RemoteError) as caught:
        cpp[function](given)
    assert caught.value.type_name == "TypeError"
    assert f"{function}() argument {message}" in str(caught.value)


@pytest.mark.parametrize("name", ONLY_PYTHONS)
def test_tensors_that_only_python_composes_are_refused_as_tensors(cpp, name):
    given = CORPUS[name]()
    with pytest.raises(oxcart.RemoteError, match="'x' must be a tensor that C"):
        cpp.tensor(given[0] if isinstance(given, list) else given)


def test_exceptions_cross_both_ways(peer, cpp):
    peer.define("raises", lambda: {}["missing"])
    peer.define("succeeds", lambda: None)
    type_name, message, traceback = cpp.error_of("raises")
    assert (type_name, message) == ("KeyError", "'missing'")
    assert "test_cpp_peer.py" in traceback
    with pytest.raises(oxcart.RemoteError, match="std::logic_error: it succeeded"):
        cpp.error_of("succeeds")


def test_topics_cross_both_ways(peer, cpp):
    peer.publish("samples", Sample(torch.zeros(2), "cat"), version=7)
    assert cpp.next_value("samples") == 7
    value = peer.subscribe("cpp", "samples").wait(timeout=PATIENCE)
    assert_same(value, (7, {**SAMPLE, "label": "cat"}))


def test_a_group_has_members_of_both_languages(peer, cpp):
    oxcart.Broker(peer)
    theirs = cpp.sum.submit("group", {"x": torch.ones(3)})
    group = oxcart.Group(peer, "group")
    group.wait(2, PATIENCE)
    assert_same(group.all_reduce({"x": torch.ones(3)}).result(), {"x": torch.full((3,), 2.0)})
    assert_same(theirs.result(), {"x": torch.full((3,), 2.0)})
