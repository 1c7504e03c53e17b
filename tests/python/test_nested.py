"""Arguments that hold tensors or indices in other forms than the plainest."""

from collections import namedtuple
from dataclasses import dataclass

import kiln
import numpy as np
import pytest


@pytest.mark.parametrize("mask", [[False, False, True], np.array([False, False, True]), kiln.arange(3) > 1])
def test_a_mask_does_not_pass_for_the_indices_of_a_subset(mask):
    with pytest.raises(TypeError, match="mask of bools"):
        kiln.io.Subset([10, 20, 30], mask)
    assert list(kiln.io.Subset([10, 20, 30], np.nonzero(np.asarray(mask))[0])) == [30]


@dataclass
class Scaled:
    x: kiln.Tensor
    scale: float


def test_a_check_reaches_the_tensors_in_dataclasses_and_named_tuples():
    pair = namedtuple("Pair", "first second")
    x, y = (kiln.tensor([1.0, 2.0], dtype=kiln.float64, requires_grad=True) for _ in range(2))
    report = kiln.gradcheck(
        lambda p: p.first.x * p.first.x.detach() * p.first.scale + p.second, [pair(Scaled(x, 3), y)]
    )
    assert [(each.input_name, each.factor) for each in report.mismatches] == [("p[0]['x']", pytest.approx(0.5))]


def test_a_function_refuses_a_tracked_tensor_that_a_dataclass_hides():
    class Doubled(kiln.autograd.Function):
        @staticmethod
        def forward(ctx, given):
            return given.x * 2

    with pytest.raises(kiln.Error, match="argument 0 holds a tensor that requires a gradient"):
        Doubled.apply(Scaled(kiln.ones(2, requires_grad=True), 1))
