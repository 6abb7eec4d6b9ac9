"""One suite for every backend."""

import asyncio
import ctypes
import operator
import os
import shutil
import subprocess
import threading
from unittest import mock

import numpy as np
import pytest
import torch
import torch.distributed as dist
from support.compare import assert_same
from support.groups import BACKENDS, await_members
from support.processes import MIB
from support.waiting import PATIENCE, results

import oxcart

DTYPES = [
    *(torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64),
    *(torch.float16, torch.bfloat16, torch.float32, torch.float64),
]


@pytest.fixture(params=BACKENDS)
def backend(request):
    return request.param


@pytest.fixture
def trio(club, backend):
    return club.found(3, backend=backend)


def reduce_all(groups, trees, **options):
    return results([g.all_reduce(tree, **options) for g, tree in zip(groups, trees, strict=True)])


def errors_of(futures):
    return [future.exception(PATIENCE) for future in futures]


@pytest.mark.parametrize("size", [1, 2, 3, 5])
def test_a_tree_is_summed_and_its_input_left_alone(club, backend, size):
    def make(n):
        return {
            "tensors": [torch.full((3, 2), float(n)), (torch.tensor(n), torch.zeros(0, 2))],
            "strided": (torch.arange(12.0) * n).view(3, 4).t()[::2],
            "expanded": torch.tensor([n]).expand(4),
            "array": np.full(2, n, np.float32)[::-1],
            "scalar": np.int32(n),
            "complex": torch.tensor([1 + 2j]) * n,
            "numbers": [n, n / 2, None],
        }

    trees = [make(10**rank) for rank in range(size)]
    for result in reduce_all(club.found(size, backend=backend), trees):
        expected = make(int("1" * size))
        assert_same(result, expected)
    for rank, tree in enumerate(trees):
        assert_same(tree, make(10**rank))
    assert not dist.is_initialized()


def test_every_op_on_every_dtype(trio):
    rows = torch.tensor([[0, 3, 1, 0], [6, 0, 1, 0], [3, 6, 1, 0]])
    trees = [[row.to(dtype) for dtype in DTYPES] for row in rows]
    oracles = {
        "sum": lambda x: x.sum(0, dtype=None if x.dtype == torch.bool else x.dtype),
        "mean": lambda x: x.mean(0) if x.is_floating_point() else x.double().mean(0),
        "min": lambda x: x.amin(0),
        "max": lambda x: x.amax(0),
    }
    for op, oracle in oracles.items():
        for result in reduce_all(trio, trees, op=op):
            assert_same(result, [oracle(rows.to(dtype)) for dtype in DTYPES], op)


def test_plain_numbers_mix(trio):
    trees = [(0, True, 2**62), (0.5, True, 2**62 + 1), (1, False, -(2**62) - 1)]
    assert_same(reduce_all(trio, [t[:2] for t in trees])[0], (1.5, 2))
    assert_same(reduce_all(trio, trees, op="max")[1], (1, True, 2**62 + 1))
    assert_same(reduce_all(trio, [t[:2] for t in trees], op="mean")[2], (0.5, 2 / 3))
    for op in ("min", "max"):
        assert np.isnan(reduce_all(trio, [1.0, np.nan, 2], op=op)).all()
    for error in errors_of([group.all_reduce({"n": 2**62}) for group in trio]):
        assert "the sum at 'n' does not fit" in str(error)


def test_the_mean_of_halves_does_not_overflow(trio):
    large = torch.tensor([60_000.0], dtype=torch.float16)
    assert_same(reduce_all(trio, [large] * 3, op="mean")[0], large)


@pytest.mark.parametrize("op", ["min", "max"])
def test_a_nan_wins_whichever_member_has_it(trio, op):
    floats = [dtype for dtype in DTYPES if dtype.is_floating_point]
    rows = torch.ones(3, 4).fill_diagonal_(torch.nan)
    trees = [[row.numpy(), *(row.to(dtype) for dtype in floats)] for row in rows]
    for result in reduce_all(trio, trees, op=op):
        for leaf in map(torch.as_tensor, result):
            assert leaf.isnan().tolist() == [True, True, True, False]


@pytest.mark.parametrize("dtype", [torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64])
def test_a_sum_of_integers_is_exact_or_refused(club, backend, dtype):
    trio, limits = club.found(3, backend=backend), torch.iinfo(dtype)

    def trees(*columns):
        rows = torch.tensor(columns, dtype=dtype).t()
        return [{"a": torch.ones(2, dtype=dtype), "b": row} for row in rows]

    fitting = [limits.max - 2, 1, 1], [limits.min, 0, 0], [limits.max, -limits.min // 2, limits.min]
    assert reduce_all(trio, trees(*fitting))[1]["b"].tolist() == list(map(sum, fitting))
    for column in [limits.max, 0, 1], [limits.min or limits.max] * 3:
        for error in errors_of([g.all_reduce(t) for g, t in zip(trio, trees(column), strict=True)]):
            assert isinstance(error, oxcart.BatchError)
            assert f"the sum at 'b' does not fit {str(dtype).removeprefix('torch.')}" in str(error)


def test_a_sum_of_halves_is_rounded_once(trio):
    large = torch.tensor([[6e4, 6e4, -6e4], [6e4, -6e4, 6e4], [-6e4, 6e4, 6e4]]).half()
    uneven = torch.ones(3, 3).fill_diagonal_(256).bfloat16()
    for rows in large, uneven:
        assert_same(reduce_all(trio, list(rows))[0], rows.sum(0))


@pytest.mark.parametrize("op", ["sum", "mean", lambda a, b: a.add_(b)])
def test_it_works_under_inference_mode(trio, op):
    with torch.inference_mode():
        totals = reduce_all(trio, [torch.ones(2) for _ in trio], op=op)
    assert totals[0].tolist() == [1 if op == "mean" else 3] * 2


def test_a_function_runs_with_gradients_off(trio):
    assert reduce_all(trio, [0] * 3, op=lambda a, b: torch.is_grad_enabled()) == [False] * 3


def test_a_function_gets_the_kind_of_array_that_its_peer_asks_for(club):
    groups = club.found(2, arrays="numpy")
    assert reduce_all(groups, [torch.ones(1)] * 2, op=lambda a, b: type(b).__name__)[1] == "ndarray"


def test_an_error_that_a_retry_would_meet_again_is_no_change_of_group(club, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "no-such-card")
    groups = club.found(3, backend="gloo")
    for error in errors_of([group.all_reduce(torch.ones(1)) for group in groups]):
        assert not isinstance(error, oxcart.GroupChanged) and "no-such-card" in str(error)


def test_one_members_error_reaches_the_others(club):
    small = oxcart.Limits(max_message_bytes=1 << 16)
    groups = [club.join("small", limits=small), club.join("m1"), club.join("m2")]
    await_members(groups, 3)
    for error in errors_of([group.all_reduce(torch.ones(MIB)) for group in groups]):
        assert isinstance(error, oxcart.EncodeError) and "a reduction failed on" in str(error)


def test_a_function_that_hangs_times_out_on_every_member(club, cleanup):
    groups, release = club.found(2, timeout=1), threading.Event()
    cleanup.callback(release.set)
    for error in errors_of(
        [group.all_reduce(0, op=lambda a, b: release.wait()) for group in groups]
    ):
        assert isinstance(error, oxcart.Timeout) and "did not return in time" in str(error)
    assert reduce_all(groups, [2, 3], op=operator.mul) == [6, 6]


def test_reductions_that_time_out_side_by_side_dismiss_nobody(club):
    groups = club.found(2, timeout=1)
    for error in errors_of([groups[0].all_reduce(1, key=key) for key in "abc"]):
        assert isinstance(error, oxcart.Timeout) and "goes on without" not in str(error)
    assert reduce_all(groups, [2, 3]) == [5, 5]


def test_a_large_tree_has_the_same_bits_everywhere(trio):
    generator = torch.Generator().manual_seed(0)
    trees = [[torch.randn(n, generator=generator) for n in (5 * MIB + 1, 7)] for _ in trio]
    first, *others = reduce_all(trio, trees)
    torch.testing.assert_close(first, [sum(leaves) for leaves in zip(*trees, strict=True)])
    for other in others:
        assert_same(other, first)


def test_a_ring_sends_each_byte_less_than_twice(club):
    groups = club.found(4, transport="tcp")
    reduce_all(groups, [torch.ones(4 * MIB)] * 4)
    for peer in club.peers.values():
        assert peer.stats()["bytes_sent"] == pytest.approx(2 * 3 / 4 * 16 * MIB, rel=0.01)


def test_the_input_is_captured_at_once(trio):
    tensor, futures = torch.zeros(MIB), []
    for group in trio:
        futures.append(group.all_reduce(tensor.add_(1)))
    assert results(futures)[0].unique().tolist() == [6]


def test_keys_may_come_in_any_order_and_so_may_a_dicts(trio):
    futures = {}
    for rank, group in enumerate(trio):
        for key in ("abc" * 2)[rank : rank + 3] * 2:
            items = [("x", torch.tensor([float(ord(key))])), ("y", torch.ones(2)), ("n", rank)]
            tree = dict(items[rank:] + items[:rank])
            tree["deeper"] = dict(tree)
            futures[group.all_reduce(tree, key=key)] = key, list(tree)
    for future, (key, order) in futures.items():
        result = future.result(PATIENCE)
        assert list(result) == order
        assert_same(result.pop("deeper"), result)
        assert (result["x"].item(), result["y"].tolist(), result["n"]) == (3 * ord(key), [3, 3], 3)


def test_a_function_folds_from_the_oldest_to_the_youngest(trio):
    trees = [[rank, np.arange(rank), "text"] for rank in range(3)]
    for result in reduce_all(trio, trees, op=operator.add):
        assert_same(result, trees[0] + trees[1] + trees[2])


@pytest.mark.parametrize(
    ("op", "error", "message"),
    [
        (operator.truediv, oxcart.RemoteError, "ZeroDivisionError"),
        (lambda a, b: threading.Lock(), oxcart.EncodeError, "lock"),
    ],
)
def test_a_function_that_fails_does_so_on_every_member(trio, op, error, message):
    for each in errors_of([group.all_reduce(0, op=op) for group in trio]):
        assert isinstance(each, error) and message in str(each)
    assert reduce_all(trio, [1, 2, 3]) == [6] * 3


@pytest.mark.parametrize(
    ("odd", "op", "message"),
    [
        ({"w": torch.zeros(3)}, "sum", r"at 'w': 'm0-.*' has float32 \(2,\), and 'm2-.*' has .*3,"),
        ({"w": torch.zeros(2).double()}, "sum", "at 'w'.*float64"),
        ({"w": 1}, "sum", "at 'w'.* has 1"),
        ({"w": torch.zeros(2), "bias": 0}, "sum", "'m2-.*' differs from 'm0-.*': at 'bias'"),
        ({"w": torch.zeros(2)}, "max", "'m0-.*' has op 'sum'.*'m2-.*' has op 'max'"),
    ],
)
def test_a_mismatch_is_named_on_every_member(trio, odd, op, message):
    futures = [group.all_reduce({"w": torch.zeros(2)}) for group in trio[:2]]
    for future in [*futures, trio[2].all_reduce(odd, op=op)]:
        with pytest.raises(oxcart.BatchError, match=message):
            future.result(PATIENCE)
    assert reduce_all(trio, [torch.ones(1)] * 3)[0].item() == 3


def test_members_must_agree_on_the_backend(club):
    groups = [club.join(backend, backend=backend, min_size=2) for backend in BACKENDS]
    for error in errors_of([group.all_reduce(torch.ones(1)) for group in groups]):
        assert "backend 'gloo'" in str(error) and "backend 'oxcart'" in str(error)


def test_a_member_that_does_not_call_is_named_and_fails_too(club, backend):
    early, late = club.found(2, backend=backend, timeout=2)
    for group in (early, late):
        with pytest.raises(oxcart.Timeout, match=r"'m1-\w+' did not take part in time"):
            group.all_reduce(1).result(PATIENCE)
    assert reduce_all([early, late], [2, 3]) == [5, 5]


@pytest.mark.parametrize(
    ("tree", "op", "error", "message"),
    [
        ({"a": ["text"]}, "sum", oxcart.BatchError, "cannot take the sum of .* at 'a.0'"),
        (torch.eye(2).to_sparse(), "mean", oxcart.BatchError, "give a function as op"),
        (torch.tensor([1j]), "max", oxcart.BatchError, "cannot take the max"),
        (np.array(["a"]), "sum", oxcart.BatchError, "cannot take the sum"),
        (object(), "sum", oxcart.EncodeError, "object"),
        (1, "product", ValueError, "op must be one of"),
    ],
)
def test_what_cannot_be_reduced_is_refused_at_once(club, tree, op, error, message):
    with pytest.raises(error, match=message):
        club.join("alone").all_reduce(tree, op=op)


def test_the_future_is_an_ordinary_one(club):
    first, second = club.found(2)
    future, called = first.all_reduce(1), threading.Event()
    future.add_done_callback(lambda _: called.set())
    assert isinstance(future, oxcart.Future)
    assert not (future.done() or future.cancel())
    with pytest.raises(oxcart.Timeout):
        future.result(0.01)

    async def take_part():
        return await second.all_reduce(2)

    assert asyncio.run(take_part()) == future.result(PATIENCE) == 3
    assert called.wait(PATIENCE)


@pytest.mark.parametrize("options", [{}, {"insecure": True}, {"token": "a secret of some length"}])
def test_auto_stays_on_the_links_within_a_host(make_peer, options):
    peers = [make_peer(name, transport="tcp", **options) for name in ("broker", "other")]
    oxcart.Broker(peers[0])
    peers[1].connect(peers[0].listen())
    groups = [oxcart.Group(peer, "auto", min_size=2) for peer in peers]
    assert reduce_all(groups, [torch.ones(MIB)] * 2)[0][0] == 2
    assert peers[1].stats()["bytes_sent"] > MIB


def _reduce_between_hosts(parent):
    """Returns, for each case, whether the links carried the tensor."""
    libc, new_network = ctypes.CDLL(None), 0x40000000

    def ip(*commands):
        for command in commands:
            subprocess.run(["ip", *command.split()], check=True)

    # A peer's threads, and its groups', stay in the network namespace that they were made in.
    hosts = []
    for _ in range(2):
        if libc.unshare(new_network) != 0:
            return None
        hosts.append(os.open("/proc/thread-self/ns/net", os.O_RDONLY))
    ip(f"link add eth0 type veth peer name eth0 netns /proc/{os.getpid()}/fd/{hosts[0]}")
    for number, host in enumerate(hosts, 1):
        libc.setns(host, new_network)
        ip("link set lo up", f"address add 10.9.0.{number}/24 dev eth0", "link set eth0 up")

    def uses_links(second_host, has_torch=True, **options):
        libc.setns(hosts[0], new_network)
        with oxcart.Peer("broker", transport="tcp", **options) as first:
            oxcart.Broker(first)
            address = first.listen("10.9.0.1:0")
            groups = [oxcart.Group(first, "auto")]
            groups[0].wait(1, PATIENCE)
            libc.setns(hosts[second_host], new_network)
            with oxcart.Peer(transport="tcp", **options) as second:
                second.connect(address)
                with mock.patch("oxcart._learning.groups.has_torch", return_value=has_torch):
                    groups.append(oxcart.Group(second, "auto"))
                await_members(groups, 2)
                assert reduce_all(groups, [torch.ones(MIB)] * 2)[0][0] == 2
                return second.stats()["bytes_sent"] > MIB

    return {
        "two hosts": uses_links(1, insecure=True),
        "one host": uses_links(0, insecure=True),
        "no torch": uses_links(1, has_torch=False, insecure=True),
        "a token": uses_links(1, token="a secret of some length"),
    }


@pytest.mark.skipif(not shutil.which("ip"), reason="needs iproute2")
def test_auto_takes_gloo_only_between_insecure_hosts(start_child):
    uses_links = start_child(_reduce_between_hosts).receive()
    if uses_links is None:
        pytest.skip("needs network namespaces")
    assert uses_links == {"two hosts": False, "one host": True, "no torch": True, "a token": True}
