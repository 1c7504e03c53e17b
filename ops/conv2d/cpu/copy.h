#pragma once

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <type_traits>

#include "kiln/detail/cpu_vectors.h"
#include "kiln/kernel/convert.h"
#include "kiln/kernel/dtypes.h"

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
[[gnu::noinline]] void copy_pixels(Pixels<To> to, Pixels<From> from, int64_t rows, int64_t columns,
                                   Compute<To> add = 0) {
  if constexpr (std::is_same_v<To, float> && std::is_same_v<From, float>) {
    using Vector [[gnu::vector_size(std::min(built_vector_bytes, 32))]] = float;
    constexpr int64_t lanes = sizeof(Vector) / sizeof(float);
    if (to.step == 1 && from.step == 1 && columns >= lanes) {
      for (int64_t row = 0; row < rows; ++row, to.data += to.pitch, from.data += from.pitch) {
        const auto copy = [&](int64_t column) {
          Vector vector;
          std::memcpy(&vector, from.data + column, sizeof vector);
          vector += add;
          std::memcpy(to.data + column, &vector, sizeof vector);
        };
        for (int64_t column = 0; column < columns - lanes; column += lanes) copy(column);
        copy(columns - lanes);
      }
      return;
    }
  }
  for (int64_t row = 0; row < rows; ++row) {
    for (int64_t i = 0; i < columns; ++i) to(row, i) = convert<To>(convert<Compute<To>>(from(row, i)) + add);
  }
}

/// A relu where `gates` are the values themselves.
template <class T>
[[gnu::noinline]] void clear_where_not_positive(Pixels<T> values, Pixels<T> gates, int64_t rows, int64_t columns) {
  if (values.pitch == columns * values.step && gates.pitch == columns * gates.step) {
    columns *= rows;
    rows = 1;
  }
  for (int64_t row = 0; row < rows; ++row) {
    for (int64_t i = 0; i < columns; ++i) {
      const T value = values(row, i);
      values(row, i) = convert<Compute<T>>(gates(row, i)) <= 0 ? convert<T>(0.0F) : value;
    }
  }
}

}  // namespace kiln::detail::conv::cpu
