#pragma once

#include "kiln/ops/factory.h"
#include "kiln/random.h"
#include "kiln/tensor.h"

/// A random op takes one draw from the random sequence, and gets the same bits from it on every device.
namespace kiln {

/// Uniform on [0, 1), f32 by default.
Tensor rand(const Shape& shape, const TensorOptions& options = {});
/// Standard normal, f32 by default.
Tensor randn(const Shape& shape, const TensorOptions& options = {});
/// As `rand`, with the input's shape, and by default its dtype and device.
Tensor rand_like(const Tensor& input, const LikeOptions& options = {});
/// As `randn`, with the input's shape, and by default its dtype and device.
Tensor randn_like(const Tensor& input, const LikeOptions& options = {});
/// Uniform integers in [low, high), i64 by default.
Tensor randint(int64_t low, int64_t high, const Shape& shape, const TensorOptions& options = {});
/// 0 to n - 1 in a random order, i64 by default.
Tensor randperm(int64_t n, const TensorOptions& options = {});

/// In training, zeroes each element with probability `p` and divides the others by 1 - p. Otherwise it returns `input`.
Tensor dropout(const Tensor& input, double p = 0.5, bool training = true);
/// As `dropout`, but of whole channels of input [N, C, H, W] or [N, C, L].
Tensor dropout2d(const Tensor& input, double p = 0.5, bool training = true);

/// Options of `multinomial`.
struct MultinomialOptions {
  bool replacement = false;  ///< Whether a class may be drawn twice.
};

/// Draws `num_samples` i64 classes from each row of the weights `x` [C] or [N, C], which need not sum to 1.
Tensor multinomial(const Tensor& x, int64_t num_samples, const MultinomialOptions& options = {});

}  // namespace kiln
