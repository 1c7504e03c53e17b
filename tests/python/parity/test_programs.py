"""Whole programs of many families, eager and compiled, beside PyTorch in f64. KILN_PARITY_SEEDS gives more sizes."""

import itertools
import os

import kiln
import numpy as np
import pytest
import torch

from .compare import full_precision  # noqa: F401
from .programs import PROGRAMS


class Scope:
    """Makes a program's tensors in its first run, and gives the same ones again in each later run."""

    def __init__(self, library, seed, dtype, device):
        self.T, self.F = library, kiln if library is kiln else torch.nn.functional
        self.grad = kiln.grad if library is kiln else torch.autograd.grad
        self.seed, self.dtype, self.device = seed, dtype, device
        self.tensors, self.weights = [], []

    def run(self, program):
        self.places = itertools.count()
        loss = program(self, 5 + self.seed * 14 % 31)
        return [loss.detach(), *self.grad(loss, self.weights)]

    def next(self, draw, finish=lambda x: x):
        place = next(self.places)
        if place == len(self.tensors):
            x = self.T.tensor(draw(np.random.default_rng([self.seed, place]))).to(self.device)
            self.tensors.append(finish(x.to(self.dtype) if x.is_floating_point() else x))
        return self.tensors[place]

    def integers(self, limit, *shape):
        return self.next(lambda rng: rng.integers(limit, size=shape))

    def data(self, *shape):
        return self.next(lambda rng: rng.standard_normal(shape, np.float32))

    def images(self, *shape):
        x = self.data(*shape).detach()
        return kiln.to_channels_last(x) if self.T is kiln and self.seed % 2 else x

    def weight(self, *shape):
        def track(x):
            self.weights.append(x.requires_grad_())
            return x

        return self.next(
            lambda rng: rng.standard_normal(shape, np.float32) / np.float32(shape[-1] * np.prod(shape[1:-1])) ** 0.5,
            track,
        )


def largest_error(results, wanted):
    """As a share of each tensor's largest element, or of a hundredth of the largest of all."""
    wanted = [each.double().numpy() for each in wanted]
    least = max(np.abs(each).max() for each in wanted) / 100
    pairs = zip(results, wanted, strict=True)
    return np.max([np.abs(a.double().numpy() - b).max() / max(np.abs(b).max(), least) for a, b in pairs])


@pytest.mark.parametrize("seed", range(int(os.environ.get("KILN_PARITY_SEEDS", "2"))))
@pytest.mark.parametrize("name", PROGRAMS)
def test_a_program_has_pytorchs_loss_and_gradients(name, seed, device):
    wanted = Scope(torch, seed, torch.float64, "cpu").run(PROGRAMS[name])
    scope = Scope(kiln, seed, kiln.float32, device)
    assert largest_error(scope.run(PROGRAMS[name]), wanted) < 1e-4
    step = kiln.compile(lambda: scope.run(PROGRAMS[name]))
    assert max(largest_error(step(), wanted) for _ in range(2)) < 1e-4

    kiln.set_allow_tf32(True)  # as by default, which gives a GPU other kernels
    assert largest_error(step(), wanted) < 0.03

    with kiln.autocast(device, kiln.bfloat16):
        eager_error = largest_error(scope.run(PROGRAMS[name]), wanted)
        assert eager_error < 0.25
        assert largest_error(step(), wanted) < max(3 * eager_error, 0.02)
