#include "kiln/nn/conv.h"

#include <algorithm>

#include "kiln/detail/per_axis.h"
#include "layers/layer_tools.h"

namespace kiln::nn {
namespace {

using detail::as_text;
using detail::concat;
using detail::option;

/// The first values of a weight [out_channels, in_channels / groups, kernel...]; `transposed` exchanges the channels.
Tensor conv_weight(const char* layer, int64_t in_channels, int64_t out_channels, const Shape& kernel, int64_t groups,
                   bool transposed = false) {
  require_in(layer, in_channels >= 0 && out_channels >= 0, "channels must not be negative, but got ", in_channels,
             " in and ", out_channels, " out");
  require_in(layer, groups > 0 && in_channels % groups == 0 && out_channels % groups == 0, in_channels, " input and ",
             out_channels, " output channels do not split into ", groups, " groups");
  Shape shape = transposed ? Shape{in_channels, out_channels / groups} : Shape{out_channels, in_channels / groups};
  for (const int64_t size : kernel) {
    require_in(layer, size > 0, "the kernel size must be positive but is ", kernel);
    shape.push_back(size);
  }
  return detail::initial_weight(shape);
}

Shape as_shape(Size2d size) { return {size.height, size.width}; }

/// The options of any convolution. A kernel of equal sides prints as one number.
template <class Layer, class Options>
std::string describe(const Layer& layer, const Options& options) {
  int64_t in_channels = layer.weight.size(1) * options.groups, out_channels = layer.weight.size(0);
  std::string output_padding;
  if constexpr (requires { options.output_padding; }) {  // it is transposed
    std::swap(in_channels, out_channels);
    output_padding = option("output_padding", options.output_padding, 0);
  }
  const Shape kernel = layer.weight.shape().slice(2, layer.weight.rank());
  const bool has_equal_sides = std::ranges::count(kernel, kernel[0]) == kernel.rank();
  return concat(in_channels, ", ", out_channels,
                ", kernel_size=", has_equal_sides ? as_text(kernel[0]) : concat(kernel),
                option("stride", options.stride, 1), option("padding", options.padding, 0),
                option("dilation", options.dilation, 1), option("groups", options.groups, 1),
                option("bias", layer.bias.defined(), true), output_padding);
}

}  // namespace

Conv1d::Conv1d(int64_t in_channels, int64_t out_channels, int64_t kernel_size, const Conv1dOptions& options)
    : weight(add_parameter("weight", conv_weight("Conv1d", in_channels, out_channels, {kernel_size}, options.groups))),
      bias(add_parameter("bias", detail::initial_bias(out_channels, weight, options.bias))),
      options_{options.stride, options.padding, options.dilation, options.groups} {}

Tensor Conv1d::operator()(const Tensor& x) const { return run_as(*this, conv1d, x, weight, bias, options_); }

std::string Conv1d::extra_repr() const { return describe(*this, options_); }

Conv2d::Conv2d(int64_t in_channels, int64_t out_channels, Size2d kernel_size, const Conv2dOptions& options)
    : weight(add_parameter("weight",
                           conv_weight("Conv2d", in_channels, out_channels, as_shape(kernel_size), options.groups))),
      bias(add_parameter("bias", detail::initial_bias(out_channels, weight, options.bias))),
      options_{options.stride, options.padding, options.dilation, options.groups} {}

Tensor Conv2d::operator()(const Tensor& x) const { return run_as(*this, conv2d, x, weight, bias, options_); }

std::string Conv2d::extra_repr() const { return describe(*this, options_); }

Conv3d::Conv3d(int64_t in_channels, int64_t out_channels, const AxisSizes& kernel_size, const Conv3dOptions& options)
    : weight(add_parameter("weight",
                           conv_weight("Conv3d", in_channels, out_channels,
                                       detail::for_axes("Conv3d", "kernel_size", kernel_size, 3), options.groups))),
      bias(add_parameter("bias", detail::initial_bias(out_channels, weight, options.bias))),
      options_{options.stride, options.padding, options.dilation, options.groups} {}

Tensor Conv3d::operator()(const Tensor& x) const { return run_as(*this, conv3d, x, weight, bias, options_); }

std::string Conv3d::extra_repr() const { return describe(*this, options_); }

ConvTranspose1d::ConvTranspose1d(int64_t in_channels, int64_t out_channels, const AxisSizes& kernel_size,
                                 const ConvTranspose1dOptions& options)
    : weight(add_parameter("weight", conv_weight("ConvTranspose1d", in_channels, out_channels,
                                                 detail::for_axes("ConvTranspose1d", "kernel_size", kernel_size, 1),
                                                 options.groups, true))),
      bias(add_parameter("bias", detail::initial_bias(out_channels, weight, options.bias))),
      options_{options.stride, options.padding, options.output_padding, options.groups, options.dilation} {}

Tensor ConvTranspose1d::operator()(const Tensor& x) const {
  return run_as(*this, conv_transpose1d, x, weight, bias, options_);
}

std::string ConvTranspose1d::extra_repr() const { return describe(*this, options_); }

ConvTranspose2d::ConvTranspose2d(int64_t in_channels, int64_t out_channels, Size2d kernel_size,
                                 const ConvTranspose2dOptions& options)
    : weight(add_parameter("weight", conv_weight("ConvTranspose2d", in_channels, out_channels, as_shape(kernel_size),
                                                 options.groups, true))),
      bias(add_parameter("bias", detail::initial_bias(out_channels, weight, options.bias))),
      options_{options.stride, options.padding, options.output_padding, options.groups, options.dilation} {}

Tensor ConvTranspose2d::operator()(const Tensor& x) const {
  return run_as(*this, conv_transpose2d, x, weight, bias, options_);
}

std::string ConvTranspose2d::extra_repr() const { return describe(*this, options_); }

}  // namespace kiln::nn
