"""Modules and layers."""

import copy
import gc
import pickle
import weakref

import kiln
import numpy as np
import pytest
from kiln import nn


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.scale = nn.Parameter(kiln.ones(3))
        self.body = nn.Sequential(nn.Linear(4, 3, bias=False), nn.BatchNorm1d(3), kiln.relu)
        self.heads = nn.ModuleList(nn.Linear(3, 3) for _ in range(2))
        self.register_buffer("shift", kiln.zeros(3))
        self.register_buffer("cache", kiln.zeros(3), persistent=False)
        self.plain = kiln.ones(3)

    def forward(self, x):
        x = self.body(x)
        for head in self.heads:
            x = head(x)
        return x * self.scale + self.shift


def values(module):
    return {name: tensor.numpy().tolist() for name, tensor in module.state_dict().items()}


def test_attributes_register_in_pytorchs_order():
    net = Net()
    heads = ["heads.0.weight", "heads.0.bias", "heads.1.weight", "heads.1.bias"]
    body = ["body.0.weight", "body.1.weight", "body.1.bias"]
    statistics = ["body.1.running_mean", "body.1.running_var", "body.1.num_batches_tracked"]
    assert [name for name, _ in net.named_parameters()] == ["scale", *body, *heads]
    assert [name for name, _ in net.named_buffers()] == ["shift", "cache", *statistics]
    assert list(net.state_dict()) == ["scale", "shift", *body, *statistics, *heads]
    assert all(isinstance(p, nn.Parameter) and p.requires_grad for p in net.parameters())
    assert net.parameter_count() == 3 + 12 + 6 + 24
    assert net.body[0].bias is None
    assert "    (0): Linear(4, 3, bias=false)\n" in repr(net)
    del net.heads
    assert len(list(net.parameters())) == 4


# Each layer, with options that all differ from their defaults, and its input's shape.
IMAGE = (2, 4, 7, 9)
LAYERS = [
    ("Linear", (9, 3), {"bias": False}, IMAGE),
    ("Conv1d", (4, 6, (3,), 2, (1,), 3, 2, False), {}, (2, 4, 11)),
    ("Conv2d", (4, 6, (3, 2), (2, 1), (1, 2), (1, 3), 2), {}, IMAGE),
    ("Conv2d", (4, 6, 3), {"padding": "same", "bias": False}, IMAGE),
    ("ConvTranspose2d", (4, 6, 3, (2, 3), (1, 0), (1, 2), 2, False, (2, 1)), {}, IMAGE),
    ("Conv3d", (2, 4, (2, 3, 1), (1, 2, 3), (0, 1, 2), (2, 1, 1), 2, False), {}, IMAGE),
    ("ConvTranspose1d", (4, 6, (3,), (3,), (1,), (2,), 2, False, (2,)), {}, (2, 4, 11)),
    ("InstanceNorm1d", (4, 0.1, 0.3, True, True), {}, (2, 4, 11)),
    ("InstanceNorm2d", (4,), {}, IMAGE),
    ("MaxPool1d", (3, 2, 1, 2), {"ceil_mode": True}, (2, 4, 11)),
    ("AvgPool1d", (3, 2, 1, True, False), {}, (2, 4, 12)),
    ("AdaptiveAvgPool1d", (3,), {}, (2, 4, 11)),
    ("Upsample", (None, (1.5, 2), "bilinear", True), {}, IMAGE),
    ("PixelShuffle", (2,), {}, IMAGE),
    ("PixelUnshuffle", (2,), {}, (3, 4, 6)),
    ("ELU", (0.5,), {}, IMAGE),
    ("Softplus", (2, 1), {}, IMAGE),
    ("GLU", (1,), {}, IMAGE),
    ("Dropout2d", (1.0,), {}, IMAGE),
    ("LayerNorm", ((7, 9), 0.1), {"bias": False}, IMAGE),
    ("RMSNorm", (9, 0.1), {}, IMAGE),
    ("GroupNorm", (2, 4, 0.1, False), {}, IMAGE),
    ("BatchNorm1d", (4, 0.1, None), {}, (5, 4)),
    ("BatchNorm2d", (4, 0.1, 0.3), {"affine": False}, IMAGE),
    ("BatchNorm2d", (4,), {"track_running_stats": False}, IMAGE),
    ("MaxPool2d", (3, (2, 3), 1, (2, 1)), {"ceil_mode": True}, IMAGE),
    ("AvgPool2d", (3, (2, 3), 1, True, False), {}, IMAGE),
    ("AdaptiveAvgPool2d", ((2, 3),), {}, IMAGE),
    ("LeakyReLU", (0.3,), {}, IMAGE),
    ("GELU", (), {"approximate": "tanh"}, IMAGE),
    ("Softmax", (1,), {}, IMAGE),
    ("LogSoftmax", (), {"dim": 2}, IMAGE),
    ("Flatten", (0, 2), {}, IMAGE),
    ("Dropout", (1.0,), {}, IMAGE),
    ("Embedding", (5, 3), {"padding_idx": 2}, None),
    *(
        (name, (), {}, IMAGE)
        for name in ("ReLU", "SiLU", "Sigmoid", "Tanh", "Identity", "Mish", "Hardswish", "LogSigmoid")
    ),
]


# The layers that take or give more than a tensor, and how often they take their input [5, 8].
SEQUENCE_LAYERS = dict.fromkeys(["LSTM", "GRU", "LSTMCell", "GRUCell", "TransformerEncoderLayer"], 1)
SEQUENCE_LAYERS["MultiheadAttention"] = 3


@pytest.mark.parametrize("name", SEQUENCE_LAYERS)
def test_a_sequence_layer_is_copied_and_compiled(device, name):
    layer = getattr(nn, name)(8, 2, device=device, dtype=kiln.float64).eval()
    inputs = [kiln.randn(5, 8, dtype=kiln.float64, device=device)] * SEQUENCE_LAYERS[name]
    twin, expected = kiln.compile(copy.deepcopy(layer)), layer(*inputs)[0].detach()
    for parameter in layer.parameters():
        nn.init.zeros_(parameter)
    assert twin(*inputs)[0].allclose(expected)
    assert not layer(*inputs)[0].any()


def test_every_layer_is_listed():
    others = {"Module", "ModuleList", "Parameter", "Sequential", "SkippedKeys", "utils", "init"}
    others |= {"checkpoint", "is_recomputing", "update_moving_average"}
    assert {layer[0] for layer in LAYERS} | SEQUENCE_LAYERS.keys() == set(nn.__all__) - others


@pytest.mark.parametrize(("name", "args", "kwargs", "shape"), LAYERS, ids=[layer[0] for layer in LAYERS])
def test_a_layer_takes_pytorchs_options(device, name, args, kwargs, shape):
    torch = pytest.importorskip("torch")
    ours = getattr(nn, name)(*args, **kwargs).to(device, kiln.float64)
    theirs = getattr(torch.nn, name)(*args, **kwargs).double()
    theirs.load_state_dict({key: torch.tensor(value.cpu().numpy()) for key, value in ours.state_dict().items()})
    x = np.arange(5) if shape is None else np.random.default_rng(0).normal(size=shape)
    for training in (True, False):
        got = ours.train(training)(kiln.tensor(x).to(device)).detach().cpu().numpy()
        np.testing.assert_allclose(got, theirs.train(training)(torch.tensor(x)).detach().numpy(), atol=1e-10)


def test_a_layer_uses_the_parameter_that_it_is_given(device):
    first, second = nn.Linear(2, 2, bias=False), nn.Linear(2, 2, bias=False)
    first.weight = nn.Parameter(kiln.tensor([[1.0, 2.0], [3.0, 4.0]]))
    second.weight = first.weight
    net = nn.Sequential(first, second).to(device)
    assert net(kiln.ones(2, device=device)).detach().cpu().numpy().tolist() == [17, 37]
    assert len(list(net.parameters())) == 1
    assert list(net.state_dict()) == ["0.weight", "1.weight"]


def test_a_layer_follows_members_that_are_deleted_and_added_again():
    layer, x = nn.Linear(1, 1), kiln.zeros(1)
    del layer.bias
    for each in (layer, copy.deepcopy(layer)):
        assert (list(each.state_dict()), hasattr(each, "bias"), each(x).item()) == (["weight"], False, 0)
    layer.register_buffer("bias", kiln.ones(1))
    for each in (layer, copy.deepcopy(layer)):
        assert ([name for name, _ in each.named_buffers()], each(x).item()) == (["bias"], 1)
        assert not each.bias.requires_grad


def test_a_member_keeps_its_python_object():
    class Tagged(nn.Parameter):
        __slots__ = ()

    module = nn.Module()
    module.weight = Tagged(kiln.ones(1))
    weight = weakref.ref(module.weight)
    gc.collect()
    assert (type(module.weight), module.weight is weight()) == (Tagged, True)
    del module.weight
    assert weight() is None


def test_to_keeps_each_tensor_and_what_is_frozen(device):
    net = Net()
    scale = net.scale
    net.body.requires_grad_(False)
    assert net.to(device).to("float64") is net
    assert net.scale is scale
    assert (scale.dtype, scale.device, net.cache.dtype) == (kiln.float64, kiln.device(device), kiln.float64)
    assert net.body[1].num_batches_tracked.dtype == kiln.int64
    assert [p.requires_grad for p in net.parameters()] == [True] + [False] * 3 + [True] * 4


def test_to_and_cuda_take_what_a_tensors_do(device):
    net = Net()
    assert net.to("bf16").scale.dtype is kiln.bfloat16
    like = kiln.ones(1, dtype=kiln.float64, device=device)
    assert (net.to(like, non_blocking=True).scale.dtype, net.scale.device) == (like.dtype, like.device)
    with pytest.raises(kiln.Error, match="tpu"):
        net.to("tpu", kiln.float32)
    assert net.scale.dtype is kiln.float64
    for owner in (net, like):
        for gpu in (1000, "cuda:1000"):
            with pytest.raises(kiln.Error, match="cuda:1000 is not available"):
                owner.cuda(gpu)


def test_zero_grad_drops_the_gradients_or_fills_them():
    layer = nn.Linear(2, 1)
    layer.weight.sum().backward()
    layer.zero_grad(set_to_none=False)
    assert (layer.weight.grad.tolist(), layer.bias.grad) == ([[0, 0]], None)
    layer.zero_grad()
    assert layer.weight.grad is None


def test_a_pickled_parameter_stays_one():
    loaded = pickle.loads(pickle.dumps(nn.Parameter(kiln.ones(2), requires_grad=False)))
    assert (type(loaded), loaded.tolist(), loaded.requires_grad) == (nn.Parameter, [1, 1], False)


def test_a_load_is_whole_or_nothing():
    net, other = Net(), Net()
    before, state = values(net), other.state_dict()
    state["extra"] = state.pop("shift")
    with pytest.raises(kiln.Error, match=r"missing: shift\n  unexpected: extra"):
        net.load_state_dict(state)
    with pytest.raises(kiln.Error, match=r"scale is \[4\] but must be \[3\]"):
        net.load_state_dict({**state, "scale": kiln.ones(4)}, strict=False)
    with pytest.raises(TypeError, match="'scale'"):
        net.load_state_dict({"scale": np.ones(3)})
    assert values(net) == before
    assert net.load_state_dict(state, strict=False) == (["shift"], ["extra"])
    assert values(net) == values(other) != before


def test_a_deep_copy_is_separate_keeps_ties_and_draws_nothing():
    net = Net().eval()
    net.heads[1].weight = net.heads[0].weight
    kiln.manual_seed(1)
    twin = copy.deepcopy(net)
    x = kiln.randn(5, 4)
    kiln.manual_seed(1)
    assert kiln.randn(5, 4).numpy().tolist() == x.numpy().tolist()
    assert twin.heads[1].weight is twin.heads[0].weight
    expected = net(x).detach().numpy()
    for tensor in net.state_dict().values():
        tensor.fill_(0)
    np.testing.assert_array_equal(twin(x).detach().numpy(), expected)


def test_errors_name_the_module():
    net = nn.Sequential({"net": Net()})
    with pytest.raises(kiln.Error, match=r"linear \(in net\.body\.0\)"):
        net(kiln.ones(2, 5))
    net.net.shift = kiln.ones(7)
    with pytest.raises(kiln.Error, match=r"add \(in net\)"):
        net(kiln.ones(2, 4))


def test_mistakes_are_refused():
    class Forgetful(nn.Module):
        def __init__(self):
            self.layer = nn.ReLU()

    net = Net()
    for error, message, mistake in [
        (AttributeError, r"super\(\).__init__", Forgetful),
        (NotImplementedError, "no forward", nn.Module()),
        (TypeError, "Linear: out_features cannot be 2.5", lambda: nn.Linear(1, 2.5)),
        (TypeError, "in_features cannot be", lambda: nn.Linear(np.float32(2.5), 1)),
        (kiln.Error, "kernel_size needs one number", lambda: nn.Conv1d(1, 1, (3, 3))),
        (kiln.Error, "do not split into 3 groups", lambda: nn.GroupNorm(3, 4)),
        (TypeError, "must be a Parameter", lambda: setattr(net, "scale", kiln.ones(3))),
        (AttributeError, "p is fixed", lambda: setattr(nn.Dropout(), "p", 0.1)),
        (kiln.Error, "must be floating", lambda: nn.Parameter(kiln.tensor([1]))),
        (KeyError, "hold a dot", lambda: net.add_module("a.b", nn.ReLU())),
        (KeyError, "is taken", lambda: net.register_buffer("scale", kiln.ones(3))),
        (ValueError, "holds this module", lambda: net.heads.append(net)),
        (IndexError, "no module 2 among 2", lambda: net.heads[2]),
        (TypeError, "needs modules", lambda: nn.Sequential(nn.ReLU)),
        (TypeError, "needs a Tensor but got ndarray", lambda: nn.ReLU()(np.ones(1))),
    ]:
        with pytest.raises(error, match=message):
            mistake()


def test_a_graph_outlives_its_module():
    net = Net()
    scale, loss, gone = net.scale, kiln.sum(net(kiln.randn(5, 4))), weakref.ref(net.body[0])
    del net
    gc.collect()
    assert gone() is None
    loss.backward()
    assert scale.grad.shape == (3,)


def test_clipping(device):
    p = nn.Parameter(kiln.zeros(2, device=device))
    p.grad = kiln.tensor([3.0, -4.0]).to(device)
    assert nn.utils.clip_grad_norm_(iter([p]), 1).item() == pytest.approx(5)
    nn.utils.clip_grad_value_(p, 0.7)
    np.testing.assert_allclose(p.grad.cpu().numpy(), [0.6, -0.7], rtol=1e-5)


@pytest.mark.parametrize("built_in", [True, False])
def test_an_optimizer_refuses_a_parameter_that_was_replaced(built_in):
    layer = nn.Linear(1, 1) if built_in else nn.Module()
    layer.weight = nn.Parameter(kiln.ones(1, 1))
    optimizer = kiln.optim.SGD(layer.parameters(), lr=1.0)
    layer.weight = nn.Parameter(kiln.zeros(1, 1), requires_grad=False)
    optimizer.step()
    assert not layer.weight.requires_grad
    layer.weight = nn.Parameter(kiln.zeros(1, 1))
    with pytest.raises(kiln.Error, match="replaced in its module"):
        optimizer.step()
