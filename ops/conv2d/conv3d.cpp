// Each plane of the result is a 2-D convolution of the input's planes under the filter, taken as so many more channels.
#include "conv2d/arguments.h"
#include "kiln/detail/per_axis.h"
#include "kiln/ops/arrange.h"
#include "kiln/ops/conv.h"

namespace kiln {

Tensor conv3d(const Tensor& input, const Tensor& weight, const Tensor& bias, const Conv3dOptions& options) {
  constexpr std::string_view name = "conv3d";
  const Shape stride = detail::for_axes(name, "stride", options.stride, 3);
  const Shape padding = detail::for_axes(name, "padding", options.padding.size, 3);
  const Shape dilation = detail::for_axes(name, "dilation", options.dilation, 3);
  const bool is_same = options.padding.is_same;
  const Shape& filters = weight.shape();
  require_in(name, input.rank() == 4 || input.rank() == 5, "input must be [N, C, D, H, W] or [C, D, H, W] but is ",
             input.shape());
  require_in(name, filters.rank() == 5 && filters.slice(2, 5).numel() > 0,
             "the weight must be [K, C / groups, Q, R, S] with Q, R and S at least 1 but is ", filters);
  for (int axis = -3; axis < 0; ++axis) {
    detail::conv::check_steps(name, stride[axis], padding[axis], dilation[axis], options.groups);
    require_in(name, !is_same || stride[axis] == 1, "\"same\" padding needs stride 1 but got ", stride);
    require_in(name, input.size(axis) + 2 * padding[axis] > (is_same ? 0 : (filters[axis] - 1) * dilation[axis]),
               "the filter ", filters.slice(2, 5), " with dilation ", dilation, " does not fit in the input ",
               input.shape(), " with padding ", padding);
  }
  detail::conv::check_groups(name, input.shape(), input.size(-4), filters, options.groups);
  detail::conv::check_operands(name, input, weight, bias, filters[0]);

  const int64_t reach = (filters[2] - 1) * dilation[0];
  const int64_t before = is_same ? reach / 2 : padding[0], after = is_same ? reach - before : before;
  Tensor x = autocast_down(input.rank() == 4 ? input.unsqueeze(0) : input);
  if (after > 0) x = pad(x, {0, 0, 0, 0, before, after});
  TensorList taps;  // each [N, planes of the result, C, H, W]
  for (int64_t first = 0; first <= reach; first += dilation[0])
    taps.push_back(x.slice(2, first, first + x.size(2) - reach, stride[0]).transpose(1, 2));
  const Conv2dOptions flat{{stride[1], stride[2]},
                           is_same ? Padding::same : Padding(padding[1], padding[2]),
                           {dilation[1], dilation[2]},
                           options.groups};
  const Tensor planes = conv2d(stack(taps, 3).flatten(2, 3).flatten(0, 1), weight.flatten(1, 2), bias, flat);
  const Shape shape{x.size(0), taps[0].size(1), filters[0], planes.size(2), planes.size(3)};
  const Tensor y = planes.view(shape).transpose(1, 2).contiguous();
  return input.rank() == 4 ? y.squeeze(0) : y;
}

}  // namespace kiln
