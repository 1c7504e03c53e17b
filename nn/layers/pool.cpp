#include "kiln/nn/pool.h"

#include "layers/layer_tools.h"

namespace kiln::nn {
namespace {

using detail::option;

template <class Size, class Options>
std::string describe(const Size& kernel_size, const Size& stride, const Options& options) {
  return "kernel_size=" + detail::as_text(kernel_size) + option("stride", stride, kernel_size) +
         option("padding", options.padding, 0) + option("ceil_mode", options.ceil_mode, false);
}

}  // namespace

Tensor MaxPool2d::operator()(const Tensor& x) const { return run_as(*this, max_pool2d, x, kernel_size_, options_); }

std::string MaxPool2d::extra_repr() const {
  return describe(kernel_size_, options_.stride.value_or(kernel_size_), options_) +
         option("dilation", options_.dilation, 1);
}

Tensor AvgPool2d::operator()(const Tensor& x) const { return run_as(*this, avg_pool2d, x, kernel_size_, options_); }

std::string AvgPool2d::extra_repr() const {
  return describe(kernel_size_, options_.stride.value_or(kernel_size_), options_) +
         option("count_include_pad", options_.count_include_pad, true);
}

Tensor AdaptiveAvgPool2d::operator()(const Tensor& x) const {
  return run_as(*this, adaptive_avg_pool2d, x, output_size_);
}

std::string AdaptiveAvgPool2d::extra_repr() const { return "output_size=" + detail::as_text(output_size_); }

Tensor MaxPool1d::operator()(const Tensor& x) const { return run_as(*this, max_pool1d, x, kernel_size_, options_); }

std::string MaxPool1d::extra_repr() const {
  return describe(kernel_size_, options_.stride.values.empty() ? kernel_size_ : options_.stride, options_) +
         option("dilation", options_.dilation, 1);
}

Tensor AvgPool1d::operator()(const Tensor& x) const { return run_as(*this, avg_pool1d, x, kernel_size_, options_); }

std::string AvgPool1d::extra_repr() const {
  return describe(kernel_size_, options_.stride.values.empty() ? kernel_size_ : options_.stride, options_) +
         option("count_include_pad", options_.count_include_pad, true);
}

Tensor AdaptiveAvgPool1d::operator()(const Tensor& x) const {
  return run_as(*this, adaptive_avg_pool1d, x, output_size_);
}

std::string AdaptiveAvgPool1d::extra_repr() const { return "output_size=" + detail::as_text(output_size_); }

}  // namespace kiln::nn
