#pragma once

#include "conv2d/common/images.h"
#include "conv2d/geometry.h"
#include "kiln/detail/kernel_tools.h"

// What a convolution computes, one element at a time and with no thought of speed. Every kernel in this folder is a
// faster way to the same sums.
//
// x is a batch of images, each with several channels. The weight has one small filter for each channel of y. A pixel
// of y is the sum of the products of that filter with the patch of x under it. With groups, the channels of x and of
// y are cut into as many equal runs, and a filter sees only its own run. geometry.h names the sizes.
namespace kiln::detail::conv {

/// The pixel of x that tap (r, s) of channel c of filter k meets, when it sums y[n, k, i, j]. Padding is zeros.
template <class T>
KILN_HOST_DEVICE Compute<T> input_under(const ConvGeometry& g, const Images<const T>& x, int64_t n, int64_t k,
                                        int64_t i, int64_t j, int64_t c, int64_t r, int64_t s) {
  const int64_t row = i * g.stride_height + r * g.dilation_height - g.pad_top;
  const int64_t column = j * g.stride_width + s * g.dilation_width - g.pad_left;
  if (row < 0 || row >= g.in_height || column < 0 || column >= g.in_width) return 0;
  return convert<Compute<T>>(*x.at(n, k / g.out_per_group() * g.in_per_group() + c, row, column));
}

/// y[n, k, i, j], where `sum` starts as the bias of channel k.
template <class T>
KILN_HOST_DEVICE Compute<T> plain_output(const ConvGeometry& g, const Images<const T>& x, const Images<const T>& weight,
                                         Compute<T> sum, int64_t n, int64_t k, int64_t i, int64_t j) {
  for (int64_t c = 0; c < g.in_per_group(); ++c) {
    for (int64_t r = 0; r < g.filter_height; ++r) {
      for (int64_t s = 0; s < g.filter_width; ++s)
        sum += input_under(g, x, n, k, i, j, c, r, s) * convert<Compute<T>>(*weight.at(k, c, r, s));
    }
  }
  return sum;
}

// The gradients are the same products, added up by another factor. Each product x * weight in y[n, k, i, j] gives
// dy[n, k, i, j] * x to its weight's gradient, and dy[n, k, i, j] * weight to its pixel's.

/// dx[n, channel, row, column]: the sum over every output whose patch holds this pixel. It stops early at a NaN.
template <class T>
KILN_HOST_DEVICE double plain_input_grad(const ConvGeometry& g, const Images<const T>& dy,
                                         const Images<const T>& weight, int64_t n, int64_t channel, int64_t row,
                                         int64_t column) {
  const int64_t first = channel / g.in_per_group() * g.out_per_group(), c = channel % g.in_per_group();
  double sum = 0;
  for (int64_t tap = 0; tap < g.filter_taps(); ++tap) {
    const int64_t r = tap / g.filter_width, s = tap % g.filter_width;
    // The two lines of `input_under`, solved for i and j.
    const int64_t down = row + g.pad_top - r * g.dilation_height, i = down / g.stride_height;
    const int64_t across = column + g.pad_left - s * g.dilation_width, j = across / g.stride_width;
    if (down % g.stride_height != 0 || i < 0 || i >= g.out_height) continue;
    if (across % g.stride_width != 0 || j < 0 || j >= g.out_width) continue;
    for (int64_t k = first; k < first + g.out_per_group() && !math::is_nan(sum); ++k)
      sum += convert<double>(*dy.at(n, k, i, j)) * convert<double>(*weight.at(k, c, r, s));
  }
  return sum;
}

}  // namespace kiln::detail::conv
