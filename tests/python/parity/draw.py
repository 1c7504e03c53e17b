"""Seeded random arguments, described once and then made in either library."""

import math
import os
import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import numpy as np
import torch

T = TypeVar("T")
CASES = int(os.environ.get("KILN_PARITY_CASES", "25"))
FLOATS = ["float64", "float32", "bfloat16", "float16"]
INTEGERS = ["int64", "int32", "uint8"]
DTYPES = [*FLOATS, *INTEGERS, "bool"]
DEVICE = "<device>"  # an argument that stands for the device under test


@dataclass
class Input:
    """A tensor: `stored[cut].permute(order).expand(shape)`."""

    stored: Any
    cut: tuple[slice, ...]
    order: list[int]
    shape: list[int]
    dtype: str
    requires_grad: bool
    keeps_layout: bool = False

    def make(self, lib: Any, device: str = "cpu", widen: bool = False) -> Any:
        """PyTorch gets a contiguous tensor, because some of its kernels crash on the other layouts."""
        dtype = "float64" if widen and self.dtype in FLOATS else self.dtype
        x = lib.tensor(self.stored).to(getattr(lib, dtype)).to(device)
        if self.shape:
            x = x[self.cut].permute(self.order).expand(self.shape).detach()
        if lib is torch and not self.keeps_layout:
            x = x.clone(memory_format=torch.contiguous_format)
        return x.requires_grad_(self.requires_grad)

    def __repr__(self) -> str:
        x = replace(self, keeps_layout=True).make(torch).detach()
        values = f" {x.tolist()}" if x.numel() <= 12 else ""
        return f"<{self.dtype}{self.shape} strides {x.stride()}{' grad' * self.requires_grad}{values}>"


@dataclass
class DType:
    """A dtype as an argument."""

    name: str


class Call:
    """The arguments of one case."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self.args, self.kwargs = args, kwargs

    def __repr__(self) -> str:
        return "(" + ", ".join([*map(repr, self.args), *(f"{k}={v!r}" for k, v in self.kwargs.items())]) + ")"


class Draw(random.Random):
    """The choices of one case, whose floating tensors share a dtype, and have ties or non-finite values, or not."""

    def __init__(self, seed: str, dtype: str = "float64") -> None:
        super().__init__(seed)
        self.numpy = np.random.default_rng(self.getrandbits(64))
        self.dtype = dtype
        self.ties = self.chance(0.25)
        self.non_finite = self.chance(0.2)
        self.gradients = True

    def chance(self, p: float = 0.5) -> bool:
        return self.random() < p

    def one(self, *choices: T) -> T:
        return self.choice(choices)

    def maybe(self, value: T) -> T | None:
        return value if self.chance(0.65) else None

    def some(self, **keywords: Any) -> dict[str, Any]:
        """Leaves keywords out at random, so that their defaults are compared too."""
        return {name: value for name, value in keywords.items() if self.chance(0.65)}

    def size(self, least: int = 0) -> int:
        """Mostly small; at times empty, or long enough for vectorised loops and their tails."""
        return max(least, self.choices([0, self.randint(1, 5), self.one(8, 16, 33, 64, 130)], [1, 20, 4])[0])

    def shape(self, min_rank: int = 0, max_rank: int = 4, least: int = 0, most: int = 5000) -> list[int]:
        while True:
            shape = [self.size(least) for _ in range(self.randint(min_rank, max_rank))]
            if math.prod(max(size, 1) for size in shape) <= most:
                return shape

    def within(self, shape: Sequence[int]) -> list[int]:
        """A shape that broadcasts to `shape`."""
        return [self.one(size, size, 1) for size in shape[self.one(0, self.randint(0, len(shape))) :]]

    def dim(self, shape: Sequence[int]) -> int:
        rank = max(len(shape), 1)
        return self.randrange(-rank, rank)

    def dims(self, shape: Sequence[int]) -> list[int]:
        rank = max(len(shape), 1)
        return [dim - self.one(0, rank) for dim in self.sample(range(rank), self.randint(1, rank))]

    def pair(self, low: int, high: int) -> int | tuple[int, int]:
        first, second = self.randint(low, high), self.randint(low, high)
        return first if self.chance() else (first, second)

    def number(self) -> Any:
        """A number that every floating dtype holds exactly."""
        return self.one(self.randint(0, 3), self.randint(-8, 8) / 4, self.randint(-8, 8) / 4)

    def finite_gradients(self) -> "Draw":
        """For ops whose gradient is not PyTorch's where the result is NaN or infinite: there only values count."""
        self.gradients = not self.non_finite
        return self

    def any_dtype(self) -> str:
        return self.dtype if self.chance(0.6) else self.choice(DTYPES)

    def tensor(self, shape: Sequence[int], dtype: str = "", *, wild: bool = False, **options: Any) -> Input:
        """Normal values, or small integers. A `wild` one has NaN and infinities in some of the cases."""
        dtype = dtype or self.dtype
        if dtype not in FLOATS:
            is_signed = dtype in INTEGERS[:2] and len(shape) > 0  # PyTorch wraps a negative scalar beside a u8 tensor
            return self.integers(shape, -6 * is_signed, 2 if dtype == "bool" else 7, dtype, **options)
        values = self.numpy.normal(0, 1.5, shape)
        if self.ties:
            values = values.round() + 0.0
        if wild and self.non_finite:
            odd = self.numpy.choice([math.nan, math.inf, -math.inf, 0.0], shape)
            values = np.where(self.numpy.random(shape) < self.one(0.05, 0.4), odd, values)
        return self.lay_out(values, dtype, **options)

    def between(self, shape: Sequence[int], low: float, high: float, **options: Any) -> Input:
        return self.lay_out(self.numpy.uniform(low, high, shape), self.dtype, **options)

    def integers(self, shape: Sequence[int], low: int, high: int, dtype: str = "int64", **options: Any) -> Input:
        return self.lay_out(self.numpy.integers(low, max(high, low + 1), shape), dtype, **options)

    def lay_out(self, values: Any, dtype: str, grad: bool = True, writable: bool = False) -> Input:
        """Stores the values contiguously, channels-last, permuted, with gaps and an offset, or expanded."""
        values = np.asarray(values)
        shape, rank = list(values.shape), values.ndim
        if dtype in FLOATS and not dtype == self.dtype == "float64":
            # Values that every floating dtype holds, so that promotion and widening change no comparison.
            values = torch.tensor(values).bfloat16().half().double().numpy()
        if rank and self.chance(0.1) and not writable:
            values = values[(slice(None),) * self.randrange(rank) + (slice(1),)]
        in_order = list(range(rank))
        axes = self.one(in_order, in_order, self.sample(in_order, rank), [0, 2, 3, 1] if rank == 4 else in_order)
        values = values.transpose(axes)
        gaps = [(self.randint(0, 1), self.one(1, 1, 2)) for _ in axes] if self.chance(0.25) else [(0, 1)] * rank
        stored = np.full([start + size * step for size, (start, step) in zip(values.shape, gaps, strict=True)], 99.0)
        cut = tuple(slice(start, None, step) for start, step in gaps)
        stored[cut] = values
        requires_grad = grad and self.gradients and not writable and dtype in FLOATS and self.chance(0.9)
        return Input(stored, cut, [axes.index(axis) for axis in in_order], shape, dtype, requires_grad)


def draws(name: str, count: int = CASES) -> Iterator[Draw]:
    """Case i is the same however many there are."""
    for i in range(count):
        yield Draw(f"{name} {i}", ["float64", *FLOATS][i % 5])
