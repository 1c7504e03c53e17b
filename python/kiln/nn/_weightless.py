"""The layers without weights. Where PyTorch's take `inplace` these do too, and ignore it."""

from __future__ import annotations

from .._tensor import Tensor
from .._types import Ints
from ._layer import Layer
from ._module import Module


class ReLU(Layer):
    """`relu` as a layer."""

    def __init__(self, inplace: bool = False) -> None:
        super().__init__("ReLU")


class SiLU(Layer):
    """`silu` as a layer."""

    def __init__(self, inplace: bool = False) -> None:
        super().__init__("SiLU")


class Sigmoid(Layer):
    """`sigmoid` as a layer."""

    def __init__(self) -> None:
        super().__init__("Sigmoid")


class Tanh(Layer):
    """`tanh` as a layer."""

    def __init__(self) -> None:
        super().__init__("Tanh")


class LeakyReLU(Layer):
    """`leaky_relu` as a layer."""

    def __init__(self, negative_slope: float = 0.01, inplace: bool = False) -> None:
        super().__init__("LeakyReLU", negative_slope=negative_slope)


class GELU(Layer):
    """`gelu` as a layer. `approximate` is "none" or "tanh"."""

    def __init__(self, approximate: str = "none") -> None:
        super().__init__("GELU", approximate=approximate)


class Softmax(Layer):
    """`softmax` as a layer."""

    def __init__(self, dim: int) -> None:
        super().__init__("Softmax", dim=dim)


class LogSoftmax(Layer):
    """`log_softmax` as a layer."""

    def __init__(self, dim: int) -> None:
        super().__init__("LogSoftmax", dim=dim)


class MaxPool2d(Layer):
    """`max_pool2d` as a layer. The stride is by default the window's size."""

    def __init__(
        self,
        kernel_size: Ints,
        stride: Ints | None = None,
        padding: Ints = 0,
        dilation: Ints = 1,
        *,
        ceil_mode: bool = False,
    ) -> None:
        super().__init__(
            "MaxPool2d", kernel_size=kernel_size, stride=stride, padding=padding, dilation=dilation, ceil_mode=ceil_mode
        )


class AvgPool2d(Layer):
    """`avg_pool2d` as a layer. The stride is by default the window's size."""

    def __init__(
        self,
        kernel_size: Ints,
        stride: Ints | None = None,
        padding: Ints = 0,
        ceil_mode: bool = False,
        count_include_pad: bool = True,
    ) -> None:
        super().__init__(
            "AvgPool2d",
            kernel_size=kernel_size,
            stride=stride,
            padding=padding,
            ceil_mode=ceil_mode,
            count_include_pad=count_include_pad,
        )


class AdaptiveAvgPool2d(Layer):
    """`adaptive_avg_pool2d` as a layer."""

    def __init__(self, output_size: Ints) -> None:
        super().__init__("AdaptiveAvgPool2d", output_size=output_size)


class Dropout(Layer):
    """`dropout` in training mode, and nothing outside it."""

    def __init__(self, p: float = 0.5, inplace: bool = False) -> None:
        super().__init__("Dropout", p=p)


class Flatten(Layer):
    """Reshapes dimensions `start_dim` to `end_dim` into one: by default all but the batch's."""

    def __init__(self, start_dim: int = 1, end_dim: int = -1) -> None:
        super().__init__("Flatten", start_dim=start_dim, end_dim=end_dim)


class Identity(Module):
    """Returns its input. It keeps the place of a layer that is left out, whose arguments it takes and ignores."""

    def __init__(self, *args: object, **kwargs: object) -> None:
        super().__init__()

    def forward(self, input: Tensor) -> Tensor:
        """The input."""
        return input
