"""Probability distributions, as in PyTorch. Each object is a batch of independent ones.

Outside a compiled step its parameters' values are checked as it is made, which waits for a GPU, unless
`validate_args` is False.
"""

from . import _kiln
from ._tensor import Tensor
from ._types import Ints

__all__ = ["Bernoulli", "Categorical", "Distribution", "Normal"]


class Distribution:
    """What the distributions share."""

    _native: _kiln.Distribution

    @property
    def batch_shape(self) -> tuple[int, ...]:
        """The shape of the batch."""
        return self._native.batch_shape()

    def sample(self, sample_shape: Ints = ()) -> Tensor:
        """Draws of shape `sample_shape + batch_shape`, which have no gradient."""
        return self._native.sample(sample_shape)

    def log_prob(self, value: Tensor) -> Tensor:
        """The logarithm of the probability, or of the density, of `value`, which broadcasts against the batch."""
        return self._native.log_prob(value)

    def entropy(self) -> Tensor:
        """The entropy of each in the batch, in nats."""
        return self._native.entropy()

    def __repr__(self) -> str:
        return f"{type(self).__name__}(batch_shape={self.batch_shape})"


class Normal(Distribution):
    """The normal distribution with mean `loc` and standard deviation `scale`, which broadcast against each other."""

    _native: _kiln.Normal

    def __init__(self, loc: Tensor | float, scale: Tensor | float, validate_args: bool | None = None) -> None:
        self._native = _kiln.Normal(loc, scale, validate_args is not False)
        self.loc = self.mean = self._native.loc()
        self.scale = self.stddev = self._native.scale()

    def rsample(self, sample_shape: Ints = ()) -> Tensor:
        """As `sample`, but as loc + scale * noise, so that gradients flow to both."""
        return self._native.rsample(sample_shape)


class _WithProbs(Distribution):
    _kind: type[_kiln.Categorical] | type[_kiln.Bernoulli]
    _native: _kiln.Categorical | _kiln.Bernoulli

    def __init__(
        self, probs: Tensor | None = None, logits: Tensor | None = None, validate_args: bool | None = None
    ) -> None:
        self._native = self._kind(probs, logits, validate_args is not False)

    @property
    def probs(self) -> Tensor:
        """The probabilities."""
        return self._native.probs()

    @property
    def logits(self) -> Tensor:
        """Their logarithms for a Categorical, and their log-odds for a Bernoulli."""
        return self._native.logits()


class Categorical(_WithProbs):
    """A choice among the classes of the last dimension, drawn as int64. Give either `probs` or `logits`.

    `probs` need not sum to 1, and a logit of -inf rules a class out.
    """

    _kind = _kiln.Categorical


class Bernoulli(_WithProbs):
    """A draw of 1 with probability `probs`, or sigmoid(`logits`), and else of 0. Give just one of the two."""

    _kind = _kiln.Bernoulli
