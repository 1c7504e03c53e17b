#pragma once

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <type_traits>

#include "kiln/detail/cpu_vectors.h"
#include "kiln/kernel/convert.h"
#include "kiln/kernel/dtypes.h"
#include "matmul/cpu_tile.h"

// Moving pixels between tensors and the planes of a convolution on the CPU.
namespace kiln::detail::conv::cpu {

/// Pixels in rows, with the steps from row to row and from pixel to pixel.
template <class T>
struct Pixels {
  T* data;
  int64_t pitch, step = 1;

  T& operator()(int64_t row, int64_t column) const { return data[row * pitch + column * step]; }
};

/// Rows are short, so one without gaps ends with a vector that overlaps the one before it, not with single pixels.
template <class To, class From>
[[gnu::noinline]] void copy_pixels(Pixels<To> to, Pixels<From> from, int64_t rows, int64_t columns) {
  if constexpr (std::is_same_v<To, float> && std::is_same_v<From, float>) {
    constexpr int64_t lanes = std::min(built_vector_bytes, 32) / sizeof(float);
    if (to.step == 1 && from.step == 1 && columns >= lanes) {
      for (int64_t row = 0; row < rows; ++row, to.data += to.pitch, from.data += from.pitch) {
        const auto copy = [&](int64_t column) {
          std::memcpy(to.data + column, from.data + column, lanes * sizeof(float));
        };
        for (int64_t column = 0; column < columns - lanes; column += lanes) copy(column);
        copy(columns - lanes);
      }
      return;
    }
  }
  for (int64_t row = 0; row < rows; ++row) {
    for (int64_t i = 0; i < columns; ++i) to(row, i) = convert<To>(from(row, i));
  }
}

/// Several channels of such pixels.
template <class T>
struct Channels {
  Pixels<T> first;
  int64_t step;

  Pixels<T> operator[](int64_t channel) const { return {first.data + channel * step, first.pitch, first.step}; }
};

/// Copies a matrix into its transpose. Both sides are 4 or more, and the last squares overlap those before them.
[[gnu::noinline]] inline void transpose(float* to, int64_t to_pitch, const float* from, int64_t from_pitch,
                                        int64_t rows, int64_t columns) {
  for (int64_t column = 0; column < columns; column += 4) {
    const int64_t left = std::min(column, columns - 4);
    for (int64_t row = 0; row < rows; row += 4) {
      const int64_t top = std::min(row, rows - 4);
      product_tile::transpose_4x4(to + left * to_pitch + top, to_pitch, from + top * from_pitch + left, from_pitch);
    }
  }
}

/// Between planes and a channels-last image, each row is a matrix to transpose.
template <class To, class From>
void copy_channels(Channels<To> to, Channels<From> from, int64_t channels, int64_t rows, int64_t columns) {
  if constexpr (std::is_same_v<To, float> && std::is_same_v<From, float>) {
    const bool splits = from.step == 1 && to.first.step == 1, joins = to.step == 1 && from.first.step == 1;
    if ((splits || joins) && std::min(channels, columns) >= 4) {
      for (int64_t row = 0; row < rows; ++row) {
        transpose(&to.first(row, 0), splits ? to.step : to.first.step, &from.first(row, 0),
                  splits ? from.first.step : from.step, splits ? columns : channels, splits ? channels : columns);
      }
      return;
    }
  }
  for (int64_t c = 0; c < channels; ++c) copy_pixels(to[c], from[c], rows, columns);
}

}  // namespace kiln::detail::conv::cpu
