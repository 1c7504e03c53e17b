#include "conv2d/arguments.h"
#include "kiln/ops/conv.h"

namespace kiln {

// A sequence is an image of one row.
Tensor conv1d(const Tensor& input, const Tensor& weight, const Tensor& bias, const Conv1dOptions& options) {
  constexpr std::string_view name = "conv1d";
  const auto& [stride, padding, dilation, groups] = options;
  const int64_t pad = padding.size().width;
  require_in(name, padding.size() == Size2d(pad), "padding must be one number but is ", padding.size());
  detail::conv::check_steps(name, stride, pad, dilation, groups);
  require_in(name, !padding.is_same() || stride == 1, "\"same\" padding needs stride 1 but got ", stride);
  require_in(name, input.rank() == 2 || input.rank() == 3, "input must be [N, C, L] or [C, L] but is ", input.shape());
  const Shape& filters = weight.shape();
  require_in(name, filters.rank() == 3 && filters[2] > 0,
             "the weight must be [K, C / groups, S] with S at least 1 but is ", filters);
  detail::conv::check_groups(name, input.shape(), input.size(-2), filters, groups);
  const int64_t needed = padding.is_same() ? 1 : (filters[2] - 1) * dilation + 1;
  require_in(name, input.size(-1) + 2 * pad >= needed, "the filter of ", filters[2], " with dilation ", dilation,
             " does not fit in the length ", input.size(-1), " with padding ", pad);
  detail::conv::check_operands(name, input, weight, bias, filters[0]);

  const Padding row_padding = padding.is_same() ? padding : Padding(0, pad);
  return conv2d(input.unsqueeze(-2), weight.unsqueeze(-2), bias, {{1, stride}, row_padding, {1, dilation}, groups})
      .squeeze(-2);
}

}  // namespace kiln
