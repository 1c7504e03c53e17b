#pragma once

#include "kiln/tensor.h"

namespace kiln {

/// max(x, 0). NaN stays NaN.
Tensor relu(const Tensor& x);

/// The hyperbolic tangent.
Tensor tanh(const Tensor& x);

/// 1 / (1 + exp(-x)).
Tensor sigmoid(const Tensor& x);

/// input * sigmoid(input).
Tensor silu(const Tensor& input);

/// `input` where it is positive, else negative_slope * input.
Tensor leaky_relu(const Tensor& input, double negative_slope = 0.01);

/// What `gelu` takes for the normal distribution function: itself, or a curve made of tanh.
enum class Approximation : uint8_t { none, tanh };

/// Options of `gelu`.
struct GeluOptions {
  Approximation approximate = Approximation::none;
};

/// `input` times the standard normal distribution function at it.
Tensor gelu(const Tensor& input, const GeluOptions& options = {});

/// Options of `softplus`.
struct SoftplusOptions {
  double beta = 1;
  double threshold = 20;  ///< Where beta * input is above it, the result is the input.
};

/// log(1 + exp(beta * input)) / beta, a smooth relu.
Tensor softplus(const Tensor& input, const SoftplusOptions& options = {});

/// log(sigmoid(input)), with no overflow.
Tensor logsigmoid(const Tensor& input);

/// `input` where it is positive, else alpha * (exp(input) - 1).
Tensor elu(const Tensor& input, double alpha = 1);

/// input * tanh(softplus(input)).
Tensor mish(const Tensor& input);

/// input * clamp(input + 3, 0, 6) / 6.
Tensor hardswish(const Tensor& input);

/// The gated linear unit: the first half of `dim` times the sigmoid of the second.
Tensor glu(const Tensor& input, int64_t dim = -1);

}  // namespace kiln
