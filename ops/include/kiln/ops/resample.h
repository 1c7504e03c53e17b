#pragma once

#include "kiln/ops/window.h"
#include "kiln/tensor.h"

namespace kiln {

/// How a value between pixels is found: from one neighbour, or from those on both sides along 1, 2 or 3 dimensions.
enum class Interpolation : uint8_t { nearest, linear, bilinear, trilinear };

/// Options of `interpolate`. Give either `size` or `scale_factor`.
struct InterpolateOptions {
  AxisSizes size = {};
  AxisFactors scale_factor = {};  ///< The size is then the input's times this, rounded down.
  Interpolation mode = Interpolation::nearest;
  bool align_corners = false;  ///< Whether the centres of the corner pixels stay in place, and not their outer edges.
};

/// Resizes the dimensions after the channels of input [N, C, L], [N, C, H, W] or [N, C, D, H, W]. A channels-last input
/// gives a channels-last result.
Tensor interpolate(const Tensor& input, const InterpolateOptions& options);

/// What lies outside an image: zeros, the nearest pixel of its border, or its mirror image.
enum class GridPadding : uint8_t { zeros, border, reflection };

/// Options of `grid_sample`.
struct GridSampleOptions {
  Interpolation mode = Interpolation::bilinear;  ///< Only `nearest` or `bilinear`, for volumes too.
  GridPadding padding_mode = GridPadding::zeros;
  bool align_corners = false;  ///< Whether -1 and 1 are the centres of the corner pixels, and not their outer edges.
};

/// Reads input [N, C, H, W] at the points of grid [N, P, Q, 2], and gives [N, C, P, Q]. A point is its column and then
/// its row, each from -1 to 1 across the image. Volumes [N, C, D, H, W] take a grid [N, P, Q, R, 3].
Tensor grid_sample(const Tensor& input, const Tensor& grid, const GridSampleOptions& options = {});

/// Moves channels into space: input [..., C r r, H, W] gives [..., C, H r, W r], where r is `upscale_factor`.
Tensor pixel_shuffle(const Tensor& input, int64_t upscale_factor);
/// Undoes `pixel_shuffle`.
Tensor pixel_unshuffle(const Tensor& input, int64_t downscale_factor);

}  // namespace kiln
