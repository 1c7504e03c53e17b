#pragma once

#include <cmath>

#include "conv2d/geometry.h"
#include "conv2d/images.h"
#include "conv2d/pass.h"
#include "kiln/kernel/convert.h"
#include "kiln/kernel/parallel.h"

namespace kiln::detail {

/// Computes each NaN of an input gradient again by the definition, in which a pixel meets only the taps that cover it.
template <class T>
void redo_nans_of_input_grad(const Call& call) {
  const ConvGeometry g = geometry_of(call);
  const Images<T> dy(call.input(0)), weight(call.input(1)), dx(call.output());
  const auto output_at = [](int64_t place, int64_t stride, int64_t outputs) {
    return place >= 0 && place % stride == 0 && place / stride < outputs ? place / stride : -1;
  };
  const auto gradient = [&](int64_t image, int64_t channel, int64_t row, int64_t column) {
    const int64_t first = channel / g.in_per_group() * g.out_per_group(), c = channel % g.in_per_group();
    double sum = 0;
    for (int64_t tap = 0; tap < g.filter_taps(); ++tap) {
      const int64_t r = tap / g.filter_width, s = tap % g.filter_width;
      const int64_t down = output_at(row + g.pad_top - r * g.dilation_height, g.stride_height, g.out_height);
      const int64_t across = output_at(column + g.pad_left - s * g.dilation_width, g.stride_width, g.out_width);
      for (int64_t k = first; k < first + g.out_per_group() && down >= 0 && across >= 0; ++k) {
        sum += convert<double>(*dy.at(image, k, down, across)) * convert<double>(*weight.at(k, c, r, s));
        if (std::isnan(sum)) return sum;
      }
    }
    return sum;
  };
  parallel_for(g.batch * g.in_channels, grain_for(g.in_pixels()), [&](int64_t begin, int64_t end) {
    for (int64_t plane = begin; plane < end; ++plane) {
      const int64_t image = plane / g.in_channels, channel = plane % g.in_channels;
      for (int64_t row = 0; row < g.in_height; ++row) {
        for (int64_t column = 0; column < g.in_width; ++column) {
          T& value = *dx.at(image, channel, row, column);
          if (std::isnan(convert<double>(value))) value = convert<T>(gradient(image, channel, row, column));
        }
      }
    }
  });
}

}  // namespace kiln::detail
