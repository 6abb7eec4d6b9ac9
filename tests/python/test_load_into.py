import copy

import pytest
import torch
from support.waiting import MOMENT, PATIENCE, eventually, in_background, is_blocked
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import oxcart


@pytest.fixture
def weights(client):
    return client.subscribe("server", "weights")


def _convnet(outputs=3):
    """It has run, so BatchNorm's buffers are its own."""
    net = nn.Sequential(nn.Conv2d(1, 4, 3), nn.BatchNorm2d(4), nn.Flatten(), nn.Linear(4, outputs))
    net(torch.randn(5, 1, 3, 3))
    return net


def _assert_equal(module, other):
    mine, theirs = (list(each.state_dict().values()) for each in (module, other))
    torch.testing.assert_close(mine, theirs, rtol=0, atol=0)


class _Traffic(TorchDispatchMode):
    """Counts the bytes that torch copies, and those of the tensors that it makes."""

    copied = made = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **(kwargs or {}))
        if op is torch.ops.aten.copy_.default:
            self.copied += (args[0] is not args[1]) * result.nbytes
        elif isinstance(result, torch.Tensor) and not op.is_view:
            self.made += result.nbytes
        return result


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64])
def test_the_module_keeps_its_own_tensors_and_dtypes(server, weights, dtype):
    source, target = _convnet(), _convnet().to(dtype, memory_format=torch.channels_last)
    source(torch.randn(5, 1, 3, 3))
    places = [tensor.data_ptr() for tensor in target.state_dict().values()]
    server.publish("weights", source.state_dict())
    with _Traffic() as traffic:
        assert weights.load_into(target, newer_than=0, timeout=PATIENCE) == 1
    assert traffic.copied == sum(tensor.nbytes for tensor in target.state_dict().values())
    assert traffic.made == 0
    assert places == [tensor.data_ptr() for tensor in target.state_dict().values()]
    _assert_equal(target, source.to(dtype))
    assert all(each.requires_grad and each.is_leaf for each in target.parameters())


def test_a_hugging_face_model_with_tied_weights_is_copied_once(server, weights):
    import transformers

    config = transformers.GPT2Config(vocab_size=999, n_positions=8, n_embd=16, n_layer=1, n_head=2)
    source, target = (transformers.GPT2LMHeadModel(config).eval() for _ in range(2))
    server.publish("weights", source.state_dict())
    with _Traffic() as traffic:
        weights.load_into(target, timeout=PATIENCE)
    assert traffic.copied == sum(each.nbytes for each in target.parameters())
    assert target.lm_head.weight is target.transformer.wte.weight
    tokens = torch.tensor([[1, 2, 3]])
    assert torch.equal(target(tokens).logits, source(tokens).logits)


def _compile_a_part(net):
    return nn.Sequential(*net[:3], torch.compile(net[3], backend="eager"))


@pytest.mark.parametrize("end", [0, 1])
@pytest.mark.parametrize(
    "wrap", [lambda net: torch.compile(net, backend="eager"), _compile_a_part, nn.DataParallel]
)
def test_either_end_may_be_wrapped(server, weights, wrap, end):
    nets = [_convnet(), _convnet()]
    source, target = (wrap(net) if index == end else net for index, net in enumerate(nets))
    server.publish("weights", source.state_dict())
    weights.load_into(target, timeout=PATIENCE)
    _assert_equal(*nets)


class _WithExtraState(nn.Linear):
    steps = 0

    def get_extra_state(self):
        return {"steps": self.steps}

    def set_extra_state(self, state):
        self.steps = state["steps"]


def test_modules_of_other_kinds(server, weights):
    def check(source, target):
        version = server.publish("weights", source.state_dict())
        assert weights.load_into(target, newer_than=version - 1, timeout=PATIENCE) == version
        _assert_equal(source, target)

    check(nn.Linear(3, 2), nn.LazyLinear(2))
    check(nn.LSTM(3, 2), nn.LSTM(3, 2))
    check(*(nn.utils.parametrizations.spectral_norm(nn.Linear(3, 2)) for _ in range(2)))
    with torch.inference_mode():
        for_inference = nn.Linear(3, 2)
    check(nn.Linear(3, 2), for_inference)
    counting = _WithExtraState(3, 2)
    counting.steps = 7
    check(counting, _WithExtraState(3, 2))


def test_a_peer_that_receives_numpy_arrays_loads_them(server, address, make_peer):
    peer, source, target = make_peer(arrays="numpy"), _convnet(), _convnet()
    peer.connect(address)
    server.publish("weights", source.state_dict())
    peer.subscribe("server", "weights").load_into(target, timeout=PATIENCE)
    _assert_equal(source, target)


@pytest.mark.parametrize(
    ("spoil", "error", "message"),
    [
        (lambda s: _convnet(5).state_dict(), ValueError, r"'3.weight' has the shape \(5, 4\)"),
        (lambda s: {k: v for k, v in s.items() if k != "3.bias"}, ValueError, "it lacks '3.bias'"),
        (lambda s: {**s, "4.bias": s["3.bias"]}, ValueError, "the module lacks '4.bias'"),
        (lambda s: {**s, "3.bias": None}, ValueError, "'3.bias' is a NoneType"),
        (lambda s: {**s, "3.bias": s["3.bias"].to_sparse()}, ValueError, "'3.bias' is sparse"),
        (lambda s: {"model": s}, ValueError, "and 5 more"),
        (lambda s: list(s.values()), TypeError, "version 1 of 'weights' on 'server' is a list"),
    ],
)
def test_a_value_that_does_not_fit_changes_nothing(server, weights, spoil, error, message):
    source, target = _convnet(), _convnet()
    before = copy.deepcopy(target)
    server.publish("weights", spoil(source.state_dict()))
    for _ in range(2):
        with pytest.raises(error, match=message):
            weights.load_into(target, timeout=PATIENCE)
    _assert_equal(target, before)
    server.publish("weights", source.state_dict())
    assert weights.load_into(target, newer_than=1, timeout=PATIENCE) == 2
    _assert_equal(target, source)


def test_a_target_that_cannot_hold_weights_is_refused(server, weights):
    server.publish("weights", _convnet().state_dict())
    with pytest.raises(TypeError, match="module must be a Module, not OrderedDict"):
        weights.load_into(_convnet().state_dict())
    with pytest.raises(ValueError, match="meta device"):
        weights.load_into(_convnet().to("meta"), timeout=PATIENCE)


def test_each_value_is_loaded_once_into_each_module(server, weights):
    first, second, target, other = (_convnet() for _ in range(4))
    server.publish("weights", first.state_dict(), version=4)
    assert weights.load_into(target, timeout=PATIENCE) == 4
    with _Traffic() as traffic:
        assert weights.load_into(target) == weights.load_into(target, newer_than=3) == 4
    assert traffic.copied == 0
    assert weights.load_into(other) == 4
    _assert_equal(other, first)

    server.publish("weights", second.state_dict(), version=4)
    eventually(lambda: torch.equal(weights.latest()[1]["3.bias"], second[3].bias))
    assert weights.load_into(target) == 4
    _assert_equal(target, second)


def test_it_waits_only_when_asked_to(server, weights):
    source, target = _convnet(), _convnet()
    assert weights.load_into(target) is None
    with pytest.raises(oxcart.Timeout):
        weights.load_into(target, timeout=MOMENT)
    server.publish("weights", target.state_dict(), version=0)
    assert weights.load_into(target, timeout=PATIENCE) == 0
    waiter = in_background(lambda: weights.load_into(target, newer_than=0))
    assert is_blocked(waiter)
    assert weights.load_into(target) == 0
    server.publish("weights", source.state_dict())
    assert waiter.result(PATIENCE) == 1
    _assert_equal(target, source)
