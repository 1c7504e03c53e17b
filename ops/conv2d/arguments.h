#pragma once

#include "conv2d/common/images.h"
#include "conv2d/geometry.h"
#include "copy/channels_last.h"
#include "kiln/autocast.h"
#include "kiln/kernel/convert.h"
#include "kiln/kernel/require.h"
#include "kiln/ops/window.h"

// What the three public convolutions do to their arguments before they call an op.
namespace kiln::detail::conv {

/// Checks an option, which is one number or a `Size2d`.
template <class Size>
void check_size(std::string_view function, const char* name, Size size, int64_t least) {
  const Size2d both(size);
  require_in(function, both.height >= least && both.width >= least, name, " must be at least ", least, " but is ",
             size);
  require_in(function, both.height <= INT32_MAX && both.width <= INT32_MAX, name, " ", size, " is too large");
}

template <class Size>
void check_steps(std::string_view function, Size stride, Size padding, Size dilation, int64_t groups) {
  check_size(function, "stride", stride, 1);
  check_size(function, "padding", padding, 0);
  check_size(function, "dilation", dilation, 1);
  require_in(function, groups >= 1, "groups must be at least 1 but is ", groups);
}

/// Checks that a weight [K, C / groups, ...] fits an input of so many channels.
inline void check_groups(std::string_view function, const Shape& x, int64_t channels, const Shape& weight,
                         int64_t groups) {
  require_in(function, weight[0] % groups == 0, "the ", weight[0], " filters of the weight ", weight,
             " do not divide into ", groups, " groups");
  require_in(function, channels == weight[1] * groups, "input is ", x, " but the weight ", weight, " needs ",
             weight[1] * groups, " channels with groups = ", groups);
}

/// Checks what the ops would refuse in their own names.
inline void check_operands(std::string_view function, const Tensor& x, const Tensor& weight, const Tensor& bias,
                           int64_t out_channels) {
  require_in(function, is_floating(x.dtype()), "needs a floating input but got ", x.dtype());
  const auto is_cast = [](DType dtype) { return autocast_dtype() && compute_dtype(dtype) == DType::f32; };
  const auto check = [&](const char* name, const Tensor& operand) {
    require_in(function, operand.dtype() == x.dtype() || (is_cast(x.dtype()) && is_cast(operand.dtype())), "input is ",
               x.dtype(), " but ", name, " is ", operand.dtype());
    require_in(function, operand.device() == x.device(), "input is on ", x.device(), " but ", name, " is on ",
               operand.device());
  };
  check("the weight", weight);
  if (!bias.defined()) return;
  check("the bias", bias);
  const Shape shape{out_channels};
  require_in(function, bias.shape() == shape, "the bias is ", bias.shape(), " but must be ", shape);
}

/// The sizes of a convolution of x [N, C, H, W] with a weight [K, C / groups, R, S], whose result has `output` pixels.
inline ConvGeometry geometry_from(const Shape& x, const Shape& weight, Size2d output, Size2d stride, Size2d dilation,
                                  Size2d pad, int64_t groups) {
  return {x[0],          x[1],         weight[0],       groups,         x[2],
          x[3],          weight[2],    weight[3],       output.height,  output.width,
          stride.height, stride.width, dilation.height, dilation.width, pad.height,
          pad.width};
}

/// A tensor of one channel is in both layouts at once. The stride of that channel tells which is meant, as in PyTorch.
inline bool is_marked_channels_last(const Tensor& tensor) {
  return tensor.rank() == 4 && tensor.size(1) == 1 && tensor.stride(1) == 1 && tensor.stride(3) == 1 &&
         tensor.size(2) * tensor.size(3) > 1 && tensor.is_contiguous();
}

/// The operands as the ops take them: x with a batch dimension and channels-last if the weight is, and all in the dtype
/// of any `Autocast`.
struct ConvInputs {
  Tensor x, weight, bias;
  bool channels_last_weight;  ///< As it was given, and so as its gradient should be.
  bool channels_last_input;

  ConvInputs(const Tensor& images, const Tensor& filters, const Tensor& offsets)
      : x(autocast_down(images.rank() == 3 ? images.unsqueeze(0) : images)),
        bias(autocast_down(offsets)),
        channels_last_weight(lies_channels_last(filters)) {
    if (channels_last_weight) x = to_channels_last(x, x.dtype());  // either operand passes that layout on
    // The copy that narrows a weight also lays it out like x, which spares cuDNN a copy in each of two passes.
    const bool narrows = filters.dtype() == DType::f32 && autocast_dtype() == x.dtype();
    weight = narrows && lies_channels_last(x) ? to_channels_last(filters, x.dtype()) : autocast_down(filters);
    channels_last_input = lies_channels_last(x) ||
                          (x.size(1) == 1 && (is_marked_channels_last(filters) || is_marked_channels_last(images)));
  }

  ConvAttrs attrs(const ConvGeometry& geometry) const { return {geometry, channels_last_weight, channels_last_input}; }
};

}  // namespace kiln::detail::conv
