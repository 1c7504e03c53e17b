#pragma once

#include <optional>

#include "kiln/ops/window.h"
#include "kiln/tensor.h"

namespace kiln {

/// Options of `max_pool2d`.
struct MaxPool2dOptions {
  std::optional<Size2d> stride = {};  ///< By default the window's size.
  Size2d padding = 0;
  Size2d dilation = 1;
  bool ceil_mode = false;  ///< Keep a last window that hangs over the edge.
};

/// The maximum of each window of input [N, C, H, W] or [C, H, W]. The gradient goes to a window's first maximum.
Tensor max_pool2d(const Tensor& input, Size2d kernel_size, const MaxPool2dOptions& options = {});

/// Options of `avg_pool2d`.
struct AvgPool2dOptions {
  std::optional<Size2d> stride = {};  ///< By default the window's size.
  Size2d padding = 0;
  bool ceil_mode = false;         ///< Keep a last window that hangs over the edge.
  bool count_include_pad = true;  ///< Whether the padding's zeros count in the divisor.
};

/// The mean of each window of input [N, C, H, W] or [C, H, W].
Tensor avg_pool2d(const Tensor& input, Size2d kernel_size, const AvgPool2dOptions& options = {});

/// The means of windows that cover the image and give `output_size`.
Tensor adaptive_avg_pool2d(const Tensor& input, Size2d output_size);

/// Options of `max_pool1d`.
struct MaxPool1dOptions {
  AxisSizes stride = {};  ///< By default the window's size.
  AxisSizes padding = 0;
  AxisSizes dilation = 1;
  bool ceil_mode = false;  ///< Keep a last window that hangs over the end.
};

/// The maximum of each window of input [N, C, L] or [C, L]. The gradient goes to a window's first maximum.
Tensor max_pool1d(const Tensor& input, const AxisSizes& kernel_size, const MaxPool1dOptions& options = {});

/// Options of `avg_pool1d`.
struct AvgPool1dOptions {
  AxisSizes stride = {};  ///< By default the window's size.
  AxisSizes padding = 0;
  bool ceil_mode = false;         ///< Keep a last window that hangs over the end.
  bool count_include_pad = true;  ///< Whether the padding's zeros count in the divisor.
};

/// The mean of each window of input [N, C, L] or [C, L].
Tensor avg_pool1d(const Tensor& input, const AxisSizes& kernel_size, const AvgPool1dOptions& options = {});

/// The means of windows that cover the sequence and give `output_size`.
Tensor adaptive_avg_pool1d(const Tensor& input, const AxisSizes& output_size);

}  // namespace kiln
