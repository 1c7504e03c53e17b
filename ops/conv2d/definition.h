#pragma once

#include "conv2d/geometry.h"
#include "conv2d/common/images.h"
#include "kiln/detail/kernel_tools.h"

namespace kiln::detail {

/// The output that a filter's tap joins to an input, along one dimension; negative if there is none.
KILN_HOST_DEVICE int64_t joined_output(int64_t distance, int64_t stride, int64_t outputs) {
  return distance % stride == 0 && distance / stride < outputs ? distance / stride : -1;
}

/// One element of the input's gradient by the definition, in which a pixel meets only the taps that cover it.
template <class T>
KILN_HOST_DEVICE double plain_input_grad(const ConvGeometry& g, const Images<const T>& dy,
                                         const Images<const T>& weight, int64_t image, int64_t channel, int64_t row,
                                         int64_t column) {
  const int64_t first = channel / g.in_per_group() * g.out_per_group(), own = channel % g.in_per_group();
  double sum = 0;
  for (int64_t tap = 0; tap < g.filter_taps(); ++tap) {
    const int64_t r = tap / g.filter_width, s = tap % g.filter_width;
    const int64_t y = joined_output(row + g.pad_top - r * g.dilation_height, g.stride_height, g.out_height);
    const int64_t x = joined_output(column + g.pad_left - s * g.dilation_width, g.stride_width, g.out_width);
    if (y < 0 || x < 0) continue;
    for (int64_t k = first; k < first + g.out_per_group() && !math::is_nan(sum); ++k)
      sum += convert<double>(*dy.at(image, k, y, x)) * convert<double>(*weight.at(k, own, r, s));
  }
  return sum;
}

/// On the CPU, computes each NaN of an input gradient again in that way.
template <class T>
void redo_nans_of_input_grad(const Call& call) {
  const ConvGeometry g = geometry_of(call);
  const Images<const T> dy(call.input(0)), weight(call.input(1));
  const Images<T> dx(call.output());
  parallel_for(g.batch * g.in_channels, grain_for(g.in_pixels()), [&](int64_t begin, int64_t end) {
    for (int64_t plane = begin; plane < end; ++plane) {
      const int64_t image = plane / g.in_channels, channel = plane % g.in_channels;
      for (int64_t row = 0; row < g.in_height; ++row) {
        for (int64_t column = 0; column < g.in_width; ++column) {
          T& value = *dx.at(image, channel, row, column);
          if (math::is_nan(convert<double>(value)))
            value = convert<T>(plain_input_grad(g, dy, weight, image, channel, row, column));
        }
      }
    }
  });
}

}  // namespace kiln::detail
