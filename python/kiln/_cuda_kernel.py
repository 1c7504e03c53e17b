"""CUDA kernels that are compiled from their source while the program runs."""

from __future__ import annotations

import numbers
import operator
from collections.abc import Sequence

from . import _kiln
from ._arguments import names_in
from ._tensor import Tensor
from ._types import Path, encoded


class CudaKernel:
    """The `__global__` function `name` of a source, such as "scale" or "scale<float>", which NVRTC compiles.

    `options` are NVRTC's, such as "-DTILE=16". Compiling needs no GPU. If it fails, the error has NVRTC's messages.
    """

    def __init__(self, source: str, name: str, options: Sequence[str] = ()) -> None:
        if not isinstance(source, str):
            raise TypeError(f"CudaKernel: the source is a {type(source).__name__}, not text. For a path, use from_file")
        self._kernel = _kiln.SourceKernel(source, name, names_in(options))

    @classmethod
    def from_file(cls, path: Path, name: str, options: Sequence[str] = ()) -> CudaKernel:
        """The same for the source in a file, which may include those beside it."""
        kernel = cls.__new__(cls)
        kernel._kernel = _kiln.compile_kernel_file(encoded(path), name, names_in(options))
        return kernel

    @property
    def signature(self) -> str:
        """The name and the types of the parameters, such as "scale(const float*, float*, float)"."""
        return self._kernel.signature()

    def __call__(
        self, *args: Tensor | float | None, grid: int | Sequence[int], block: int | Sequence[int], shared_bytes: int = 0
    ) -> None:
        """Queues the kernel, with a tensor for each pointer and a number for each other parameter.

        `grid` counts blocks and `block` the threads in each, along one to three dimensions. `shared_bytes` is the size
        of an `extern __shared__` array. A pointer gets contiguous elements, or null for None. Unless it points to
        const, its tensor counts as written in place. For a gradient, call this inside an `autograd.Function`.
        """
        for index, value in enumerate(args):
            if value is not None and not isinstance(value, (Tensor, numbers.Real)):
                raise TypeError(f"{self!r}: argument {index} cannot be a {type(value).__name__}")
        self._kernel.launch(self._counts("grid", grid), self._counts("block", block), shared_bytes, args)

    def _counts(self, what: str, given: int | Sequence[int]) -> list[int]:
        counts = list(given) if isinstance(given, Sequence) else [given]
        if not 1 <= len(counts) <= 3 or not all(isinstance(count, numbers.Integral) for count in counts):
            raise TypeError(f"{self!r}: {what} must be one to three integers, but is {given!r}")
        return [*map(operator.index, counts), 1, 1][:3]

    def __repr__(self) -> str:
        return f"CudaKernel({self.signature})"
