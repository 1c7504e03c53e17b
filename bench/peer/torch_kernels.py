"""The headline kernels in PyTorch and cuDNN, each at its best."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from timing import Case, Work, capture, replay_us, wall_clock_us
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

Times = dict[str, float]
aten = torch.ops.aten


class Bench:
    """Makes a case's data, and times calls on it."""

    def __init__(self, case: Case, device: torch.device) -> None:
        self.case, self.device = case, device
        self.dtype: torch.dtype = getattr(torch, case.get("dtype", "float32"))

    def normal(self, *shape: int) -> Tensor:
        return torch.randn(shape, device=self.device, dtype=self.dtype)

    def positive(self, *shape: int) -> Tensor:
        return torch.rand(shape, device=self.device, dtype=self.dtype) + 0.5

    def targets(self) -> Tensor:
        batch, classes, *rest = self.case["shape"]
        return torch.randint(classes, (batch, *rest), device=self.device)

    def time(self, make_call: Callable[[], Work]) -> float:
        """Calls rotate among copies of the data and keep their outputs, so that reads and writes miss the cache."""
        copies = [make_call() for _ in range(self.case["copies"])]
        outputs: list[object] = [None] * self.case["calls"]

        def run() -> None:
            for i in range(len(outputs)):
                outputs[i] = None
                outputs[i] = copies[i % len(copies)]()

        if self.device.type == "cuda":
            return replay_us(capture(run, warm_up=copies[0]), self.case["replays"]) / len(outputs)
        return wall_clock_us(run, self.case["replays"], self.device) / len(outputs)


def unary(function: Callable[[Tensor], Tensor], bench: Bench) -> Times:
    return {"eager": bench.time(lambda: partial(function, bench.positive(*bench.case["shape"])))}


def sqrt_grad(bench: Bench) -> Times:
    def rule(y: Tensor, dy: Tensor) -> Tensor:
        return dy / (2 * y)

    shape = bench.case["shape"]
    return {"eager": bench.time(lambda: partial(rule, bench.positive(*shape), bench.normal(*shape)))}


def matmul(bench: Bench) -> Times:
    m, n, k = (bench.case[size] for size in "mnk")
    torch.backends.cuda.matmul.allow_tf32 = True
    return {"eager": bench.time(lambda: partial(F.linear, bench.normal(m, k), bench.normal(n, k)))}


def nll_loss(bench: Bench) -> Times:
    shape, target = bench.case["shape"], bench.targets()
    weight, one = bench.positive(shape[1]), bench.positive().fill_(1)

    def call(x: Tensor) -> object:
        if bench.case["pass"] != "backward":
            return F.nll_loss(x, target, weight)
        backward = aten.nll_loss2d_backward if len(shape) == 4 else aten.nll_loss_backward
        return backward(one, x, target, weight, 1, -100, one)

    return {"eager": bench.time(lambda: partial(call, bench.positive(*shape)))}


def cross_entropy(bench: Bench) -> Times:
    target, one = bench.targets(), bench.positive().fill_(1)

    def call(logits: Tensor) -> object:
        return torch.autograd.grad(F.cross_entropy(logits, target), logits, one)

    return {"eager": bench.time(lambda: partial(call, bench.normal(*bench.case["shape"]).requires_grad_()))}


def attention(bench: Bench) -> Times:
    """The flash and cuDNN back ends, on views of one projection. Their gradients are left apart."""
    batch, heads, length, size = (bench.case[name] for name in ("batch", "heads", "length", "size"))
    window = bench.case.get("window")

    def in_window(*operands: Tensor) -> Tensor:
        """Only flash takes a window, and only through this op."""
        by_length = (x.transpose(1, 2) for x in operands)
        sides = {"window_size_left": bench.case["window"] - 1, "window_size_right": 0}
        results = torch.ops.aten._flash_attention_forward(
            *by_length, None, None, length, length, 0, True, False, **sides
        )
        out: Tensor = results[0]
        return out.transpose(1, 2)

    def call(q: Tensor, k: Tensor, v: Tensor, dout: Tensor) -> object:
        out = in_window(q, k, v) if window else F.scaled_dot_product_attention(q, k, v, is_causal=True)
        return out.detach(), torch.autograd.grad(out, (q, k, v), dout)

    def make_call() -> Work:
        views = bench.normal(batch, length, 3, heads, size).permute(2, 0, 3, 1, 4)
        dout = bench.normal(batch, length, heads, size).transpose(1, 2)
        q, k, v = (view.detach().requires_grad_() for view in views)
        return partial(call, q, k, v, dout)

    with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
        times = {"flash": bench.time(make_call)}
    if window or bench.device.type != "cuda":
        return times
    with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
        return times | {"cudnn": bench.time(make_call)}


def encode(positions: Tensor, width: int, dtype: torch.dtype) -> Tensor:
    steps = torch.arange(width // 2, device=positions.device)
    angles = positions[:, None] * torch.exp(steps * (-9.210340371976184 / (width // 2)))  # the log of 10000
    return torch.cat([angles.sin(), angles.cos()], -1).to(dtype)


def positional_encoding(bench: Bench) -> Times:
    mode = bench.case["peer_mode"]
    function = torch.compile(encode, dynamic=False) if mode == "compiled" else encode
    positions = torch.arange(bench.case["positions"], device=bench.device, dtype=torch.float32)
    return {mode: bench.time(lambda: partial(function, positions, bench.case["width"], bench.dtype))}


def conv2d_us(bench: Bench, layout: torch.memory_format) -> float:
    case = bench.case
    stride, padding, groups, size = case.get("stride", 1), case.get("padding", 0), case.get("groups", 1), case["filter"]
    image = (case["height"], case["width"])
    x_shape = (case.get("batch", 1), case["in"], *image)
    y_shape = (x_shape[0], case["out"], *((side + 2 * padding - size) // stride + 1 for side in image))
    wanted = [case.get("pass", "").startswith(name) for name in ("input", "weight", "bias")]

    def random(*shape: int) -> Tensor:
        return bench.normal(*shape).to(memory_format=layout)

    weight = random(case["out"], case["in"] // groups, size, size)

    def make_call() -> Work:
        if not any(wanted):
            return partial(F.conv2d, random(*x_shape), weight, None, stride, padding, 1, groups)
        options: tuple[Any, ...] = ([stride] * 2, [padding] * 2, [1, 1], False, [0, 0], groups, wanted)
        return partial(aten.convolution_backward, random(*y_shape), random(*x_shape), weight, None, *options)

    return bench.time(make_call)


def conv2d(bench: Bench) -> Times:
    """cuDNN's search in both layouts, whichever kiln was given, and with and without TF32."""
    times = {}
    has_tf32 = bench.device.type == "cuda" and bench.dtype == torch.float32
    for name, layout in (("nchw", torch.contiguous_format), ("nhwc", torch.channels_last)):
        for tf32 in (False, True) if has_tf32 else (False,):
            torch.backends.cudnn.allow_tf32 = tf32
            times[f"{name} tf32" if tf32 else name] = conv2d_us(bench, layout)
    return times


PROBLEMS: dict[str, Callable[[Bench], Times]] = {
    "neg": partial(unary, torch.neg),
    "sqrt": partial(unary, torch.sqrt),
    "sqrt_grad": sqrt_grad,
    "nll_loss": nll_loss,
    "cross_entropy": cross_entropy,
    "positional_encoding": positional_encoding,
    "matmul": matmul,
    "conv2d": conv2d,
    "attention": attention,
}


def measure(case: Case, device: torch.device) -> Times:
    """Microseconds for one call, in each mode."""
    return PROBLEMS[case["problem"]](Bench(case, device))
