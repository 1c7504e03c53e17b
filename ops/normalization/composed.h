#pragma once

#include "elementwise/widened.h"
#include "kiln/kernel.h"

/// Normalisation written in other ops. Checks hold the kernels to it, and it stands in for the gradient kernels where
/// a gradient is to be differentiated again.
namespace kiln::normalization {

/// Keeps the dimensions, and is 0 over no elements.
inline Tensor average(const Tensor& x, const Dims& dims) {
  const ReduceOptions options{.keepdim = true};
  return x.numel() == 0 ? sum(x, dims, options) : mean(x, dims, options);
}

inline Tensor scaled(const Tensor& x, const Tensor& weight) { return weight.defined() ? x * weight : x; }
inline Tensor shifted(const Tensor& x, const Tensor& bias) { return bias.defined() ? x + bias : x; }

/// The gradient of x, from that of `normal` = (x - mean) * `rstd`, where both statistics were taken over `dims`.
inline Tensor gradient_through_statistics(const Tensor& grad, const Tensor& normal, const Tensor& rstd,
                                          const Dims& dims, bool is_centered) {
  return rstd * ((is_centered ? grad - average(grad, dims) : grad) - normal * average(grad * normal, dims));
}

}  // namespace kiln::normalization
