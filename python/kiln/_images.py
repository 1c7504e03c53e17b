"""Reading, writing and scaling pictures."""

from collections.abc import Sequence

from . import _kiln
from ._arguments import Path, encoded
from ._ops.functions import stack
from ._tensor import Tensor

_MAX_PIXELS = 178_956_970


def load_image(
    path: Path, mode: str = "unchanged", *, apply_exif_orientation: bool = True, max_pixels: int = _MAX_PIXELS
) -> Tensor:
    """A PNG or JPEG picture, whatever the file's name, as uint8 [channels, height, width] on the CPU.

    Of 16 bits it keeps the upper 8. A file that is cut short, damaged or too large is an error that names it.

    mode: "gray", "gray_alpha", "rgb", "rgba", or "unchanged" for the one of those that holds what the file has.
    apply_exif_orientation: turn the picture upright, as the camera noted.
    max_pixels: a larger picture is refused from its header.
    """
    return _kiln.load_image(encoded(path), mode, apply_exif_orientation, max_pixels)


def decode_image(
    data: bytes | bytearray | memoryview,
    mode: str = "unchanged",
    *,
    apply_exif_orientation: bool = True,
    max_pixels: int = _MAX_PIXELS,
) -> Tensor:
    """As `load_image`, for a file's content in memory."""
    return _kiln.decode_image(memoryview(data).tobytes(), mode, apply_exif_orientation, max_pixels)


def save_image(path: Path, image: Tensor, *, quality: int = 95) -> None:
    """Writes a picture as PNG or JPEG, by the path's extension, and whole or not at all.

    `image` is [height, width], [1 to 4 channels, height, width], or a batch of those, which `make_grid` lays out. It is
    uint8, bool, or floating from 0 to 1, where other values are clamped. `quality` is a JPEG file's, from 1 to 100.
    """
    _kiln.save_image(encoded(path), image, quality)


def encode_png(image: Tensor) -> bytes:
    """The content of the PNG file that `save_image` would write."""
    return _kiln.encode_image(image, None)


def encode_jpeg(image: Tensor, quality: int = 95) -> bytes:
    """The content of the JPEG file that `save_image` would write."""
    return _kiln.encode_image(image, quality)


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


def resize(image: Tensor, size: int | tuple[int, int]) -> Tensor:
    """Scales a uint8 picture on the CPU to (height, width), or to a square, as Pillow's bilinear filter does."""
    return _kiln.resize_image(image, size)


def resize_and_crop(image: Tensor, size: int | tuple[int, int]) -> Tensor:
    """Scales a uint8 picture on the CPU until it just covers `size`, and cuts that out of its middle."""
    return _kiln.resize_and_crop(image, size)


def random_resized_crop(
    image: Tensor,
    size: int | tuple[int, int],
    scale: tuple[float, float] = (0.08, 1),
    ratio: tuple[float, float] = (3 / 4, 4 / 3),
) -> Tensor:
    """Cuts a random part out of a uint8 picture on the CPU, and scales that to `size`.

    `scale` bounds the part's share of the area, and `ratio` its width over its height.
    """
    return _kiln.random_resized_crop(image, size, scale, ratio)
