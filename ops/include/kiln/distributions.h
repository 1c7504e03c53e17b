#pragma once

#include "kiln/ops/operand.h"

/// Probability distributions, as in PyTorch. Each object is a batch of independent ones. Outside a compiled step its
/// parameters' values are checked as it is made, which waits for a GPU, unless `validate_args` is false.
namespace kiln::distributions {

/// What the distributions share.
class Distribution {
 public:
  virtual ~Distribution() = default;

  /// The shape of the batch.
  virtual Shape batch_shape() const = 0;
  /// Draws of shape [sample_shape..., batch_shape()...], which have no gradient.
  Tensor sample(const Shape& sample_shape = {}) const;
  /// The logarithm of the probability, or of the density, of `value`, which broadcasts against the batch.
  virtual Tensor log_prob(const Tensor& value) const = 0;
  /// The entropy of each in the batch, in nats.
  virtual Tensor entropy() const = 0;

 protected:
  Distribution() = default;
  Distribution(const Distribution&) = default;
  Distribution& operator=(const Distribution&) = default;

 private:
  virtual Tensor draw(const Shape& shape) const = 0;
};

/// Options of `Normal`.
struct NormalOptions {
  bool validate_args = true;
};

/// The normal distribution with mean `loc` and standard deviation `scale`, which broadcast against each other.
class Normal : public Distribution {
 public:
  Normal(const Operand& loc, const Operand& scale, const NormalOptions& options = {});

  /// The parameters, in the batch's shape.
  const Tensor& loc() const { return loc_; }
  const Tensor& scale() const { return scale_; }
  /// As `sample`, but as loc + scale * noise, so that gradients flow to both.
  Tensor rsample(const Shape& sample_shape = {}) const;

  Shape batch_shape() const override { return loc_.shape(); }
  Tensor log_prob(const Tensor& value) const override;
  Tensor entropy() const override;

 private:
  Tensor draw(const Shape& shape) const override;

  Tensor loc_, scale_;
};

/// The parameter of a `Categorical` or a `Bernoulli`, in just one of its two forms: `Categorical({.logits = x})`.
struct ProbsOrLogits {
  Tensor probs = {};
  Tensor logits = {};
  bool validate_args = true;
};

/// A choice among the classes of the last dimension, drawn as i64. `probs` need not sum to 1, and a logit of -infinity
/// rules a class out.
class Categorical : public Distribution {
 public:
  explicit Categorical(const ProbsOrLogits& given);

  /// The probabilities, which sum to 1, and their logarithms.
  Tensor probs() const;
  Tensor logits() const;

  Shape batch_shape() const override;
  Tensor log_prob(const Tensor& value) const override;
  Tensor entropy() const override;

 private:
  Tensor draw(const Shape& shape) const override;

  Tensor probs_, logits_;  // the one that was given, normalised
};

/// A draw of 1 with probability `probs`, or sigmoid(logits), and else of 0, in the parameter's dtype.
class Bernoulli : public Distribution {
 public:
  explicit Bernoulli(const ProbsOrLogits& given);

  /// The probabilities of a 1, and their log-odds.
  Tensor probs() const;
  Tensor logits() const;

  Shape batch_shape() const override { return (probs_.defined() ? probs_ : logits_).shape(); }
  Tensor log_prob(const Tensor& value) const override;
  Tensor entropy() const override;

 private:
  Tensor draw(const Shape& shape) const override;

  Tensor probs_, logits_;  // the one that was given
};

}  // namespace kiln::distributions
