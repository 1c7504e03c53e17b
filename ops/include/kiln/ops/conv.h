#pragma once

#include "kiln/ops/window.h"
#include "kiln/tensor.h"

namespace kiln {

/// Options of `conv2d`.
struct Conv2dOptions {
  Size2d stride = 1;
  Padding padding = 0;
  Size2d dilation = 1;
  int64_t groups = 1;
};

/// Cross-correlates input [N, C, H, W] or [C, H, W] with weight [K, C / groups, R, S], and adds an optional bias [K].
Tensor conv2d(const Tensor& input, const Tensor& weight, const Tensor& bias = {}, const Conv2dOptions& options = {});

/// Options of `conv1d`.
struct Conv1dOptions {
  int64_t stride = 1;
  Padding padding = 0;  ///< One number, or `Padding::same`.
  int64_t dilation = 1;
  int64_t groups = 1;
};

/// Cross-correlates input [N, C, L] or [C, L] with weight [K, C / groups, S], and adds an optional bias [K].
Tensor conv1d(const Tensor& input, const Tensor& weight, const Tensor& bias = {}, const Conv1dOptions& options = {});

/// Options of `conv3d`.
struct Conv3dOptions {
  AxisSizes stride = 1;
  Padding3d padding = 0;  ///< One number or three, or `Padding::same`.
  AxisSizes dilation = 1;
  int64_t groups = 1;
};

/// Cross-correlates input [N, C, D, H, W] or [C, D, H, W] with weight [K, C / groups, Q, R, S], and adds an optional
/// bias [K]. It needs memory for Q copies of the input.
Tensor conv3d(const Tensor& input, const Tensor& weight, const Tensor& bias = {}, const Conv3dOptions& options = {});

/// Options of `conv_transpose1d`.
struct ConvTranspose1dOptions {
  AxisSizes stride = 1;
  AxisSizes padding = 0;
  AxisSizes output_padding = 0;  ///< Entries added after the result, fewer than the stride or the dilation.
  int64_t groups = 1;
  AxisSizes dilation = 1;
};

/// The gradient of `conv1d` by its input, as a layer: input [N, C, L] or [C, L], weight [C, K / groups, S], and an
/// optional bias [K].
Tensor conv_transpose1d(const Tensor& input, const Tensor& weight, const Tensor& bias = {},
                        const ConvTranspose1dOptions& options = {});

/// Options of `conv_transpose2d`.
struct ConvTranspose2dOptions {
  Size2d stride = 1;
  Size2d padding = 0;
  Size2d output_padding = 0;  ///< Rows and columns added after the result, fewer than the stride or the dilation.
  int64_t groups = 1;
  Size2d dilation = 1;
};

/// The gradient of `conv2d` by its input, as a layer: input [N, C, H, W] or [C, H, W], weight [C, K / groups, R, S],
/// and an optional bias [K].
Tensor conv_transpose2d(const Tensor& input, const Tensor& weight, const Tensor& bias = {},
                        const ConvTranspose2dOptions& options = {});

}  // namespace kiln
