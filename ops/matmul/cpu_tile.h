#pragma once

#include <algorithm>
#include <cstdint>
#include <cstring>

// The inner loops of an f32 product on the CPU. A tile holds 6 rows of c by 2 vectors in registers, or by 4 with the
// 32 registers of AVX-512. Each term loads those vectors of b, and one number of a for each row.
//
// So a may lie anyhow, while b is copied into panels: 2 vectors wide, term after term, with zeros past its last column.
namespace kiln::detail::product_tile {

inline constexpr int height = 6;

constexpr int64_t panel_width(int vector_bytes) { return int64_t{2} * vector_bytes / int64_t{sizeof(float)}; }

template <int Bytes>
struct VectorOf {
  using Type [[gnu::vector_size(Bytes)]] = float;
};

/// Copies `depth` lines of `columns` numbers into panels of `Width`.
template <int64_t Width>
void pack_lines(float* panels, const float* from, int64_t leading, int64_t depth, int64_t columns) {
  constexpr int64_t together = 8;  // lines: each is a stream for the prefetcher, and a panel gets a run of stores
  for (int64_t top = 0; top < depth; top += together) {
    const int64_t bottom = std::min(top + together, depth);
    for (int64_t left = 0; left < columns; left += Width) {
      for (int64_t term = top; term < bottom; ++term) {
        float* const to = panels + left * depth + term * Width;
        const float* const line = from + term * leading + left;
        __builtin_prefetch(line + together * leading);
        if (left + Width <= columns) {
          std::memcpy(to, line, Width * sizeof(float));
        } else {
          for (int64_t j = 0; j < Width; ++j) to[j] = left + j < columns ? line[j] : 0;
        }
      }
    }
  }
}

inline void transpose_4x4(float* to, int64_t to_leading, const float* from, int64_t from_leading) {
  using Four = VectorOf<16>::Type;
  Four v[4];
  for (int i = 0; i < 4; ++i) std::memcpy(&v[i], from + i * from_leading, sizeof(Four));
  const Four low01 = __builtin_shufflevector(v[0], v[1], 0, 4, 1, 5);
  const Four low23 = __builtin_shufflevector(v[2], v[3], 0, 4, 1, 5);
  const Four high01 = __builtin_shufflevector(v[0], v[1], 2, 6, 3, 7);
  const Four high23 = __builtin_shufflevector(v[2], v[3], 2, 6, 3, 7);
  v[0] = __builtin_shufflevector(low01, low23, 0, 1, 4, 5);
  v[1] = __builtin_shufflevector(low01, low23, 2, 3, 6, 7);
  v[2] = __builtin_shufflevector(high01, high23, 0, 1, 4, 5);
  v[3] = __builtin_shufflevector(high01, high23, 2, 3, 6, 7);
  for (int i = 0; i < 4; ++i) std::memcpy(to + i * to_leading, &v[i], sizeof(Four));
}

/// The same from `columns` lines of `depth` numbers.
template <int64_t Width>
void pack_transposed(float* panels, const float* from, int64_t leading, int64_t depth, int64_t columns) {
  constexpr int64_t together = 8;
  if (columns % Width != 0) std::fill_n(panels + columns / Width * Width * depth, Width * depth, 0.0F);
  for (int64_t left = 0; left < columns; left += together) {
    float* const to = panels + left / Width * Width * depth + left % Width;
    const float* const lines = from + left * leading;
    const int64_t count = std::min(together, columns - left);
    int64_t term = 0;
    for (; count == together && term + 4 <= depth; term += 4) {
      for (int64_t j = 0; j < together; j += 4) {
        __builtin_prefetch(lines + (together + j + term / 4 % 4) * leading + term);
        transpose_4x4(to + term * Width + j, Width, lines + j * leading + term, leading);
      }
    }
    for (; term < depth; ++term) {
      for (int64_t j = 0; j < count; ++j) to[term * Width + j] = lines[j * leading + term];
    }
  }
}

/// Up to `height` rows of c, and some terms of their sums.
struct Strip {
  int64_t rows, columns, depth;
  const float* a;
  int64_t a_row_stride, a_term_stride;
  const float* panels;
  float* c;
  int64_t c_leading;
  const float* addend;  // the bias, c with the earlier terms, or null
  int64_t addend_leading;

  /// Stores one sum or a vector of them.
  template <class Value>
  void finish(const Value& sum, int64_t row, int64_t column) const {
    Value value = sum, other;
    if (addend != nullptr) {
      std::memcpy(&other, addend + row * addend_leading + column, sizeof other);
      value += other;
    }
    std::memcpy(c + row * c_leading + column, &value, sizeof value);
  }
};

template <int Bytes, int Rows, int Vectors>
void multiply_tile(const Strip& strip, int64_t left) {
  using Vector = typename VectorOf<Bytes>::Type;
  constexpr int64_t width = panel_width(Bytes), lanes = width / 2;
  const float* a[Rows];
#pragma GCC unroll 6
  for (int i = 0; i < Rows; ++i) {
    const int64_t row = std::min<int64_t>(i, strip.rows - 1);
    a[i] = strip.a + row * strip.a_row_stride;
    for (int64_t j = 0; j < Vectors * lanes; j += 16) __builtin_prefetch(strip.c + row * strip.c_leading + left + j);
  }

  Vector sums[Rows][Vectors] = {};
  const int64_t panel = width * strip.depth, step = strip.a_term_stride;
  const float* b = strip.panels + left * strip.depth;
  const float* const end = b + panel;
  for (int64_t at = 0; b != end; at += step, b += width) {
    Vector factors[Vectors];
#pragma GCC unroll 4
    for (int j = 0; j < Vectors; ++j) std::memcpy(&factors[j], b + j / 2 * panel + j % 2 * lanes, Bytes);
#pragma GCC unroll 6
    for (int i = 0; i < Rows; ++i) {
#pragma GCC unroll 4
      for (int j = 0; j < Vectors; ++j) sums[i][j] += a[i][at] * factors[j];
    }
  }

  const Strip out = strip;  // a copy, which the stores to c cannot change
  const bool is_whole = out.rows == Rows && left + Vectors * lanes <= out.columns;
  float edge[Rows][Vectors * lanes];
#pragma GCC unroll 6
  for (int i = 0; i < Rows; ++i) {
#pragma GCC unroll 4
    for (int j = 0; j < Vectors; ++j) {
      const Vector sum = sums[i][j];
      if (is_whole) {
        out.finish(sum, i, left + j * lanes);
      } else {
        std::memcpy(&edge[i][j * lanes], &sum, Bytes);
      }
    }
  }
  if (is_whole) return;
  const int64_t columns = std::min(Vectors * lanes, out.columns - left);
#pragma GCC unroll 1
  for (int64_t i = 0; i < out.rows; ++i) {
#pragma GCC unroll 1
    for (int64_t j = 0; j < columns; ++j) out.finish(edge[i][j], i, left + j);
  }
}

template <int Bytes, int Rows>
void multiply_tiles(const Strip& strip) {
  constexpr int64_t width = panel_width(Bytes);
  int64_t left = 0;
  if constexpr (Bytes == 64) {
    for (; left + width < strip.columns; left += 2 * width) multiply_tile<Bytes, Rows, 4>(strip, left);
  }
  for (; left < strip.columns; left += width) multiply_tile<Bytes, Rows, 2>(strip, left);
}

template <int Bytes>
void multiply_strip(const Strip& strip) {
  if (strip.rows > 4) return multiply_tiles<Bytes, height>(strip);
  if (strip.rows > 2) return multiply_tiles<Bytes, 4>(strip);
  multiply_tiles<Bytes, 2>(strip);
}

}  // namespace kiln::detail::product_tile
