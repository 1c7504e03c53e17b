"""CPU kernels that take rows in batches, or a row in steps of several sizes, at every length where the way changes."""

import itertools

import kiln
import pytest
import torch
import torch.nn.functional as F

LENGTHS = [*range(1, 37), 63, 700]


def whole_numbers(*shape, dtype=torch.float32):
    return torch.randint(0, 9, shape, generator=torch.Generator().manual_seed(sum(shape))).to(dtype)


def assert_equal(ours, expected):
    assert torch.equal(torch.from_dlpack(ours), expected)


@pytest.mark.parametrize("dtype", [torch.uint8, torch.float32, torch.float64])
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_pad_and_flip(dtype, layout):
    for width in LENGTHS:
        x = whole_numbers(2, 3, 41, width, dtype=dtype).contiguous(memory_format=layout)
        ours, side = kiln.from_dlpack(x), min(2, width - 1)
        assert_equal(kiln.pad(ours, (1, 3, -2, 4), value=7), F.pad(x, (1, 3, -2, 4), value=7))
        for mode in ["reflect", "replicate", "circular"]:
            assert_equal(kiln.pad(ours, (side, 0, 3, 2), mode), F.pad(x, (side, 0, 3, 2), mode))
        for dims in [[3], [2], [1, 3]]:
            assert_equal(kiln.flip(ours, dims), x.flip(dims))


def test_products_with_a_vector():
    for rows, depth in itertools.product([1, 3, 4, 9, 37], LENGTHS):
        a, v = whole_numbers(3, rows, depth), whole_numbers(3, depth, 1)
        for matrix in [a, a.mT.contiguous().mT]:
            assert_equal(kiln.from_dlpack(matrix) @ kiln.from_dlpack(v), a @ v)
            assert_equal(kiln.from_dlpack(v.mT) @ kiln.from_dlpack(matrix.mT), v.mT @ a.mT)


def test_layer_norm():
    for length in LENGTHS:
        x = whole_numbers(11, length)
        ours = torch.from_dlpack(kiln.layer_norm(kiln.from_dlpack(x), (length,)))
        torch.testing.assert_close(ours, F.layer_norm(x, (length,)))


@pytest.mark.parametrize("name", ["logical_and", "logical_or", "logical_xor"])
def test_masks_that_are_sliced_transposed_or_broadcast(name):
    for length in LENGTHS:
        a, b = (whole_numbers(900, length + 2) > 3)[:, 2:], whole_numbers(900, length) > 4
        for x, y in [(a, b), (a.t(), b.t()), (a, b[0]), (a, b[:, :1])]:
            assert_equal(getattr(kiln, name)(kiln.from_dlpack(x), kiln.from_dlpack(y)), getattr(torch, name)(x, y))
