"""The functions on pictures that the build does not write from the headers."""

import operator
from collections.abc import Sequence

from . import _kiln
from ._ops.functions import stack
from ._tensor import Tensor


def decode_image(
    data: bytes | bytearray | memoryview,
    mode: str = "unchanged",
    *,
    apply_exif_orientation: bool = True,
    max_pixels: int = 178_956_970,
) -> Tensor:
    """As `load_image`, for a file's content in memory."""
    return _kiln.decode_image(memoryview(data).tobytes(), mode, apply_exif_orientation, max_pixels)


def encode_png(image: Tensor) -> bytes:
    """The content of the PNG file that `save_image` would write."""
    return _kiln.encode_image(image, None)


def encode_jpeg(image: Tensor, quality: int = 95) -> bytes:
    """The content of the JPEG file that `save_image` would write."""
    return _kiln.encode_image(image, operator.index(quality))


def make_grid(
    images: Tensor | Sequence[Tensor],
    nrow: int = 8,
    padding: int = 2,
    normalize: bool = False,
    value_range: tuple[float, float] | None = None,
    scale_each: bool = False,
    pad_value: float = 0,
) -> Tensor:
    """Lays pictures [N, C, H, W] out as one, with `nrow` in each row, as torchvision does.

    With `normalize` it is float32, in which `value_range` has become 0 to 1. By default that is the lowest and the
    highest value: of all pictures, or with `scale_each` of each.
    """
    batch = images if isinstance(images, Tensor) else stack(list(images))
    return _kiln.make_grid(batch, nrow, padding, normalize, value_range, scale_each, pad_value)
