"""Shapes and values at which an op takes another way through its kernels: thin, long and strided ones."""

from collections.abc import Callable
from typing import Any

import kiln
import numpy as np
import pytest
import torch
import torch.nn.functional as F


def same(device: str, function: Callable[..., Any], *arrays: np.ndarray, tolerance: float = 0) -> None:
    """Compares `function(library, *tensors)` and its gradients with PyTorch's on the CPU, in f64 unless exactly."""
    ours = [kiln.tensor(x, device=device).requires_grad_(x.dtype.kind == "f") for x in arrays]
    wide = [x.astype(np.float64) if x.dtype.kind == "f" and tolerance else x for x in arrays]
    theirs = [torch.tensor(x, requires_grad=x.dtype.kind == "f") for x in wide]
    found, expected = [function(kiln, *ours)], [function(torch, *theirs)]
    if expected[0].requires_grad:
        upstream = np.random.default_rng(0).integers(-4, 5, expected[0].shape).astype(arrays[0].dtype)
        found += kiln.grad(found, [x for x in ours if x.requires_grad], [kiln.tensor(upstream, device=device)])
        expected += torch.autograd.grad(expected, [x for x in theirs if x.requires_grad], [torch.tensor(upstream)])
    for a, b in zip(found, expected, strict=True):
        wanted = b.detach().numpy()
        scale = np.abs(wanted).max() if tolerance else 0
        np.testing.assert_allclose(a.detach().cpu().numpy(), wanted, rtol=tolerance, atol=tolerance * scale)


def functional(lib: Any) -> Any:
    return F if lib is torch else kiln


def whole_numbers(shape: tuple[int, ...], bound: int = 9) -> np.ndarray:
    return np.random.default_rng(len(shape)).integers(-bound, bound + 1, shape).astype(np.float32)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_remainder_has_the_bits_of_fmod(dtype: Any, device: str) -> None:
    rng = np.random.default_rng(1)
    b = (rng.standard_normal(4096) * 10.0 ** rng.integers(-3, 4, 4096)).astype(dtype)
    multiples = b * rng.integers(-1000, 1000, 4096).astype(dtype)
    extremes = np.resize(np.array([1e30, -1e-30, 0, -0.0, np.inf, np.nan, 3], dtype), 4096)
    for a, divisor in [(multiples, b), (np.nextafter(multiples, b), b), (b * 1e-30, b), (extremes, b), (b, extremes)]:
        found = kiln.remainder(kiln.tensor(a, device=device), kiln.tensor(divisor, device=device)).cpu().numpy()
        with np.errstate(invalid="ignore"):
            rest = np.fmod(a, divisor)
            expected = np.where((rest != 0) & ((rest < 0) != (divisor < 0)), rest + divisor, rest)
        np.testing.assert_array_equal(found, expected)
        np.testing.assert_array_equal(np.signbit(found[found == 0]), np.signbit(expected[found == 0]))


@pytest.mark.parametrize("shape", [(9001, 3), (2, 700, 5), (300, 270), (4, 40)])
def test_the_first_extreme_of_a_column_wins(shape: tuple[int, ...], device: str) -> None:
    x = whole_numbers(shape, 500)
    x[..., 0] = -np.inf
    x[..., shape[-2] // 2 :: 3, 1] = np.nan
    for y in (x, np.nan_to_num(x, neginf=0).astype(np.int64)):
        same(
            device,
            lambda lib, t: lib.stack([t.argmax(-2), t.argmin(-2), t[..., ::2].argmax(-2).sum() + t.argmin(-2)]),
            y,
        )


def test_every_other_element_is_summed_and_converted(device: str) -> None:
    x = whole_numbers((5, 20001))
    same(device, lambda lib, t: lib.stack([t[:, ::2].sum(1), t[:, 1::3].amax(1).detach()]), x)
    same(device, lambda lib, t: t[:, ::2].double().float() + (t > 0)[:, ::2], x)


@pytest.mark.parametrize(("shape", "dims"), [((3, 5001), 1), ((5001, 3), 0), ((7, 3, 6), 1), ((5, 2, 9), None)])
def test_prod(shape: tuple[int, ...], dims: int | None, device: str) -> None:
    x = 1 + whole_numbers(shape) / 512
    same(device, lambda lib, t: t.prod() if dims is None else t.prod(dims), x, tolerance=1e-4)


@pytest.mark.parametrize("shape", [(2, 50001, 1), (1, 30011, 3)])
def test_cumprod_of_a_long_line_keeps_its_digits(shape: tuple[int, ...], device: str) -> None:
    same(device, lambda lib, t: t.cumprod(1), 1 + whole_numbers(shape) / 2**22, tolerance=1e-5)


@pytest.mark.parametrize(
    ("shape", "size"), [((700, 3, 1), 3), ((90, 2, 5), 9), ((130, 601, 1), 40), ((1, 530, 131), 2000), ((3, 70, 2), 1)]
)
def test_sums_by_an_index(shape: tuple[int, int, int], size: int, device: str) -> None:
    index = np.random.default_rng(2).integers(0, size, shape)
    x, source = whole_numbers((shape[0], size, shape[2])), whole_numbers(shape)
    same(device, lambda lib, t, i, s: t.scatter_add(1, i, s), x, index, source)
    same(device, lambda lib, t, i, s: t.index_add(1, i[0, :, 0], s), x, index, source)
    same(device, lambda lib, t, i: t.index_select(1, i[0, :, 0]), x, index)


def test_scatter_add_rounds_16_bits_once(device: str) -> None:
    ones = kiln.ones(2, 512, dtype=kiln.bfloat16, device=device)
    sums = kiln.scatter_add(ones[:, :1] * 16384, 1, kiln.zeros_like(ones).long(), ones)
    assert sums.tolist() == [[16896], [16896]]


@pytest.mark.parametrize("shape", [(2, 3, 9, 1100), (2, 8, 7, 5), (3, 5, 1, 700)])
@pytest.mark.parametrize("channels_last", [False, True])
def test_average_pools(shape: tuple[int, ...], channels_last: bool, device: str) -> None:
    for pool in (lambda f, t: f.adaptive_avg_pool2d(t, (2, 3)), lambda f, t: f.avg_pool2d(t, 3, 1, 1)):

        def pooled(lib: Any, t: Any, pool: Any = pool) -> Any:
            return pool(functional(lib), kiln.to_channels_last(t) if channels_last and lib is kiln else t)

        same(device, pooled, whole_numbers(shape), tolerance=1e-5)


def test_grid_sample_outside_the_image_sees_none_of_it(device: str) -> None:
    image = kiln.full((1, 1, 2, 2), np.inf, device=device)
    grid = kiln.tensor([[[[-1.6, 0.0], [1.6, 0.0], [0.0, -1e9], [0.0, 1e9]]]], device=device)
    assert kiln.grid_sample(image, grid, align_corners=False).flatten().tolist() == [0, 0, 0, 0]


def test_triangles_keep_values_that_are_not_finite(device: str) -> None:
    x = np.resize(np.array([np.nan, np.inf, 1, -np.inf, 2], np.float32), (2, 3, 4))
    for diagonal in (-5, -1, 0, 2, 9):
        same(device, lambda lib, t, k=diagonal: lib.stack([t.tril(k), t.triu(k)]), x)


@pytest.mark.parametrize("shape", [(), (7,), (64,), (3, 0), (41, 3, 67)])
def test_nonzero(shape: tuple[int, ...], device: str) -> None:
    for share in (0, 0.5, 1):
        same(device, lambda lib, t: t.nonzero(), np.asarray(np.random.default_rng(3).random(shape) < share))


def test_repeat_of_more_dimensions_than_one_copy_can_take(device: str) -> None:
    same(device, lambda lib, t: t.repeat(2, 2, 3, 2, 1, 2, 2), whole_numbers((2, 1, 3, 2, 2, 2)))


@pytest.mark.parametrize(("rows", "classes"), [(1001, 3), (5, 130), (2, 20001)])
def test_multinomial_draws_the_only_classes_with_weight(rows: int, classes: int, device: str) -> None:
    chosen = np.random.default_rng(4).integers(0, classes - 1, rows)
    weights = np.zeros((rows, classes), np.float32)
    weights[range(rows), chosen] = 1
    assert kiln.multinomial(kiln.tensor(weights, device=device), 1)[:, 0].tolist() == chosen.tolist()
    weights[:, -1] = 1e-30
    drawn = kiln.multinomial(kiln.tensor(weights, device=device), 2)
    assert drawn.tolist() == [[first, classes - 1] for first in chosen]


@pytest.mark.parametrize("length", [3, 37, 1024, 9001])
def test_topk_of_any_k(length: int, device: str) -> None:
    x = np.random.default_rng(5).permutation(5 * length).reshape(5, length).astype(np.float32)
    for k in sorted({min(k, length) for k in (1, 2, 3, 8, 33, 600, length)}):
        same(device, lambda lib, t, k=k: t.topk(k, 1)[0], x)


def test_randperm_gives_the_orders_of_version_0_1(device: str) -> None:
    kiln.manual_seed(5)
    assert kiln.randperm(9, device=device).tolist() == [0, 3, 2, 5, 4, 1, 7, 8, 6]
    assert kiln.randperm(100001, dtype=kiln.int32, device=device)[::25000].tolist() == [
        83966,
        11981,
        27439,
        64190,
        65798,
    ]


@pytest.mark.parametrize("columns", [8195, 16384, 32768, 32771])
def test_softmax_of_the_longest_rows_that_registers_hold(columns: int, device: str) -> None:
    same(device, lambda lib, t: t.softmax(1), whole_numbers((3, columns)), tolerance=1e-5)
