#pragma once

#include "conv2d/definition.h"
#include "conv2d/kernels.h"
#include "elementwise/each_index.h"

namespace kiln::detail::conv {

/// The ops of with_relu.cpp by the definition, for the calls that no fast kernel takes. No pass makes such a call.
/// It writes one of `count` results: those of output 0, and then the bias's gradient, if the op has one.
template <class T>
struct PlainWithRelu {
  ConvGeometry g;
  ConvPass pass;
  Images<const T> first, second;
  const T* third;  // the bias in the forward pass, else a relu's output; it may be null
  T *out, *dbias;
  int64_t channels, rows, columns, elements, count;  // of output 0, but for the last

  explicit PlainWithRelu(const Call& call)
      : g(geometry_of(call)),
        pass(pass_of(call)),
        first(call.input(0)),
        second(call.input(1)),
        third(call.in<T>(2)),
        out(call.out<T>()),
        dbias(pass == ConvPass::weight_grad ? call.out<T>(1) : nullptr),
        channels(call.output().size(1)),
        rows(call.output().size(2)),
        columns(call.output().size(3)),
        elements(call.output().numel()),
        count(elements + (pass == ConvPass::weight_grad ? g.out_channels : 0)) {}

  KILN_HOST_DEVICE bool is_cleared(int64_t at) const { return third != nullptr && convert<Compute<T>>(third[at]) <= 0; }

  /// The gradient of weight[k, c, r, s]; for a negative `c`, of bias[k], which is a weight over an input of ones.
  KILN_HOST_DEVICE T parameter_grad(int64_t k, int64_t c, int64_t r, int64_t s) const {
    Compute<T> sum = 0;
    for (int64_t n = 0; n < g.batch; ++n) {
      for (int64_t pixel = 0; pixel < g.out_pixels(); ++pixel) {
        const int64_t at = (n * g.out_channels + k) * g.out_pixels() + pixel;
        const Compute<T> dy = is_cleared(at) ? 0 : convert<Compute<T>>(second.data[at]);
        sum += dy * (c < 0 ? 1 : input_under(g, first, n, k, pixel / g.out_width, pixel % g.out_width, c, r, s));
      }
    }
    return convert<T>(sum);
  }

  KILN_HOST_DEVICE void operator()(int64_t at) const {
    if (at >= elements) {
      dbias[at - elements] = parameter_grad(at - elements, -1, 0, 0);
      return;
    }
    const int64_t column = at % columns, row = at / columns % rows;
    const int64_t channel = at / columns / rows % channels, outer = at / columns / rows / channels;
    if (pass == ConvPass::forward) {
      const Compute<T> bias = third != nullptr ? convert<Compute<T>>(third[channel]) : 0;
      const Compute<T> y = plain_output(g, first, second, bias, outer, channel, row, column);
      out[at] = convert<T>(y < 0 ? 0 : y);
    } else if (pass == ConvPass::input_grad) {
      out[at] = convert<T>(is_cleared(at) ? 0.0 : plain_input_grad(g, first, second, outer, channel, row, column));
    } else {
      out[at] = parameter_grad(outer, channel, row, column);
    }
  }
};

}  // namespace kiln::detail::conv
