// Functions of sequences [N, C, L] that take each as an image of one row.
#include <typeinfo>

#include "kiln/detail/per_axis.h"
#include "kiln/ops/conv.h"
#include "kiln/ops/pool.h"

namespace kiln {
namespace {

/// Calls a function of images in the name of one of sequences.
class OneRow {
 public:
  explicit OneRow(std::string_view function) : function_(function) {}

  /// An option along the row. Across it, `neutral` changes nothing.
  Size2d option(const char* name, const AxisSizes& length, int64_t neutral = 1) const {
    return {neutral, detail::for_axes(function_, name, length, 1)[0]};
  }

  std::optional<Size2d> stride(const AxisSizes& length) const {
    return length.values.empty() ? std::nullopt : std::optional(option("stride", length));
  }

  template <class Function, class... Arguments>
  Tensor run(Function of_images, const Tensor& x, const Arguments&... arguments) const {
    require_in(function_, x.rank() == 2 || x.rank() == 3, "input must be [N, C, L] or [C, L] but is ", x.shape());
    try {
      return of_images(x.unsqueeze(-2), arguments...).squeeze(-2);
    } catch (const Error& error) {
      if (typeid(error) != typeid(Error)) throw;
      fail(function_, ", which takes ", x.shape(), " as images of one row: ", error.what());
    }
  }

 private:
  std::string_view function_;
};

}  // namespace

Tensor conv_transpose1d(const Tensor& input, const Tensor& weight, const Tensor& bias,
                        const ConvTranspose1dOptions& options) {
  require_in("conv_transpose1d", weight.rank() == 3, "the weight must be [C, K / groups, S] but is ", weight.shape());
  const OneRow row("conv_transpose1d");
  const ConvTranspose2dOptions flat{row.option("stride", options.stride), row.option("padding", options.padding, 0),
                                    row.option("output_padding", options.output_padding, 0), options.groups,
                                    row.option("dilation", options.dilation)};
  return row.run(conv_transpose2d, input, weight.unsqueeze(-2), bias, flat);
}

Tensor max_pool1d(const Tensor& input, const AxisSizes& kernel_size, const MaxPool1dOptions& options) {
  const OneRow row("max_pool1d");
  const MaxPool2dOptions flat{row.stride(options.stride), row.option("padding", options.padding, 0),
                              row.option("dilation", options.dilation), options.ceil_mode};
  return row.run(max_pool2d, input, row.option("kernel_size", kernel_size), flat);
}

Tensor avg_pool1d(const Tensor& input, const AxisSizes& kernel_size, const AvgPool1dOptions& options) {
  const OneRow row("avg_pool1d");
  const AvgPool2dOptions flat{row.stride(options.stride), row.option("padding", options.padding, 0), options.ceil_mode,
                              options.count_include_pad};
  return row.run(avg_pool2d, input, row.option("kernel_size", kernel_size), flat);
}

Tensor adaptive_avg_pool1d(const Tensor& input, const AxisSizes& output_size) {
  const OneRow row("adaptive_avg_pool1d");
  return row.run(adaptive_avg_pool2d, input, row.option("output_size", output_size));
}

}  // namespace kiln
