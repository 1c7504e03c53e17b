#pragma once

#include "conv2d/geometry.h"
#include "conv2d/common/images.h"
#include "kiln/detail/kernel_tools.h"

// Convolutions that also do the work of their neighbours. The passes of `compile` call them; they have no backward
// rule.
//
//   op                       inputs                                outputs
//   conv2d_relu              x, weight, optional bias              relu(y)
//   conv2d_parameter_grads   x, dy, optionally a relu's output     dweight, dbias, of dy through that relu
//
// Their fast kernels are in few_channels.cuh. Here are plain loops for all else, on both devices: each functor writes
// one of `count` results.
namespace kiln::detail {

/// The input under a tap of the filter, which is zero in the padding.
template <class T>
KILN_HOST_DEVICE Compute<T> input_under(const ConvGeometry& g, const Images<const T>& x, int64_t image, int64_t pixel,
                                        int64_t filter, int64_t tap) {
  const int64_t channel = filter / g.out_per_group() * g.in_per_group() + tap / g.filter_taps();
  const int64_t r = tap % g.filter_taps() / g.filter_width, s = tap % g.filter_width;
  const int64_t row = pixel / g.out_width * g.stride_height + r * g.dilation_height - g.pad_top;
  const int64_t column = pixel % g.out_width * g.stride_width + s * g.dilation_width - g.pad_left;
  const bool inside = row >= 0 && row < g.in_height && column >= 0 && column < g.in_width;
  return inside ? convert<Compute<T>>(*x.at(image, channel, row, column)) : 0;
}

template <class T>
struct PlainConvRelu {
  ConvGeometry g;
  Images<const T> x;
  const T *weight, *bias;
  T* y;
  int64_t count;

  explicit PlainConvRelu(const Call& call)
      : g(geometry_of(call)),
        x(call.input(0)),
        weight(call.in<T>(1)),
        bias(call.in<T>(2)),
        y(call.out<T>()),
        count(call.output().numel()) {}

  KILN_HOST_DEVICE void operator()(int64_t i) const {
    const int64_t pixel = i % g.out_pixels(), plane = i / g.out_pixels(), filter = plane % g.out_channels;
    Compute<T> sum = bias != nullptr ? convert<Compute<T>>(bias[filter]) : 0;
    for (int64_t tap = 0; tap < g.patch_size(); ++tap) {
      sum += input_under(g, x, plane / g.out_channels, pixel, filter, tap) *
             convert<Compute<T>>(weight[filter * g.patch_size() + tap]);
    }
    y[i] = convert<T>(sum < 0 ? 0 : sum);
  }
};

/// The bias counts as a further tap of each filter, over an input of ones.
template <class T>
struct PlainParameterGrads {
  ConvGeometry g;
  Images<const T> x;
  const T *dy, *y;
  T *dweight, *dbias;
  int64_t count;

  explicit PlainParameterGrads(const Call& call)
      : g(geometry_of(call)),
        x(call.input(0)),
        dy(call.in<T>(1)),
        y(call.in<T>(2)),
        dweight(call.out<T>(0)),
        dbias(call.out<T>(1)),
        count(g.out_channels * (g.patch_size() + 1)) {}

  KILN_HOST_DEVICE void operator()(int64_t i) const {
    const int64_t taps = g.patch_size(), filter = i / (taps + 1), tap = i % (taps + 1);
    Compute<T> sum = 0;
    for (int64_t image = 0; image < g.batch; ++image) {
      for (int64_t pixel = 0; pixel < g.out_pixels(); ++pixel) {
        const int64_t at = (image * g.out_channels + filter) * g.out_pixels() + pixel;
        const bool is_cleared = y != nullptr && convert<Compute<T>>(y[at]) <= 0;
        const Compute<T> gradient = is_cleared ? 0 : convert<Compute<T>>(dy[at]);
        sum += gradient * (tap < taps ? input_under(g, x, image, pixel, filter, tap) : 1);
      }
    }
    (tap < taps ? dweight[filter * taps + tap] : dbias[filter]) = convert<T>(sum);
  }
};

}  // namespace kiln::detail
