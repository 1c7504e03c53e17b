"""The functions behind layers and losses. A size along height and width is one number or two."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from .. import _kiln
from .._types import DTypeLike, Ints

if TYPE_CHECKING:
    from .._tensor import Tensor

__all__ = [
    "adaptive_avg_pool2d", "avg_pool2d", "batch_norm", "binary_cross_entropy_with_logits", "conv1d", "conv2d",
    "conv_transpose2d", "cross_entropy", "dropout", "embedding", "group_norm", "l1_loss", "layer_norm", "linear",
    "matmul", "max_pool2d", "mse_loss", "nll_loss", "positional_encoding", "random_crop", "random_horizontal_flip",
    "rms_norm", "scaled_dot_product_attention",
]  # fmt: skip


def _single(name: str, value: Ints) -> int:
    if not isinstance(value, Sequence):
        return value
    if len(value) != 1:
        raise _kiln.Error(f"conv1d: the {name} must be one number, not {value}")
    return value[0]


def matmul(input: Tensor, other: Tensor) -> Tensor:
    """The matrix product: vectors count as a row or a column, and leading dimensions broadcast."""
    return _kiln.matmul(input, other)


def linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """input [..., in] times the transpose of weight [out, in], plus bias [out]."""
    return _kiln.linear(input, weight, bias)


def embedding(input: Tensor, weight: Tensor, padding_idx: int | None = None) -> Tensor:
    """For each index, that row of weight [rows, width]. Row `padding_idx` gets no gradient."""
    return _kiln.embedding(input, weight, padding_idx)


def dropout(input: Tensor, p: float = 0.5, training: bool = True) -> Tensor:
    """In training, zeroes each element with probability `p` and divides the others by 1 - p."""
    return _kiln.dropout(input, p, training)


def conv1d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Ints = 1,
    padding: Ints | str = 0,
    dilation: Ints = 1,
    groups: int = 1,
) -> Tensor:
    """Cross-correlates input [N, C, L] or [C, L] with weight [K, C / groups, S]. Padding may be "same" or "valid"."""
    if not isinstance(padding, str):
        padding = _single("padding", padding)
    return _kiln.conv1d(input, weight, bias, _single("stride", stride), padding, _single("dilation", dilation), groups)


def conv2d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Ints = 1,
    padding: Ints | str = 0,
    dilation: Ints = 1,
    groups: int = 1,
) -> Tensor:
    """Cross-correlates input [N, C, H, W] or [C, H, W] with weight [K, C / groups, R, S], and adds bias [K].

    The padding may be "same" or "valid".
    """
    return _kiln.conv2d(input, weight, bias, stride, padding, dilation, groups)


def conv_transpose2d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Ints = 1,
    padding: Ints = 0,
    output_padding: Ints = 0,
    groups: int = 1,
    dilation: Ints = 1,
) -> Tensor:
    """The gradient of `conv2d` by its input, as a layer, with weight [C, K / groups, R, S] and bias [K]."""
    return _kiln.conv_transpose2d(input, weight, bias, stride, padding, output_padding, groups, dilation)


def max_pool2d(
    input: Tensor,
    kernel_size: Ints,
    stride: Ints | None = None,
    padding: Ints = 0,
    dilation: Ints = 1,
    ceil_mode: bool = False,
) -> Tensor:
    """The maximum of each window, of which the first gets the gradient. The stride is by default the window's size."""
    return _kiln.max_pool2d(input, kernel_size, kernel_size if stride is None else stride, padding, dilation, ceil_mode)


def avg_pool2d(
    input: Tensor,
    kernel_size: Ints,
    stride: Ints | None = None,
    padding: Ints = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
) -> Tensor:
    """The mean of each window. The stride is by default the window's size."""
    stride = kernel_size if stride is None else stride
    return _kiln.avg_pool2d(input, kernel_size, stride, padding, ceil_mode, count_include_pad)


def adaptive_avg_pool2d(input: Tensor, output_size: int | Sequence[int | None]) -> Tensor:
    """The means of windows that cover the image and give `output_size`, in which None keeps a size."""
    if not isinstance(output_size, Sequence):
        return _kiln.adaptive_avg_pool2d(input, output_size)
    sizes = [input.size(dim) if size is None else size for dim, size in enumerate(output_size, -2)]
    return _kiln.adaptive_avg_pool2d(input, sizes)


def layer_norm(
    input: Tensor, normalized_shape: Ints, weight: Tensor | None = None, bias: Tensor | None = None, eps: float = 1e-5
) -> Tensor:
    """Gives the last dimensions, of `normalized_shape`, mean 0 and variance 1, then scales and shifts them."""
    return _kiln.layer_norm(input, normalized_shape, weight, bias, eps)


def rms_norm(input: Tensor, normalized_shape: Ints, weight: Tensor | None = None, eps: float | None = None) -> Tensor:
    """Divides the last dimensions, of `normalized_shape`, by the root of their mean square, then scales them."""
    return _kiln.rms_norm(input, normalized_shape, weight, eps)


def batch_norm(
    input: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Tensor:
    """Normalises each channel of input [N, C, ...]. Training uses the batch's statistics and moves the running ones."""
    return _kiln.batch_norm(input, running_mean, running_var, weight, bias, training, momentum, eps)


def group_norm(
    input: Tensor, num_groups: int, weight: Tensor | None = None, bias: Tensor | None = None, eps: float = 1e-5
) -> Tensor:
    """Normalises each group of channels in each sample of input [N, C, ...]. Weight and bias are [C]."""
    return _kiln.group_norm(input, num_groups, weight, bias, eps)


def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
) -> Tensor:
    """softmax(scale * query key^T) value. A query that sees no key gives a zero row.

    A bool mask is true where a query sees a key, and a floating one is added to the scores.
    """
    return _kiln.scaled_dot_product_attention(query, key, value, attn_mask, dropout_p, is_causal, scale)


def positional_encoding(
    positions: Tensor,
    dim: int,
    layout: str = "planar_sin_cos",
    scale: float = 1.0,
    max_period: float = 10000.0,
    downscale_freq_shift: float = 1.0,
    dtype: DTypeLike | None = None,
) -> Tensor:
    """Maps positions of any shape to that shape plus [dim], of sines and cosines.

    With h = dim // 2, angle k is scale * position * max_period ** (-k / (h - downscale_freq_shift)). The layout is
    "planar_sin_cos", "planar_cos_sin", "interleaved_sin_cos" or "interleaved_cos_sin". The defaults give the timestep
    embedding of diffusion models; "interleaved_sin_cos" with a shift of 0 gives the transformer's table.
    """
    return _kiln.positional_encoding(positions, dim, layout, scale, max_period, downscale_freq_shift, dtype)


def random_horizontal_flip(images: Tensor, p: float = 0.5) -> Tensor:
    """Mirrors each of the images [N, C, H, W] left to right with probability `p`."""
    return _kiln.random_horizontal_flip(images, p)


def random_crop(images: Tensor, size: Ints, padding: Ints = 0, fill: float = 0) -> Tensor:
    """Pads each of the images [N, C, H, W] with `fill`, and cuts `size` out of it at a random place."""
    return _kiln.random_crop(images, size, padding, fill)


def nll_loss(
    input: Tensor, target: Tensor, weight: Tensor | None = None, *, ignore_index: int = -100, reduction: str = "mean"
) -> Tensor:
    """-weight[target] * input[target], for log-probabilities [C], [N, C] or [N, C, d1, ...] and int64 targets.

    The mean divides by the summed weights of the targets that count, and is 0 where that sum is 0.
    """
    return _kiln.nll_loss(input, target, weight, ignore_index, reduction)


def cross_entropy(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    *,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> Tensor:
    """`nll_loss` of the `log_softmax` of the logits. The reduction is "none", "mean" or "sum", as in every loss."""
    return _kiln.cross_entropy(input, target, weight, ignore_index, reduction, label_smoothing)


def mse_loss(input: Tensor, target: Tensor, *, reduction: str = "mean") -> Tensor:
    """The squared difference. The two shapes must be equal: they do not broadcast."""
    return _kiln.mse_loss(input, target, reduction)


def l1_loss(input: Tensor, target: Tensor, *, reduction: str = "mean") -> Tensor:
    """The absolute difference. The two shapes must be equal: they do not broadcast."""
    return _kiln.l1_loss(input, target, reduction)


def binary_cross_entropy_with_logits(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    *,
    reduction: str = "mean",
    pos_weight: Tensor | None = None,
) -> Tensor:
    """The cross-entropy between sigmoid(input) and target probabilities of the same shape, with no overflow."""
    return _kiln.binary_cross_entropy_with_logits(input, target, weight, reduction, pos_weight)
