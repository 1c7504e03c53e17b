#pragma once

#include <optional>

#include "kiln/tensor.h"

namespace kiln {

/// Which count sets a weight's scale: the inputs of one output, or the outputs of one input.
enum class FanMode : uint8_t { fan_in, fan_out };

/// What follows a layer.
enum class Nonlinearity : uint8_t { linear, conv1d, conv2d, conv3d, sigmoid, tanh, relu, leaky_relu, selu };

}  // namespace kiln

/// Each function whose name ends in an underscore writes a tensor, records nothing on the tape, and returns that
/// tensor.
namespace kiln::nn::init {

/// Sets every element to `val`.
Tensor constant_(const Tensor& tensor, Scalar val);
/// Sets every element to 0.
Tensor zeros_(const Tensor& tensor);
/// Sets every element to 1.
Tensor ones_(const Tensor& tensor);
/// Sets a matrix to ones on its diagonal, and zeros elsewhere.
Tensor eye_(const Tensor& tensor);

/// Uniform between `a` and `b`.
Tensor uniform_(const Tensor& tensor, double a = 0.0, double b = 1.0);
/// Normal.
Tensor normal_(const Tensor& tensor, double mean = 0.0, double std = 1.0);
/// Normal, but only values between `a` and `b`. It waits for the GPU.
Tensor trunc_normal_(const Tensor& tensor, double mean = 0.0, double std = 1.0, double a = -2.0, double b = 2.0);

/// The factor on a weight's scale that makes up for a nonlinearity. `param` is the slope of a leaky relu.
double calculate_gain(Nonlinearity nonlinearity, std::optional<double> param = {});

/// Uniform with variance gain^2 * 2 / (fan_in + fan_out), for a weight [out, in, ...].
Tensor xavier_uniform_(const Tensor& tensor, double gain = 1.0);
/// Normal with that variance.
Tensor xavier_normal_(const Tensor& tensor, double gain = 1.0);

/// Options of `kaiming_uniform_` and `kaiming_normal_`.
struct KaimingOptions {
  double a = 0.0;  ///< The slope of a leaky relu.
  FanMode mode = FanMode::fan_in;
  Nonlinearity nonlinearity = Nonlinearity::leaky_relu;
};

/// Uniform with variance gain^2 / fan, for a weight [out, in, ...] and the nonlinearity's gain.
Tensor kaiming_uniform_(const Tensor& tensor, const KaimingOptions& options = {});
/// Normal with that variance.
Tensor kaiming_normal_(const Tensor& tensor, const KaimingOptions& options = {});

/// A random matrix [out, the rest] with orthogonal rows of length `gain`, or such columns if there are fewer of those.
Tensor orthogonal_(const Tensor& tensor, double gain = 1.0);

}  // namespace kiln::nn::init
