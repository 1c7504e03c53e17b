"""A whole training step in PyTorch: forward, loss, backward and AdamW, on a batch that is already on the device.

Modes: eager; graph, the eager step as one CUDA graph; compiled, torch.compile and then the step as one CUDA graph;
autotuned, the same with max-autotune, which takes minutes. The CPU runs eager only. A case's "peer_modes" are its only
ones; its "extra_peer_modes" join the usual ones, unless the command line chose others.
"""

import gc
import time
from collections.abc import Callable

import torch
import torch.nn.functional as F
from timing import Case, Work, capture, wall_clock_us
from torch import Tensor, nn

Layer = Callable[[Tensor], Tensor]
VOCABULARY = 256
USUAL_MODES = ["eager", "graph", "compiled"]


def mlp() -> nn.Module:
    return nn.Sequential(nn.Linear(784, 256), nn.ReLU(), nn.Linear(256, 256), nn.ReLU(), nn.Linear(256, 10))


def cnn() -> nn.Module:
    features = [nn.Conv2d(1, 32, 3), nn.ReLU(), nn.Conv2d(32, 64, 3), nn.ReLU(), nn.MaxPool2d(2), nn.Dropout(0.25)]
    return nn.Sequential(*features, nn.Flatten(), nn.Linear(9216, 128), nn.ReLU(), nn.Dropout(0.5), nn.Linear(128, 10))


def conv_bn_relu(c_in: int, c_out: int) -> nn.Module:
    return nn.Sequential(nn.Conv2d(c_in, c_out, 3, padding=1, bias=False), nn.BatchNorm2d(c_out), nn.ReLU())


class Residual(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        self.body: Layer = nn.Sequential(conv_bn_relu(channels, channels), conv_bn_relu(channels, channels))

    def forward(self, x: Tensor) -> Tensor:
        return x + self.body(x)


def resnet9(channels: int, width: int) -> nn.Module:
    first = [conv_bn_relu(channels, width), conv_bn_relu(width, 2 * width), nn.MaxPool2d(2), Residual(2 * width)]
    middle = [conv_bn_relu(2 * width, 4 * width), nn.MaxPool2d(2), conv_bn_relu(4 * width, 8 * width), nn.MaxPool2d(2)]
    return nn.Sequential(*first, *middle, Residual(8 * width), nn.MaxPool2d(4), nn.Flatten(), nn.Linear(8 * width, 10))


class Snake(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return x + x.sin().square()


def perceptron(features: int, width: int, activation: Callable[[], nn.Module]) -> nn.Module:
    hidden = [layer for size in (features, width, width) for layer in (nn.Linear(size, width), activation())]
    return nn.Sequential(*hidden, nn.Linear(width, 10))


def depthwise(channels: int, width: int) -> nn.Module:
    def conv(c_in: int, c_out: int, size: int, stride: int = 1, groups: int = 1) -> list[nn.Module]:
        layer = nn.Conv2d(c_in, c_out, size, stride, size // 2, groups=groups, bias=False)
        return [layer, nn.BatchNorm2d(c_out), nn.ReLU()]

    layers = conv(channels, width, 3)
    for stride in (1, 2, 1, 2, 1, 2):
        layers += conv(width, width, 3, stride, groups=width) + conv(width, width * stride, 1)
        width *= stride
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(width, 10))


class Block(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.norm1, self.norm2 = nn.LayerNorm(width), nn.LayerNorm(width)
        self.qkv = nn.Linear(width, 3 * width)
        self.proj: Layer = nn.Linear(width, width)
        self.up = nn.Linear(width, 4 * width)
        self.down: Layer = nn.Linear(4 * width, width)

    def forward(self, x: Tensor) -> Tensor:
        batch, length, width = x.shape
        q, k, v = self.qkv(self.norm1(x)).view(batch, length, 3, self.heads, -1).permute(2, 0, 3, 1, 4)
        mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.proj(mixed.transpose(1, 2).reshape(batch, length, width))
        return x + self.down(F.gelu(self.up(self.norm2(x)), approximate="tanh"))


class Gpt(nn.Module):
    def __init__(self, layers: int, width: int, heads: int, length: int) -> None:
        super().__init__()
        angles = torch.arange(length)[:, None] * 10000.0 ** (-torch.arange(width // 2) / (width // 2))
        self.register_buffer("positions", torch.stack([angles.sin(), angles.cos()], -1).flatten(1))
        self.embed = nn.Embedding(VOCABULARY, width)
        self.blocks = nn.Sequential(*(Block(width, heads) for _ in range(layers)))
        self.norm = nn.LayerNorm(width)
        self.head: Layer = nn.Linear(width, VOCABULARY, bias=False)

    def forward(self, tokens: Tensor) -> Tensor:
        return self.head(self.norm(self.blocks(self.embed(tokens) + self.positions))).flatten(0, 1)


def make_workload(case: Case, device: torch.device) -> tuple[nn.Module, Tensor, Tensor]:
    """A model, a batch and its targets."""
    name, shape = case["workload"], case["shape"]
    if name in ("gpt", "gpt-tiny"):
        tokens, targets = torch.randint(VOCABULARY, [2, *shape], device=device)
        return Gpt(case["layers"], case["width"], case["heads"], shape[1]).to(device), tokens, targets.flatten()
    width = case.get("width", 64)
    models: dict[str, Callable[[], nn.Module]] = {
        "mlp": mlp,
        "cnn": cnn,
        "resnet9": lambda: resnet9(shape[1], width),
        "silu-norm": lambda: perceptron(shape[1], width, lambda: nn.Sequential(nn.LayerNorm(width), nn.SiLU())),
        "depthwise": lambda: depthwise(shape[1], width),
        "custom-op": lambda: perceptron(shape[1], width, Snake),
    }
    return models[name]().to(device), torch.randn(shape, device=device), torch.randint(10, shape[:1], device=device)


def make_step(case: Case, mode: str, device: torch.device) -> Work:
    torch.backends.cudnn.allow_tf32 = True
    torch.set_float32_matmul_precision("high")
    model, x, y = make_workload(case, device)
    in_bf16 = case.get("bf16", False) and device.type == "cuda"
    if x.dim() == 4:
        model = model.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
        x = x.to(memory_format=torch.channels_last)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-3, fused=True, capturable=mode != "eager")

    def eager_loss(x: Tensor, y: Tensor) -> Tensor:
        with torch.autocast(device.type, torch.bfloat16, enabled=in_bf16):
            return F.cross_entropy(model(x), y)

    loss: Callable[[Tensor, Tensor], Tensor] = eager_loss
    if mode in ("compiled", "autotuned"):
        torch.compiler.reset()
        loss = torch.compile(eager_loss, mode="max-autotune-no-cudagraphs" if mode == "autotuned" else None)

    def step() -> None:
        optimizer.zero_grad()
        torch.autograd.backward(loss(x, y))
        optimizer.step()

    return step


def step_us(case: Case, mode: str, device: torch.device) -> float:
    step = make_step(case, mode, device)  # it owns the tensors that a graph uses
    run = step if mode == "eager" else capture(step, warm_up=step).replay
    steps = range(case["calls"])
    warm = time.monotonic() + 2  # by then heavy steps have taken a GPU to its power limit
    while device.type == "cuda" and time.monotonic() < warm:
        wall_clock_us(lambda: [run() for _ in steps], 1, device)
    return wall_clock_us(lambda: [run() for _ in steps], case["replays"], device) / len(steps)


def eager_peak_mib(case: Case, device: torch.device) -> float:
    """The most that is allocated, from before the model is made to the end of some steps."""
    make_step(case, "eager", device)()  # cuDNN's search takes far more than a step does, so it is left out
    gc.collect()
    torch._C._cuda_clearCublasWorkspaces()  # they count, as kiln's do
    torch.cuda.reset_peak_memory_stats(device)
    left_by_other_cases = torch.cuda.memory_allocated(device)
    step = make_step(case, "eager", device)
    for _ in range(3):
        step()
    return (torch.cuda.max_memory_allocated(device) - left_by_other_cases) / 2**20


class Timer:
    """Times each workload once in each mode, however many cases ask for it."""

    def __init__(self, device: torch.device, modes: list[str]) -> None:
        self.device = device
        self.chosen_modes = modes
        self.known: dict[str, float] = {}

    def modes(self, case: Case) -> list[str]:
        """kiln's eager step meets only the eager one."""
        if self.device.type != "cuda" or not case.get("compiled"):
            return ["eager"]
        return case.get("peer_modes") or self.chosen_modes or [*USUAL_MODES, *case.get("extra_peer_modes", [])]

    def measure(self, case: Case) -> dict[str, float]:
        times = {}
        for mode in self.modes(case):
            key = f"{case['workload']} {case['shape']} {mode}"
            if key not in self.known:
                self.known[key] = step_us(case, mode, self.device)
            times[mode] = self.known[key]
        return times
