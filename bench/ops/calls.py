"""What the sweep times: calls, the operands that they name, and the shapes and layouts that those take.

A call is an expression that means the same in kiln and in PyTorch. A name in it is an operand or else a function of the
library. A string holds several calls, with a semicolon or a line break between them.
"""

import math
import re
from collections.abc import Callable
from typing import Any, NamedTuple

import torch


def listed(text: str) -> list[str]:
    return [call.strip() for call in re.split(r"[;\n]", text) if call.strip()]


def each(form: str, names: str) -> list[str]:
    return [form.format(name) for name in names.split()]


# Their values are random, or may break a tie in any way, so only their statistics are compared.
LOOSE_MATRIX_CALLS = listed("""
    rand(R, C, device=device); randn(R, C, device=device); randint(0, 100, (R, C), device=device)
    randperm(R * C, device=device); rand_like(a); randn_like(a); dropout(a, 0.1)
    multinomial(p.detach(), 1); multinomial(p.detach(), 2); multinomial(p.detach(), 8, True)
    topk(a, 2, 0)[0]; topk(a, 2, 1)[0]
""")
LOOSE_IMAGE_CALLS = listed("dropout(a, 0.1); dropout2d(a, 0.1); random_horizontal_flip(a); random_crop(a, (H, W), 4)")
LOOSE = {*LOOSE_MATRIX_CALLS, *LOOSE_IMAGE_CALLS}

ALONG_A_DIMENSION = """sum mean var std amax amin max min argmax argmin logsumexp softmax log_softmax cumsum"""
MATRIX_CALLS = [
    *each("{}(a)", "relu tanh sigmoid silu leaky_relu gelu softplus logsigmoid elu mish hardswish neg abs sign"),
    *each("{}(a)", "exp expm1 square sin cos atan erf floor ceil round nan_to_num isnan isinf isfinite"),
    *each("{}(p)", "sqrt rsqrt reciprocal log log1p log2 tan asin acos lgamma digamma"),
    *each("{}(a, p)", "add sub mul div minimum maximum atan2 remainder eq ne lt le gt ge"),
    *each("{}(m, n)", "logical_and logical_or logical_xor"),
    *each("{}(j, j)", "bitwise_and bitwise_or bitwise_xor bitwise_left_shift bitwise_right_shift"),
    *each("{}(a)", "sum mean var max argmax norm clone tril triu zeros_like ones_like diag"),
    *each("{}(a, 0)", ALONG_A_DIMENSION),
    *each("{}(a, 1)", ALONG_A_DIMENSION),
    *each("a.{}()", "contiguous float double half bfloat16 long int bool"),
    *each("out.{}(target)", "copy_ add_ sub_ mul_ div_"),
    *each("{}(a, b)", "mse_loss l1_loss huber_loss smooth_l1_loss cosine_similarity"),
    *listed("""
    a + dense; a * row; a * column; a * 2; a > 0; a**2; a**3; p**0.7; pow(p, a); gelu(a, approximate='tanh'); j + j
    clamp(a, -1, 1); lerp(a, b, p); where(m, a, b); masked_fill(a, m, 0); logical_not(m); bitwise_not(j)
    equal(a, a); allclose(a, a); any(m, 0); any(m, 1); all(m, 1); m.sum(); m.float(); j.byte(); a.to(float64)
    norm(a, 2, 0); norm(a, 2, 1); normalize(a); a.sum_to_size(1, C); prod(near_one, 0); prod(near_one, 1)
    cumprod(near_one, 0); cumprod(near_one, 1); sort(a, dim=0, stable=True); argsort(a, dim=1, stable=True)
    zeros(R, C, device=device); ones(R, C, device=device); full((R, C), 2.5, device=device); full_like(a, 2.5)
    eye(R, C, device=device); arange(R * C, device=device); linspace(0, 1, R * C, device=device)
    out.fill_(2); out.zero_(); out.pow_(-1); a.t().contiguous(); a.reshape(-1); a[:, 1]; a[1:, :-1]; a.diagonal()
    cat([a, b], 0); cat([a, b], 1); stack([a, b], 0); stack([a, b], 2); chunk(a, 3, 1); split(a, 2 * R // 3)
    unbind(a[:3, :], 0); unbind(a[:, :3], 1); glu(a[:, : C // 2 * 2]); flip(a, [0]); flip(a, [1])
    roll(a, 1, 0); roll(a, 1, 1); a.repeat(2, 2); repeat_interleave(a, 2, 0); repeat_interleave(a, 2, 1)
    pad(a, (1, 2)); pad(a[:65000], (1, 2), mode='reflect'); meshgrid(column[:, 0], row, indexing='ij')
    a[rows]; a[:, columns]; a[rows, labels]; a[m]; masked_select(a, m); nonzero(m); one_hot(labels, C)
    index_select(a, 0, rows); index_select(a, 1, columns); embedding(rows, a); gather(a, 0, j); gather(a, 1, j)
    scatter_add(a, 0, j, b); scatter_add(a, 1, j, b); scatter(a, 1, labels[:, None], column)
    index_add(a, 0, rows, b); index_put(a, (rows, labels), column[:, 0], True)
    layer_norm(a, (C,), row, row); rms_norm(a, (C,), row); batch_norm(a, None, None, row, row, True)
    cross_entropy(a, labels); cross_entropy(a, labels, label_smoothing=0.1); nll_loss(a, labels)
    binary_cross_entropy_with_logits(a, target); positional_encoding(column[:, 0].detach(), C // 2 * 2)
    a @ row; column.t() @ a; matmul(a[:, None, :], b[:, :, None]); linear(a, weight); outer(column[:, 0], row)
    einsum('ij,ij->i', a, b); cdist(a, weight); binary_cross_entropy(p, target); cross_entropy(a, target)
    kl_div(a, target, reduction='batchmean')
    """),
    *LOOSE_MATRIX_CALLS,
]
IMAGE_CALLS = [
    *listed("""
    relu(a); a + dense; a * row[:, None, None]; a.contiguous(); to_channels_last(a); a.flatten(1); cat([a, b], 1)
    a.sum((0, 2, 3)); a.mean((2, 3)); a.var((0, 2, 3)); a.amax(1); a.argmax(1); softmax(a, 1); log_softmax(a, 1)
    flip(a, [3]); roll(a, (2, 2), (2, 3)); pad(a, (1, 1, 1, 1)); pad(a, (2, 2, 2, 2), mode='reflect')
    pad(a, (1, 1, 1, 1), mode='replicate'); cross_entropy(a, labels); mse_loss(a, dense)
    batch_norm(a, None, None, row, row, True); batch_norm(a, row.detach(), row.detach().exp(), row, row)
    group_norm(a, 1, row, row); instance_norm(a); layer_norm(a.permute(0, 2, 3, 1), (C,), row, row)
    max_pool2d(a, 2); max_pool2d(a, 3, 2, 1); avg_pool2d(a, 2); avg_pool2d(a, 3, 1, 1)
    adaptive_avg_pool2d(a, 1); adaptive_avg_pool2d(a, 3)
    conv2d(a, filters, padding=1); conv2d(a, filters, stride=2); conv2d(a, weight[:, :, None, None])
    conv2d(a, depthwise, padding=1, groups=C); conv_transpose2d(a, filters.transpose(0, 1), stride=2)
    conv1d(a.flatten(2), filters[:, :, 0]); a @ b.mT
    conv_transpose1d(a.flatten(2), filters[:, :, 0].transpose(0, 1), stride=2)
    conv3d(a.transpose(0, 1)[None], filters[:, :, None].expand(-1, -1, 2, -1, -1), padding=1)
    max_pool1d(a.flatten(2), 2); avg_pool1d(a.flatten(2), 2); adaptive_avg_pool1d(a.flatten(2), 4)
    interpolate(a, scale_factor=2); interpolate(a, scale_factor=2, mode='bilinear'); interpolate(a, size=(20, 20))
    grid_sample(a, grid, align_corners=False); pixel_unshuffle(a[:, :, 1:, 1:], 2)
    pixel_shuffle(a.repeat(1, 4, 1, 1), 2); rotary_embedding(a[..., 1:])
    scaled_dot_product_attention(a, b, dense); scaled_dot_product_attention(a, b, dense, is_causal=True)
    """),
    *LOOSE_IMAGE_CALLS,
]


def positional_encoding(positions: Any, dim: int) -> Any:
    steps = torch.linspace(0, 1, dim // 2, device=positions.device)
    angles = positions[:, None] * 10000**-steps
    return torch.cat([angles.sin(), angles.cos()], 1)


def rotary_embedding(x: Any) -> Any:
    first, second = x.chunk(2, -1)
    places, pairs = (torch.arange(size, device=x.device) for size in first.shape[-2:])
    angles = places[:, None] * 10000 ** (-pairs / len(pairs))
    sin, cos = angles.sin(), angles.cos()
    return torch.cat([first * cos - second * sin, second * cos + first * sin], -1)


# What PyTorch runs in place of the functions that it lacks.
STAND_INS: dict[str, Callable[..., Any]] = {
    "to_channels_last": lambda x: x.contiguous(memory_format=torch.channels_last),
    "random_horizontal_flip": lambda x: torch.where(torch.rand_like(x[:, :1, :1, :1]) < 0.5, x.flip(3), x),
    "random_crop": lambda x, size, by: torch.nn.functional.pad(x, [by] * 4)[..., 2 : size[0] + 2, 2 : size[1] + 2] + 0,
    "positional_encoding": positional_encoding,
    "rotary_embedding": rotary_embedding,
}

# The public functions and methods that no call names, by the reason.
UNTIMED = {
    "it makes a view, or leaves the elements unset": """detach expand expand_as narrow select split_with_sizes squeeze
        unflatten unsqueeze view view_as empty empty_like from_dlpack from_numpy""",
    "it moves values to or from the host": "tensor as_tensor cpu cuda item numpy tolist load_weights",
    "it reads or sets a property": """data_ptr dim is_contiguous is_floating_point numel register_hook requires_grad_
        size stride broadcast_shapes promote_types""",
    "it runs other ops": """backward grad compile vjp jvp jacobian batch_jacobian hessian sqrt_grad sqrt_grad_out
        autocast_down autocast_up check_op check_function gradcheck gradgradcheck export_onnx""",
    "it draws a plot": "to_svg save_svg",
    "it reads or sets the state of the process": """all_ops allow_tf32 autocast_dtype cmake_prefix_path
        cuda_device_count empty_cache enable_grad get_num_threads is_grad_enabled load_library manual_seed memory_stats
        no_grad random_state reset_peak_memory set_allow_tf32 set_memory_limit set_num_threads set_random_state
        synchronize best_autocast_dtype has_onnx""",
}

# Each is made from the sizes of `a`, which a call knows as R and C, or for images as R, C, H and W.
OPERANDS: dict[str, Callable[..., Any]] = {
    "a": torch.randn,
    "b": torch.randn,
    "dense": torch.randn,
    "out": torch.randn,
    "p": lambda *sizes: 0.05 + 0.9 * torch.rand(sizes),
    "target": lambda *sizes: 0.05 + 0.9 * torch.rand(sizes),
    "near_one": lambda *sizes: 1 + torch.randn(sizes) / 1000,
    "m": lambda *sizes: torch.rand(sizes) < 0.5,
    "n": lambda *sizes: torch.rand(sizes) < 0.5,
    "j": lambda *sizes: torch.randint(min(*sizes, 32), sizes),
    "row": lambda r, c, *_: torch.randn(c),
    "column": lambda r, c: torch.randn(r, 1),
    "rows": lambda r, c: torch.randint(r, (r,)),
    "columns": lambda r, c: torch.randint(c, (c,)),
    "labels": lambda r, c, *pixels: torch.randint(c, (r, *pixels)),
    "weight": lambda r, c, *_: torch.randn(5, c),
    "grid": lambda r, c, h, w: 2 * torch.rand(r, h, w, 2) - 1,
    "filters": lambda r, c, *_: torch.randn(16, c, 3, 3),
    "depthwise": lambda r, c, *_: torch.randn(c, 1, 3, 3),
}
ARRANGED = {"a", "b", "out", "p", "near_one", "m", "n", "j"}  # the others are contiguous in every layout
UNTRACKED = {"out", "target"}  # the other floating ones get gradients


class Layout(NamedTuple):
    calls: list[str]
    sizes: Callable[[int], tuple[int, ...]]  # for about this many elements
    arrange: Callable[[Any], Any] = lambda x: x
    dtype: torch.dtype = torch.float32


def odd(count: int) -> tuple[int, ...]:
    return math.isqrt(count) - 3, math.isqrt(count) + 5


def images(channels: int, side: int) -> Callable[[int], tuple[int, ...]]:
    return lambda count: (max(2, count // (channels * side * side)), channels, side, side)


LAYOUTS = {
    "odd": Layout(MATRIX_CALLS, odd),
    "tall": Layout(MATRIX_CALLS, lambda count: (count // 3, 3)),
    "images": Layout(IMAGE_CALLS, images(24, 27)),
    "channels-last": Layout(IMAGE_CALLS, images(24, 27), STAND_INS["to_channels_last"]),
    "transposed": Layout(MATRIX_CALLS, odd, lambda x: x.t().contiguous().t()),
    "rgb": Layout(IMAGE_CALLS, images(3, 65), STAND_INS["to_channels_last"]),
    "wide": Layout(MATRIX_CALLS, lambda count: (3, count // 3)),
    "sliced": Layout(MATRIX_CALLS, odd, lambda x: torch.cat([x, x], 1)[:, 1 : x.size(1) + 1].copy_(x)),
    "bf16": Layout(MATRIX_CALLS, odd, dtype=torch.bfloat16),
    "expanded": Layout(MATRIX_CALLS, odd, lambda x: x[:1].expand_as(x)),
    "stepped": Layout(MATRIX_CALLS, odd, lambda x: x.repeat_interleave(2, 1)[:, ::2]),
    "f64": Layout(MATRIX_CALLS, odd, dtype=torch.float64),
    "small": Layout(MATRIX_CALLS, lambda count: (7, 5)),
}
