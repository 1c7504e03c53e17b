"""What each op is compared with: PyTorch's function of its name, or where that is missing or differs, one from here."""

from typing import Any

import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

from .compare import Function


def method(name: str) -> Function:
    return lambda x, *args, **kwargs: getattr(x, name)(*args, **kwargs)


def positional_encoding(
    positions: Any,
    dim: int,
    layout: str = "planar_sin_cos",
    scale: float = 1,
    max_period: float = 10000,
    downscale_freq_shift: float = 1,
    dtype: Any = None,
) -> Any:
    half = dim // 2
    steps = torch.arange(half, dtype=torch.float64) / (half - downscale_freq_shift if half > 1 else 1)
    angles = scale * positions.double()[..., None] * max_period**-steps
    pair = [angles.sin(), angles.cos()] if layout.endswith("sin_cos") else [angles.cos(), angles.sin()]
    table = torch.stack(pair, -2 if layout.startswith("planar") else -1).flatten(-2)
    return F.pad(table, [0, dim % 2]).to(dtype or torch.promote_types(positions.dtype, torch.float32))


def topk(x: Any, k: int, dim: int = -1, largest: bool = True, sorted: bool = True) -> Any:
    """With ties in order."""
    expected = torch.topk(x, k, dim, largest).values
    indices = x.sort(dim=dim, descending=largest, stable=True).indices.narrow(dim, 0, k)
    picked = x.gather(dim, indices)
    torch.testing.assert_close(picked, expected, rtol=0, atol=0, equal_nan=True)
    return picked, indices


def zero_where_no_target_counts(loss: Function) -> Function:
    def run(x: Any, target: Any, **options: Any) -> Any:
        if options.get("reduction", "mean") == "mean" and (target == options.get("ignore_index", -100)).all():
            options["reduction"] = "sum"
        return loss(x, target, **options)

    return run


def sqrt(x: Any) -> Any:
    """No gradient comes from an upstream gradient of 0."""
    y = torch.sqrt(x)
    if y.requires_grad:
        y.grad_fn.register_hook(lambda down, up: (down[0].masked_fill(up[0] == 0, 0),))
    return y


def sqrt_grad_out(out: Any, y: Any, dy: Any) -> None:
    out.copy_(0.5 * dy / y)


def group_norm(x: Any, groups: int, weight: Any = None, bias: Any = None, **options: Any) -> Any:
    """PyTorch's backward pass fails for a bias without a weight."""
    if weight is None and bias is not None:
        weight = torch.ones_like(bias)
    return F.group_norm(x, groups, weight, bias, **options)


def attention(*args: Any, window: int | None = None, **options: Any) -> Any:
    """PyTorch's fused kernel crashes on some empty tensors. It takes a window only as a mask."""
    if window:
        distance = torch.arange(args[0].shape[-2])[:, None] - torch.arange(args[1].shape[-2])
        seen = (distance < window) & (distance > (-1 if options.pop("is_causal", False) else -window))
        mask = options.get("attn_mask", seen)
        options["attn_mask"] = mask & seen if mask.dtype == torch.bool else mask.where(seen, -torch.inf)
    with sdpa_kernel(SDPBackend.MATH):
        return F.scaled_dot_product_attention(*args, **options)


REFERENCES: dict[str, Function] = {
    "all": lambda x, **options: torch.all(x, **options).bool(),
    "any": lambda x, **options: torch.any(x, **options).bool(),
    "cross_entropy": zero_where_no_target_counts(F.cross_entropy),
    "group_norm": group_norm,
    "nll_loss": zero_where_no_target_counts(F.nll_loss),
    "norm": lambda x, p=2, **options: torch.norm(x, p, **options),  # its default refuses three dimensions
    "positional_encoding": positional_encoding,
    "repeat": method("repeat"),
    "scaled_dot_product_attention": attention,
    "sqrt": sqrt,
    "sqrt_grad": lambda y, dy: 0.5 * dy / y,
    "sqrt_grad_out": sqrt_grad_out,
    "sum_to_size": method("sum_to_size"),
    "to_channels_last": lambda x: x.contiguous(memory_format=torch.channels_last),
    "topk": topk,
}


def reference(name: str) -> Function:
    if name.startswith("Tensor."):
        return REFERENCES.get(name.removeprefix("Tensor.")) or method(name.removeprefix("Tensor."))
    return REFERENCES.get(name) or getattr(F if hasattr(F, name) else torch, name)
