"""The distributions, beside torch.distributions."""

import math

import kiln
import numpy as np
import pytest
import torch

from .compare import assert_close, full_precision  # noqa: F401

RNG = np.random.default_rng(0)
MASKED = np.array([[0.5, -math.inf, 2], [1, 1, -math.inf]])
CLASSES, BITS = RNG.integers(3, size=(4, 1)), RNG.integers(2, size=(4, 1, 3)).astype(float)
CASES = {
    "Normal": ({"loc": RNG.standard_normal((2, 1)), "scale": RNG.random(3) + 0.1}, RNG.standard_normal((4, 1, 1))),
    "Normal with a number": ({"loc": RNG.standard_normal(3), "scale": 2}, RNG.standard_normal(3)),
    "Categorical of logits": ({"logits": RNG.standard_normal((2, 3))}, CLASSES),
    "Categorical of masked logits": ({"logits": MASKED}, CLASSES * 0),
    "Categorical of probs": ({"probs": np.array([[3.0, 0, 1], [1, 2, 2]])}, CLASSES),
    "Categorical of one row": ({"probs": RNG.random(3)}, CLASSES[0, 0]),
    "Bernoulli of logits": ({"logits": np.array([[-50, 0.5, 50], [0, 1, -2]])}, BITS),
    "Bernoulli of probs": ({"probs": np.array([[0, 0.3, 1], [0.5, 0.9, 0.1]])}, BITS),
}


def make(library, name, device):
    """The distribution, and its parameters that are tensors."""
    given = CASES[name][0]
    leaves = {key: library.tensor(x).to(device).requires_grad_() for key, x in given.items() if np.ndim(x) > 0}
    return getattr(library.distributions, name.split()[0])(**(given | leaves)), list(leaves.values())


@pytest.mark.parametrize("name", CASES)
def test_values_and_gradients(name, device):
    def figures(library, place, grad):
        distribution, leaves = make(library, name, place)
        logs, entropy = distribution.log_prob(library.tensor(CASES[name][1]).to(place)), distribution.entropy()
        parts = ("mean", "stddev") if name.startswith("Normal") else ("probs",)
        return (
            logs,
            entropy,
            *(getattr(distribution, part) for part in parts),
            *grad(logs.sum() + entropy.sum(), leaves),
        )

    for a, b in zip(figures(kiln, device, kiln.grad), figures(torch, "cpu", torch.autograd.grad), strict=True):
        assert_close(a, b, 1e-10, name)


@pytest.mark.parametrize("name", CASES)
def test_draws(name, device):
    kiln.manual_seed(1)
    ours, theirs = make(kiln, name, device)[0], make(torch, name, "cpu")[0]
    for shape in ((), (2, 5)):
        assert ours.sample(shape).shape == theirs.sample(shape).shape
    assert ours.sample((0,)).shape == (0, *ours.batch_shape)
    draws = ours.sample((20000,))
    assert not draws.requires_grad
    draws = torch.tensor(draws.cpu().numpy())
    assert draws.dtype == theirs.sample().dtype
    if name.startswith("Categorical"):
        assert (torch.nn.functional.one_hot(draws, 3).double().mean(0) - theirs.probs).abs().max() < 0.015
    else:
        assert (draws.mean(0) - theirs.mean).abs().max() < 0.05
        assert (draws.std(0) - theirs.stddev).abs().max() < 0.05


def test_a_compiled_step_draws_as_eager_does(device):
    loc = kiln.tensor([[0.5, -1.0, 0.0]] * 40, device=device, requires_grad=True)

    def step():
        drawn = kiln.distributions.Normal(loc, loc.exp()).rsample()
        policy, coin = kiln.distributions.Categorical(logits=drawn), kiln.distributions.Bernoulli(logits=drawn)
        action, side = policy.sample(), coin.sample()
        loss = (policy.log_prob(action) + policy.entropy()).sum() + coin.log_prob(side).sum()
        return action, side, *kiln.grad(loss, loc)

    results = []
    for run in (step, kiln.compile(step)):
        kiln.manual_seed(2)
        results.append([part for _ in range(3) for part in run()])
    assert not results[1][0].equal(results[1][3])
    assert all(a.allclose(b, atol=1e-4) for a, b in zip(*results, strict=True))


def test_rsample_has_gradients(device):
    loc, scale = (kiln.full((3,), value, device=device, requires_grad=True) for value in (1.0, 2.0))
    drawn = kiln.distributions.Normal(loc, scale).rsample((5,))
    by_loc, by_scale = kiln.grad(drawn.sum(), (loc, scale))
    assert by_loc.tolist() == [5, 5, 5]
    assert by_scale.allclose(((drawn - 1) / 2).sum(0), atol=1e-5)


@pytest.mark.parametrize(
    ("kind", "given", "message"),
    [
        ("Normal", {"loc": [0.0, 0.0], "scale": [1.0, -2.0]}, r"scale must be positive, but number 1 of \[2\] is -2"),
        ("Normal", {"loc": [math.nan], "scale": [1.0]}, "loc must not be NaN"),
        ("Categorical", {}, "needs either probs or logits, but got neither"),
        ("Categorical", {"probs": [0.0, 0.0]}, "sum of probs must be positive"),
        ("Categorical", {"logits": [0.0, math.nan]}, "largest logit must be finite"),
        ("Bernoulli", {"probs": [1.5]}, r"probs must be in \[0, 1\], but number 0 of \[1\] is 1.5"),
        ("Bernoulli", {"probs": [1]}, "needs floating"),
    ],
)
def test_bad_parameters(kind, given, message):
    with pytest.raises(kiln.Error, match=f"{kind}: .*{message}"):
        getattr(kiln.distributions, kind)(**{key: kiln.tensor(values) for key, values in given.items()})
