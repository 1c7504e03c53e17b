// What lesson 2's kernels need to know of a call.
#pragma once

#include <cmath>

#include "harness/steps.h"
#include "kiln/kernel/builtin_attrs.h"

namespace lesson {

constexpr double full_turn = 6.283185307179586;

/// A table of `rows` rows, each of `pairs` sines and as many cosines. Frequency k is scale * 2^(k * log2_ratio).
struct Waves {
  int rows, pairs;
  double scale, log2_ratio;
};

inline Waves waves_of(const Call& call) {
  const auto& [dim, options] = call.attrs<kiln::PositionalEncodingAttrs>();
  const auto pairs = static_cast<int>(dim / 2);
  return {static_cast<int>(call.input(0).numel()), pairs, options.scale,
          -std::log2(options.max_period) / (pairs - options.downscale_freq_shift)};
}

/// Whether the call makes a table of floats in this layout, of even width, and small enough for `int` indices.
inline bool is_table_in(const Call& call, kiln::EncodingLayout layout) {
  const auto& [dim, options] = call.attrs<kiln::PositionalEncodingAttrs>();
  return options.layout == layout && dim % 2 == 0 && dim >= 4 && dim <= 65536 && call.output().numel() <= INT32_MAX &&
         call.input(0).dtype() == DType::f32 && call.output().dtype() == DType::f32;
}

}  // namespace lesson
