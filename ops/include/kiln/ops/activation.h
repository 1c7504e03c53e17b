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

}  // namespace kiln
