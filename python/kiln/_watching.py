"""Watching a run: the log, the progress bar and the plot."""

from __future__ import annotations

import operator
import os
import sys
import weakref
from dataclasses import dataclass, field
from typing import SupportsFloat, TextIO

from . import _kiln
from ._ops.factory import tensor
from ._tensor import Tensor
from ._types import Path, encoded


def _text(what: str, text: str) -> bytes:
    if not isinstance(text, str):
        raise TypeError(f"{what} must be a str, but got {text!r}")
    return text.encode(errors="surrogatepass")


class SummaryWriter:
    """A log of numbers and pictures by tag and step: event files for TensorBoard, and "scalars.csv".

    A tensor is logged with the values that it has at the call, and the host does not wait for a GPU. A run that
    resumes opens the same folder. Its first point of each tag replaces what earlier runs logged for that tag from that
    step on, and those points move to the subfolder "replaced". The log is closed when the program ends, at the latest.

    purge_step: replace at once all that earlier runs logged from this step on.
    events: with False, only the CSV file is written, which needs no library.
    """

    def __init__(self, log_dir: Path, *, purge_step: int | None = None, events: bool = True) -> None:
        self.log_dir = os.fspath(log_dir)
        self._native = _kiln.SummaryWriter(encoded(log_dir), purge_step, events)
        weakref.finalize(self, self._native.close)

    @staticmethod
    def can_write_events() -> bool:
        """Whether kiln was built with the libraries that event files need: protobuf and ISA-L."""
        return _kiln.can_write_events()

    def add_scalar(self, tag: str, scalar_value: Tensor | SupportsFloat, global_step: int) -> None:
        """Logs a number, or the only element of a tensor on any device. The tag is any text, such as "loss/train"."""
        name, step = _text("add_scalar: the tag", tag), operator.index(global_step)
        if isinstance(scalar_value, Tensor):
            self._native.add_tensor(name, scalar_value, step)
        elif isinstance(scalar_value, SupportsFloat):
            self._native.add_number(name, float(scalar_value), step)
        else:
            raise TypeError(f"add_scalar: {tag!r} must be a number or a tensor, but got {scalar_value!r}")

    def add_image(self, tag: str, img_tensor: object, global_step: int, *, dataformats: str | None = None) -> None:
        """Logs a picture, or a batch as a grid: a tensor or an array, of uint8 or of floats from 0 to 1.

        It is [channels, height, width], [height, width] or [batch, channels, height, width], unless `dataformats` gives
        another order of those letters, such as "HWC" or "NHWC".
        """
        image = img_tensor if isinstance(img_tensor, Tensor) else tensor(img_tensor)
        if dataformats is not None:
            order = "NCHW"[-len(dataformats) :]
            if sorted(dataformats) != sorted(order) or len(dataformats) != image.ndim:
                raise ValueError(f"add_image: dataformats {dataformats!r} does not describe {tuple(image.shape)}")
            image = image.detach().permute([dataformats.index(letter) for letter in order])
        self._native.add_image(_text("add_image: the tag", tag), image, operator.index(global_step))

    def flush(self) -> None:
        """Waits until all that was logged is on the disk.

        If a write fails, this or the next call is an error, and the points are kept for another try.
        """
        self._native.flush()

    def close(self) -> None:
        """Flushes. To log more afterwards is an error."""
        self._native.close()

    def __enter__(self) -> SummaryWriter:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()


class ProgressBar:
    """Shows how far a run of steps has come: on a terminal as a bar; elsewhere as a line each tenth.

    A resumed run has made `first` steps already. Use it in a `with` block, whose end also ends the bar's line.
    """

    def __init__(self, title: str, steps: int, first: int = 0, *, file: TextIO | None = None) -> None:
        self._file = sys.stdout if file is None else file
        as_bar = self._file.isatty() and os.environ.get("TERM") != "dumb"
        self._native = _kiln.ProgressText(_text("ProgressBar: the title", title), steps, as_bar, first)

    def show(self, done: int, loss: float | None = None) -> None:
        """Says that `done` steps are made, with the time that is left and, if given, the loss."""
        print(self._native.show(done, loss), end="", file=self._file, flush=True)

    def interject(self) -> TextIO:
        """The stream, with the bar taken off it, for whole lines of other text: `print(..., file=bar.interject())`."""
        self._file.write(self._native.interject())
        return self._file

    def close(self) -> None:
        """Ends the bar's line."""
        if self._native.interject():
            print(file=self._file, flush=True)

    def __enter__(self) -> ProgressBar:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()


@dataclass
class LinePlot:
    """A line through points (x, y), such as a loss curve. Points that are not finite are left out."""

    title: str = ""
    x_label: str = ""
    y_label: str = ""
    points: list[tuple[float, float]] = field(default_factory=list)

    def _words(self) -> tuple[bytes, bytes, bytes]:
        return _text("the title", self.title), _text("x_label", self.x_label), _text("y_label", self.y_label)


def to_svg(plot: LinePlot) -> str:
    """The plot as an SVG picture. Both axes take in 0, and end on round numbers."""
    return _kiln.to_svg(plot._words(), list(plot.points))


def save_svg(path: Path, plot: LinePlot) -> None:
    """Writes the plot as an SVG picture, whole or not at all."""
    _kiln.save_svg(encoded(path), plot._words(), list(plot.points))
