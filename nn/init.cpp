#include "kiln/nn/init.h"

#include <algorithm>
#include <cmath>

#include "kiln/grad_mode.h"
#include "kiln/kernel/convert.h"
#include "kiln/kernel/require.h"
#include "kiln/ops.h"

namespace kiln::nn::init {
namespace {

Tensor overwritten(const Tensor& tensor, const Tensor& values) {
  const NoGrad no_grad;
  return tensor.copy_(values);
}

/// Where to draw a tensor's values, so that they are rounded only once.
TensorOptions for_draws(const char* function, const Tensor& tensor) {
  require_in(function, is_floating(tensor.dtype()), "needs a floating tensor but got ", tensor.dtype());
  return {compute_dtype(tensor.dtype()), tensor.device()};
}

double fan(const char* function, const Tensor& weight, FanMode mode) {
  require_in(function, weight.rank() >= 2, "needs a weight [out, in, ...] but got ", weight.shape());
  const int64_t count = weight.size(mode == FanMode::fan_in ? 1 : 0) * weight.shape().slice(2, weight.rank()).numel();
  return static_cast<double>(std::max<int64_t>(count, 1));
}

double xavier_deviation(const char* function, const Tensor& weight, double gain) {
  return gain * std::sqrt(2 / (fan(function, weight, FanMode::fan_in) + fan(function, weight, FanMode::fan_out)));
}

double kaiming_deviation(const char* function, const Tensor& weight, const KaimingOptions& options) {
  return calculate_gain(options.nonlinearity, options.a) / std::sqrt(fan(function, weight, options.mode));
}

/// Standard normal values between the bounds, of which some are NaN: those that must be drawn again.
Tensor try_truncated(const Shape& shape, const TensorOptions& options, double low, double high) {
  if (std::erf(high / std::sqrt(2.0)) - std::erf(low / std::sqrt(2.0)) > 0.6) {  // so 30% or more land inside
    const Tensor values = randn(shape, options);
    return where((values >= low) & (values <= high), values, NAN);
  }
  // Else draw uniformly, and keep each by its density's share of the highest. Beyond `reach` that is below 1e-8.
  const double peak = std::clamp(0.0, low, high), reach = std::sqrt(peak * peak + 40);
  const double from = std::max(low, -reach), to = std::min(high, reach);
  const Tensor values = rand(shape, options) * (to - from) + from;
  return where(rand(shape, options) < exp((peak - values) * (peak + values) / 2), values, NAN);
}

}  // namespace

Tensor constant_(const Tensor& tensor, Scalar val) {
  const NoGrad no_grad;
  return tensor.fill_(val);
}

Tensor zeros_(const Tensor& tensor) { return constant_(tensor, 0); }

Tensor ones_(const Tensor& tensor) { return constant_(tensor, 1); }

Tensor eye_(const Tensor& tensor) {
  require_in("eye_", tensor.rank() == 2, "needs a matrix but got ", tensor.shape());
  return overwritten(tensor, eye(tensor.size(0), tensor.size(1), tensor.options()));
}

Tensor uniform_(const Tensor& tensor, double a, double b) {
  require_in("uniform_", a <= b && std::isfinite(b - a), "needs finite bounds in order, but got ", a, " and ", b);
  return overwritten(tensor, rand(tensor.shape(), for_draws("uniform_", tensor)) * (b - a) + a);
}

Tensor normal_(const Tensor& tensor, double mean, double std) {
  require_in("normal_", std >= 0, "std must not be negative but is ", std);
  return overwritten(tensor, randn(tensor.shape(), for_draws("normal_", tensor)) * std + mean);
}

Tensor trunc_normal_(const Tensor& tensor, double mean, double std, double a, double b) {
  constexpr const char* name = "trunc_normal_";
  require_in(name, std > 0 && a < b, "needs a positive std and bounds in order, but got ", std, ", ", a, " and ", b);
  const double low = (a - mean) / std, high = (b - mean) / std;
  require_in(name, low < 1000 && high > -1000, "the bounds ", a, " and ", b, " lie too far from the mean ", mean,
             " for a std of ", std);
  const TensorOptions options = for_draws(name, tensor);
  Tensor values = try_truncated(tensor.shape(), options, low, high);
  while (any(isnan(values)).item<bool>())
    values = where(isnan(values), try_truncated(tensor.shape(), options, low, high), values);
  return overwritten(tensor, clamp(values * std + mean, a, b));
}

double calculate_gain(Nonlinearity nonlinearity, std::optional<double> param) {
  const double slope = param.value_or(0.01);
  switch (nonlinearity) {
    case Nonlinearity::tanh: return 5.0 / 3;
    case Nonlinearity::relu: return std::sqrt(2.0);
    case Nonlinearity::leaky_relu: return std::sqrt(2 / (1 + slope * slope));
    case Nonlinearity::selu: return 0.75;
    default: return 1;
  }
}

Tensor xavier_uniform_(const Tensor& tensor, double gain) {
  const double bound = std::sqrt(3.0) * xavier_deviation("xavier_uniform_", tensor, gain);
  return uniform_(tensor, -bound, bound);
}

Tensor xavier_normal_(const Tensor& tensor, double gain) {
  return normal_(tensor, 0, xavier_deviation("xavier_normal_", tensor, gain));
}

Tensor kaiming_uniform_(const Tensor& tensor, const KaimingOptions& options) {
  const double bound = std::sqrt(3.0) * kaiming_deviation("kaiming_uniform_", tensor, options);
  return uniform_(tensor, -bound, bound);
}

Tensor kaiming_normal_(const Tensor& tensor, const KaimingOptions& options) {
  return normal_(tensor, 0, kaiming_deviation("kaiming_normal_", tensor, options));
}

// Gram and Schmidt's method, on normal rows. Taking out the earlier rows twice leaves no more than rounding error.
Tensor orthogonal_(const Tensor& tensor, double gain) {
  require_in("orthogonal_", tensor.rank() >= 2, "needs a weight [out, in, ...] but got ", tensor.shape());
  const int64_t out = tensor.size(0), in = tensor.shape().slice(1, tensor.rank()).numel();
  const Tensor rows =
      randn({std::min(out, in), std::max(out, in)}, {DType::f64, for_draws("orthogonal_", tensor).device});
  for (int64_t i = 0; i < rows.size(0); ++i) {
    const Tensor earlier = rows.slice(0, 0, i), row = rows[i];
    for (int pass = 0; pass < 2 && i > 0; ++pass) row -= matmul(matmul(earlier, row), earlier);
    row /= norm(row);
  }
  return overwritten(tensor, ((out > in ? rows.transpose(0, 1) : rows) * gain).reshape(tensor.shape()));
}

}  // namespace kiln::nn::init
