"""The CPU's kernels for depthwise convolution and for pooling planes, over seeded shapes, beside PyTorch."""

import kiln
import numpy as np
import pytest
import torch


def both_ways(call, arrays):
    """Holds kiln's result and gradients to PyTorch's."""
    found = []
    for library, functional in ((kiln, kiln), (torch, torch.nn.functional)):
        leaves = [library.tensor(array).requires_grad_() for array in arrays]
        result = call(functional, *leaves)
        result.backward(library.tensor(np.random.default_rng(0).standard_normal(tuple(result.shape), np.float32)))
        found.append([result.detach().numpy()] + [leaf.grad.numpy() for leaf in leaves])
    for ours, theirs in zip(*found, strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("seed", range(12))
def test_depthwise_convolution_of_channels_last_images(seed):
    rng = np.random.default_rng(seed)
    channels, (height, width) = (
        int(rng.choice([16, 19, 40, 127, 200])),
        (12, 300) if seed == 0 else rng.integers(9, 14, 2),
    )
    stride, padding, dilation, taps = (
        tuple(rng.integers(*span, 2).tolist()) for span in ((1, 4), (0, 4), (1, 3), (1, 6))
    )
    shapes = ((2, height, width, channels), (channels, 1, *taps), (channels,))
    both_ways(
        lambda f, x, w, b: f.conv2d(x.permute(0, 3, 1, 2), w, b, stride, padding, dilation, channels),
        [rng.standard_normal(shape, np.float32) for shape in shapes],
    )


@pytest.mark.parametrize("seed", range(12))
def test_max_pooling_of_contiguous_images_with_ties(seed):
    rng = np.random.default_rng(seed)
    size, stride, dilation = (tuple(rng.integers(*span, 2).tolist()) for span in ((2, 5), (1, 4), (1, 3)))
    padding = tuple(int(rng.integers(0, each // 2 + 1)) for each in size)
    x = rng.integers(-3, 3, (2, 3, 9, 800 if seed == 0 else 14)).astype(np.float32)
    both_ways(lambda f, x: f.max_pool2d(x, size, stride, padding, dilation, ceil_mode=seed % 2 == 1), [x])
