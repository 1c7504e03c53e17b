// A tile holds 4 x 3 vectors of sums in registers: with three operands and a fourth passing through, that fills the
// sixteen of AVX2, and each step loads 7 values for 12 multiply-adds.
#include "conv2d/cpu/lines.h"

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <cstring>

#include "kiln/detail/cpu_rows.h"
#include "matmul/cpu_tile.h"

namespace kiln::detail::conv::lines {
namespace {

template <class F, int Bytes>
struct VectorOf {
  using Type [[gnu::vector_size(Bytes)]] = F;
};
template <class F, int Bytes>
using Vector = typename VectorOf<F, Bytes>::Type;

template <class F, int Bytes>
Vector<F, Bytes> load(const void* from) {
  Vector<F, Bytes> vector;
  std::memcpy(&vector, from, Bytes);
  return vector;
}

template <class F, int Bytes>
F sum_lanes(Vector<F, Bytes> vector) {
  if constexpr (Bytes == 2 * sizeof(F)) {
    return vector[0] + vector[1];
  } else {
    const auto* bytes = reinterpret_cast<const std::byte*>(&vector);
    return sum_lanes<F, Bytes / 2>(load<F, Bytes / 2>(bytes) + load<F, Bytes / 2>(bytes + Bytes / 2));
  }
}

/// Calls `body.operator()<Rows>()` with as many of `rows` as a tile takes.
template <class Body>
void with_rows(int64_t rows, const Body& body) {
  switch (rows) {
    case 1: return body.template operator()<1>();
    case 2: return body.template operator()<2>();
    case 3: return body.template operator()<3>();
    default: return body.template operator()<height>();
  }
}

/// The factors of each `height` lines of `to` start `tile_stride` after the last.
template <int Bytes, int Rows, class F>
void mix_tile(Lines<F> to, int64_t first, Lines<F> from, const F* factors, int64_t tile_stride, const int64_t* starts,
              const F* biases) {
  Vector<F, Bytes> sums[Rows][width] = {};
  const int64_t at[width] = {starts[0], starts[1], starts[2]};
  factors += first / height * tile_stride;
  for (int64_t line = 0; line < from.count; ++line, factors += height) {
    Vector<F, Bytes> pixels[width];
#pragma GCC unroll 4
    for (int j = 0; j < width; ++j) pixels[j] = load<F, Bytes>(from[line] + at[j]);
#pragma GCC unroll 8
    for (int i = 0; i < Rows; ++i) {
#pragma GCC unroll 4
      for (int j = 0; j < width; ++j) sums[i][j] += factors[i / height * tile_stride + i % height] * pixels[j];
    }
  }
  // Lines may overlap, so each is read after the one before it was written.
#pragma GCC unroll 8
  for (int i = 0; i < Rows; ++i) {
    F* const target = to[first + i];
    Vector<F, Bytes> results[width] = {sums[i][0], sums[i][1], sums[i][2]};
#pragma GCC unroll 4
    for (int j = 0; j < width; ++j)
      results[j] = biases != nullptr ? results[j] + biases[first + i] : results[j] + load<F, Bytes>(target + at[j]);
#pragma GCC unroll 4
    for (int j = 0; j < width; ++j) std::memcpy(target + at[j], &results[j], Bytes);
  }
}

/// The dot product of the pixels from `begin` up to `end` that lie in `rows`.
template <class F>
[[gnu::noinline]] F dot_without_gaps(const F* a, const F* b, int64_t begin, int64_t end, Rows rows) {
  double sum = 0;
  for (int64_t row = begin / rows.pitch; row < rows.count && row * rows.pitch < end && !std::isnan(sum); ++row) {
    const int64_t last = std::min(end, row * rows.pitch + rows.length);
    for (int64_t at = std::max(begin, row * rows.pitch); at < last; ++at) sum += a[at] * b[at];
  }
  return static_cast<F>(sum);
}

template <int Bytes, int Count, class F>
void dot_tile(F* dots, Lines<F> a, int64_t a_first, Lines<F> b, int64_t b_first, Starts starts, Rows rows) {
  Vector<F, Bytes> sums[Count][width] = {};
  const F* left[Count];
  const F* right[width];
  for (int i = 0; i < Count; ++i) left[i] = a[a_first + i];
  for (int j = 0; j < width; ++j) right[j] = b[std::min(b_first + j, b.count - 1)];
  for (int64_t vector = 0; vector < starts.count; ++vector) {
    Vector<F, Bytes> pixels[width];
#pragma GCC unroll 4
    for (int j = 0; j < width; ++j) pixels[j] = load<F, Bytes>(right[j] + starts.at[vector]);
#pragma GCC unroll 4
    for (int i = 0; i < Count; ++i) {
      const Vector<F, Bytes> factors = load<F, Bytes>(left[i] + starts.at[vector]);
#pragma GCC unroll 4
      for (int j = 0; j < width; ++j) sums[i][j] += factors * pixels[j];
    }
  }
  F found[Count][width];
#pragma GCC unroll 4
  for (int i = 0; i < Count; ++i) {
#pragma GCC unroll 3
    for (int j = 0; j < width; ++j) found[i][j] = sum_lanes<F, Bytes>(sums[i][j]);
  }
  const int64_t end = starts.at[starts.count - 1] + Bytes / int64_t{sizeof(F)};
  for (int i = 0; i < Count; ++i) {
    for (int j = 0; j < width && b_first + j < b.count; ++j) {
      // In a gap, zero times an infinity or a NaN is NaN. Masking every vector would slow all other sums.
      if (std::isnan(found[i][j])) found[i][j] = dot_without_gaps(left[i], right[j], starts.at[0], end, rows);
      dots[(a_first + i) * b.count + b_first + j] += found[i][j];
    }
  }
}

/// As a product's tile, but its rows of `a` start anywhere and have gaps.
template <int Bytes, int Count, int Vectors>
void panel_tile(float* dots, int64_t columns, Lines<float> a, int64_t first, Rows rows, const float* panel) {
  constexpr int64_t panel_width = product_tile::panel_width(Bytes), lanes = panel_width / 2;
  const int64_t panel_size = rows.count * rows.length * panel_width;
  const float* left[Count];
  for (int i = 0; i < Count; ++i) left[i] = a[std::min(first + i, a.count - 1)];
  Vector<float, Bytes> sums[Count][Vectors] = {};
  for (int64_t start = 0; start < rows.count * rows.pitch; start += rows.pitch) {
    for (int64_t at = start; at < start + rows.length; ++at, panel += panel_width) {
      Vector<float, Bytes> right[Vectors];
#pragma GCC unroll 4
      for (int j = 0; j < Vectors; ++j) right[j] = load<float, Bytes>(panel + j / 2 * panel_size + j % 2 * lanes);
#pragma GCC unroll 6
      for (int i = 0; i < Count; ++i) {
#pragma GCC unroll 4
        for (int j = 0; j < Vectors; ++j) sums[i][j] += left[i][at] * right[j];
      }
    }
  }
#pragma GCC unroll 6
  for (int i = 0; i < Count; ++i) {
#pragma GCC unroll 4
    for (int j = 0; j < Vectors; ++j) {
      if (first + i >= a.count) continue;
      float* const target = dots + (first + i) * columns + j * lanes;
      const Vector<float, Bytes> total = sums[i][j] + load<float, Bytes>(target);
      std::memcpy(target, &total, Bytes);
    }
  }
}

template <int Bytes, int Vectors>
void panel_tiles(float* dots, int64_t columns, Lines<float> a, Rows rows, const float* panel) {
  int64_t first = 0;
  for (; first + 4 < a.count; first += 6) panel_tile<Bytes, 6, Vectors>(dots, columns, a, first, rows, panel);
  if (first < a.count) panel_tile<Bytes, 4, Vectors>(dots, columns, a, first, rows, panel);
}

}  // namespace

template <class F>
void mix(Lines<F> to, Lines<F> from, const F* factors, Starts starts, const F* biases) {
  constexpr int64_t most_lines = 1024;  // in one sum in registers, whose rounding errors grow with its length
  const int64_t tile_stride = height * from.count;
  for (int64_t first = 0; first == 0 || first < from.count; first += most_lines, biases = nullptr) {
    const Lines<F> some{from.data, from.offsets + first, std::min(most_lines, from.count - first)};
    with_vectors_for<F>([=]<int Bytes>(VectorBytes<Bytes>) {
      constexpr int tall = Bytes == 64 ? 2 * height : height;
      for (int64_t vector = 0; vector < starts.count; vector += width) {
        int64_t line = 0;
        const auto tile = [&]<int Count>() {
          mix_tile<Bytes, Count>(to, line, some, factors + first * height, tile_stride, starts.at + vector, biases);
        };
        for (; line + tall <= to.count; line += tall) tile.template operator()<tall>();
        for (; line < to.count; line += height) with_rows(to.count - line, tile);
      }
    });
  }
}

template <class F>
void add_dots(F* dots, Lines<F> a, Lines<F> b, Starts starts, Rows rows) {
  with_vectors_for<F>([=]<int Bytes>(VectorBytes<Bytes>) {
    for (int64_t i = 0; i < a.count; i += height) {
      for (int64_t j = 0; j < b.count; j += width) {
        with_rows(a.count - i, [&]<int Count>() { dot_tile<Bytes, Count>(dots, a, i, b, j, starts, rows); });
      }
    }
  });
}

void add_dots(float* dots, Lines<float> a, Rows rows, const float* panels, int64_t columns) {
  with_widest_vectors([=]<int Bytes>(VectorBytes<Bytes>) {
    constexpr int64_t panel_width = product_tile::panel_width(Bytes);
    const int64_t depth = rows.count * rows.length;
    int64_t left = 0;
    if constexpr (Bytes == 64) {
      for (; left + panel_width < columns; left += 2 * panel_width) {
        panel_tiles<Bytes, 4>(dots + left, columns, a, rows, panels + left * depth);
      }
    }
    for (; left < columns; left += panel_width)
      panel_tiles<Bytes, 2>(dots + left, columns, a, rows, panels + left * depth);
  });
}

template void mix(Lines<float>, Lines<float>, const float*, Starts, const float*);
template void mix(Lines<double>, Lines<double>, const double*, Starts, const double*);
template void add_dots(float*, Lines<float>, Lines<float>, Starts, Rows);
template void add_dots(double*, Lines<double>, Lines<double>, Starts, Rows);

}  // namespace kiln::detail::conv::lines
