#pragma once

#include <optional>

#include "kiln/tensor.h"

/// Each result has the input's dtype, and is scaled by `weight` and shifted by `bias` where they are given. Beside a
/// 16-bit `input`, the other tensors may be f32.
namespace kiln {

/// Options of `layer_norm`.
struct LayerNormOptions {
  double eps = 1e-5;  ///< Added to the variance.
};

/// Gives the last dimensions, of `normalized_shape`, mean 0 and variance 1. Weight and bias have that shape.
Tensor layer_norm(const Tensor& input, const Shape& normalized_shape, const Tensor& weight = {},
                  const Tensor& bias = {}, const LayerNormOptions& options = {});

/// Options of `rms_norm`.
struct RmsNormOptions {
  std::optional<double> eps = {};  ///< Added to the mean square. By default the epsilon of f32, or of f64 for f64.
};

/// Divides the last dimensions, of `normalized_shape`, by the root of their mean square.
Tensor rms_norm(const Tensor& input, const Shape& normalized_shape, const Tensor& weight = {},
                const RmsNormOptions& options = {});

/// Options of `batch_norm`.
struct BatchNormOptions {
  bool training = false;  ///< Use the batch's own statistics, and move the running ones, if given, toward them.
  double momentum = 0.1;  ///< The share of the way that they move.
  double eps = 1e-5;      ///< Added to the variance.
};

/// Normalises each channel of input [N, C, ...]. The other tensors are [C]. Training needs two values or more a
/// channel, and has an optional `running_mean` and an optional `running_var`.
Tensor batch_norm(const Tensor& input, const Tensor& running_mean, const Tensor& running_var, const Tensor& weight = {},
                  const Tensor& bias = {}, const BatchNormOptions& options = {});

/// Options of `group_norm`.
struct GroupNormOptions {
  double eps = 1e-5;  ///< Added to the variance.
};

/// Normalises each of `num_groups` groups of channels in each sample of input [N, C, ...]. Weight and bias are [C].
Tensor group_norm(const Tensor& input, int64_t num_groups, const Tensor& weight = {}, const Tensor& bias = {},
                  const GroupNormOptions& options = {});

/// Options of `instance_norm`.
struct InstanceNormOptions {
  bool use_input_stats = true;  ///< Use each sample's own statistics, and move the running ones toward their mean.
  double momentum = 0.1;        ///< The share of the way that they move.
  double eps = 1e-5;            ///< Added to the variance.
};

/// Normalises each channel of each sample of input [N, C, ...]. The other tensors are [C]. Its own statistics need two
/// values or more a channel, and without them it needs the running ones.
Tensor instance_norm(const Tensor& input, const Tensor& running_mean = {}, const Tensor& running_var = {},
                     const Tensor& weight = {}, const Tensor& bias = {}, const InstanceNormOptions& options = {});

}  // namespace kiln
