#include "copy/channels_last.h"
#include "elementwise/widened.h"
#include "kiln/ops/factory.h"
#include "kiln/ops/normalization.h"
#include "normalization/parameter.h"

namespace kiln {

Tensor group_norm(const Tensor& input, int64_t num_groups, const Tensor& weight, const Tensor& bias,
                  const GroupNormOptions& options) {
  constexpr std::string_view name = "group_norm";
  normalization::check_input(name, input, options.eps);
  require_in(name, input.rank() >= 2, "input must be [N, C, ...] but is ", input.shape());
  const auto [batch, channels, pixels] = around_dim(input.shape(), 1);
  require_in(name, num_groups >= 1 && channels % num_groups == 0, "the ", channels, " channels of the input ",
             input.shape(), " do not divide into ", num_groups, " groups");
  normalization::check_parameter(name, "the weight", weight, {channels}, input);
  normalization::check_parameter(name, "the bias", bias, {channels}, input);

  const int64_t size = channels / num_groups * pixels;
  const bool is_affine = weight.defined() || bias.defined();
  const Tensor wide = is_affine ? widened(input) : input;
  Tensor normal =
      layer_norm(wide.reshape({batch, num_groups, size}), {size}, {}, {}, {.eps = options.eps}).view(input.shape());
  if (input.stride(1) == 1 && !input.is_contiguous()) normal = detail::to_channels_last(normal);
  if (!is_affine) return normal;
  // With mean 0 and variance 1, batch_norm only scales and shifts each channel, in one pass.
  const Tensor mean = zeros({channels}, wide.options()), variance = ones({channels}, wide.options());
  return batch_norm(normal, mean, variance, widened(weight), widened(bias), {.eps = 0}).to(input.dtype());
}

}  // namespace kiln
