"""Exported losses of classes, where no target counts."""

# ruff: noqa: F811

import kiln
import numpy as np
import pytest
from onnx_runs import export, needs_onnx  # noqa: F401

pytestmark = needs_onnx


@pytest.mark.parametrize("loss", [kiln.cross_entropy, kiln.nll_loss])
@pytest.mark.parametrize(("weight", "targets"), [(None, [-100, -100]), ([0.0, 1.0, 1.0], [0, -100])])
def test_a_mean_of_no_targets_is_zero(loss, weight, targets, export):
    def model(scores, classes):
        return loss(scores, classes, weight=None if weight is None else kiln.tensor(weight))

    scores, ordinary = kiln.randn(2, 3), kiln.tensor([1, 2])
    exported = export(model, [scores, ordinary])
    exported.check(model, scores, ordinary)
    assert model(scores, kiln.tensor(targets)).item() == 0
    assert exported.run(scores.numpy(), np.array(targets))[0] == 0


@pytest.mark.parametrize("smoothing", [0.0, 0.1])
def test_a_class_of_no_weight_may_be_ruled_out(smoothing, export):
    def model(scores, classes):
        return kiln.cross_entropy(scores, classes, weight=kiln.tensor([0.0, 1.0, 2.0]), label_smoothing=smoothing)

    scores, classes = kiln.tensor([[-np.inf, 1.0, 2.0], [-np.inf, 0.5, 0.0]]), kiln.tensor([0, 2])
    assert np.isfinite(model(scores, classes).item())
    export(model, [scores, classes]).check(model, scores, classes)
