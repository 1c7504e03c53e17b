#include "conv2d/arguments.h"
#include "elementwise/widened.h"
#include "kiln/kernel/op.h"
#include "kiln/ops/arithmetic.h"
#include "kiln/ops/conv.h"

namespace kiln {

// It is the input gradient of the convolution that takes the result to x.
Tensor conv_transpose2d(const Tensor& input, const Tensor& weight, const Tensor& bias,
                        const ConvTranspose2dOptions& options) {
  constexpr std::string_view name = "conv_transpose2d";
  const auto& [stride, padding, output_padding, groups, dilation] = options;
  detail::conv::check_steps(name, stride, padding, dilation, groups);
  detail::conv::check_size(name, "output_padding", output_padding, 0);
  require_in(name, (input.rank() == 3 || input.rank() == 4) && input.size(-2) > 0 && input.size(-1) > 0,
             "input must be [N, C, H, W] or [C, H, W] with H and W at least 1 but is ", input.shape());
  const Shape& filters = weight.shape();
  require_in(name, filters.rank() == 4 && filters[2] > 0 && filters[3] > 0,
             "the weight must be [C, K / groups, R, S] with R and S at least 1 but is ", filters);
  require_in(name, input.size(-3) == filters[0], "input is ", input.shape(), " but the weight ", filters, " needs ",
             filters[0], " channels");
  require_in(name, filters[0] % groups == 0, "the ", filters[0], " channels of the input ", input.shape(),
             " do not divide into ", groups, " groups");
  detail::conv::check_operands(name, input, weight, bias, filters[1] * groups);

  const Size2d image(input.size(-2), input.size(-1)), filter(filters[2], filters[3]);
  const auto output_along = [&](int64_t Size2d::*axis) {
    require_in(name, options.output_padding.*axis < std::max(options.stride.*axis, options.dilation.*axis),
               "output_padding ", options.output_padding, " must be less than the stride ", options.stride,
               " or the dilation ", options.dilation);
    const int64_t reach = (image.*axis - 1) * options.stride.*axis + (filter.*axis - 1) * options.dilation.*axis + 1;
    return reach + options.output_padding.*axis - 2 * options.padding.*axis;
  };
  const Size2d output(output_along(&Size2d::height), output_along(&Size2d::width));
  require_in(name, output.height > 0 && output.width > 0, "padding ", padding,
             " leaves nothing of the output for input ", input.shape(), " and the filter ", filter);

  const detail::conv::ConvInputs in(input, weight, bias);
  const Shape result{in.x.size(0), filters[1] * groups, output.height, output.width};
  const auto geometry = detail::conv::geometry_from(result, filters, image, stride, dilation, padding, groups);
  static const Op& input_grad_op = find_op("conv2d_input_grad");
  // The op has no bias, so 16 bits would be rounded before it is added. The CPU sums in f32 anyway; on a GPU, f32 would
  // cost the matrix units half their speed.
  const bool widens = bias.defined() && input.device().is_cpu();
  Tensor y =
      input_grad_op({widens ? widened(in.x) : in.x, widens ? widened(in.weight) : in.weight}, in.attrs(geometry));
  if (bias.defined()) y = (y + in.bias.view({geometry.in_channels, 1, 1})).to(in.x.dtype());
  return input.rank() == 3 ? y.squeeze(0) : y;
}

}  // namespace kiln
