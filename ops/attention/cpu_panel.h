#pragma once

#include <array>

#include "attention/attention.h"
#include "attention/dropout_bits.h"
#include "kiln/detail/cpu_rows.h"

/// The inner loops of attention on the CPU. A panel is a matrix whose rows are two vectors wide, with a lane for each
/// query. So softmax needs no sum across lanes.
namespace kiln::attention::panel {

/// The rows of a product that are summed in registers at once.
inline constexpr int height = 4;
/// The keys that are summed one after another. Rounding errors grow with their number.
inline constexpr int64_t stretch = 512;

template <class C>
int64_t width() {
  return 2 * detail::lanes_for<C>();
}

/// A value for each lane of the widest panel.
template <class C>
using Each = std::array<C, 128 / sizeof(C)>;

/// Calls `body.operator()<Width>()`, compiled for the panel's vectors.
template <class C, class Body>
void with_width(const Body& body) {
  detail::with_vectors_for<C>(
      [&](auto bytes) { body.template operator()<2 * decltype(bytes)::value / int{sizeof(C)}>(); });
}

template <class T>
Matrix<T> transposed(const Matrix<T>& matrix) {
  return {matrix.data, matrix.column_stride, matrix.row_stride};
}

template <class To, class From>
[[gnu::noinline]] void copy_matrix(Matrix<To> to, Matrix<From> from, int64_t rows, int64_t columns) {
  if (to.column_stride == 1 && from.column_stride == 1) {
    for (int64_t i = 0; i < rows; ++i) detail::convert_row(&to(i, 0), &from(i, 0), columns);
    return;
  }
  if constexpr (std::is_same_v<To, float> && std::is_same_v<From, float>) {
    if (to.row_stride == 1 && from.column_stride == 1)
      return detail::transpose_words(to.data, to.column_stride, from.data, from.row_stride, rows, columns);
    if (to.column_stride == 1 && from.row_stride == 1)
      return detail::transpose_words(to.data, to.row_stride, from.data, from.column_stride, columns, rows);
  }
  for (int64_t i = 0; i < rows; ++i) {
#pragma GCC unroll 1
    for (int64_t j = 0; j < columns; ++j) to(i, j) = convert<To>(from(i, j));
  }
}

/// Sets c [rows, width] to `factor` times a [rows, depth] times b [depth, width], or adds that. The rows of b and c
/// are contiguous, and `rows` is a multiple of `height`.
template <bool Adds, class C>
void multiply(Matrix<C> c, Matrix<C> a, Matrix<C> b, int64_t rows, int64_t depth, C factor = 1) {
  with_width<C>([=]<int Width>() {
    constexpr int lanes = Width / 2;
    using Vector = detail::Lanes<C, lanes * sizeof(C)>;
    const Matrix<C> out = c, left = a, right = b;  // which no store can change
    for (int64_t row = 0; row < rows; row += height) {
      Vector sums[height][2] = {};
#pragma GCC unroll 2
      for (int64_t k = 0; k < depth; ++k) {
        Vector low, high;
        detail::load_lanes(low, &right(k, 0));
        detail::load_lanes(high, &right(k, 0) + lanes);
        const C* column = &left(row, k);
#pragma GCC unroll 4
        for (int i = 0; i < height; ++i) {
          sums[i][0] += column[i * left.row_stride] * low;
          sums[i][1] += column[i * left.row_stride] * high;
        }
      }
      const C times = factor;
#pragma GCC unroll 8
      for (int i = 0; i < 2 * height; ++i) {
        C* to = &out(row + i / 2, 0) + i % 2 * lanes;
        Vector result = times * sums[i / 2][i % 2];
        if constexpr (Adds) {
          Vector before;
          detail::load_lanes(before, to);
          result += before;
        }
        detail::store_lanes(to, result);
      }
    }
  });
}

template <int Width, class Body>
void for_each_lane(int64_t rows, const Body& body) {
  for (int64_t row = 0; row < rows; ++row) {
#pragma omp simd
    for (int lane = 0; lane < Width; ++lane) body(row * Width + lane, lane);
  }
}

/// Hides the keys that lie more than `before` places before a lane's own key, or `after` places after it. Lane 0's own
/// key is `first`.
template <class C>
void hide_far_keys(C* scores, int64_t keys, int64_t first, int64_t before, int64_t after) {
  with_width<C>([=]<int Width>() {
    const auto hide = [=](int64_t begin, int64_t end) {
      for (int64_t key = begin; key < end; ++key) {
        const auto lane_at = [=](int64_t place) {
          return static_cast<int>(std::clamp<int64_t>(place - first, -1, Width));
        };
        const int lowest = lane_at(key - after), highest = lane_at(key + before);
        C* const row = scores + key * Width;
#pragma omp simd
        for (int lane = 0; lane < Width; ++lane)
          row[lane] = lane < lowest || lane > highest ? -math::infinity<C>() : row[lane];
      }
    };
    hide(0, std::min(keys, first + Width - 1 - before));
    hide(std::max<int64_t>(first + after + 1, 0), keys);
  });
}

/// Sets each value whose bit is 0 to `otherwise`. `words` is a panel with a row for every 32 keys.
template <class C>
void keep_where(C* values, const BitsWord* words, int64_t keys, C otherwise) {
  with_width<C>([=]<int Width>() {
    const C fill = otherwise;  // which no store can change
    for (int64_t key = 0; key < keys; ++key) {
      C* const row = values + key * Width;
      const BitsWord *const bits = words + key / word_bits * Width, bit = BitsWord{1} << key % word_bits;
#pragma omp simd
      for (int lane = 0; lane < Width; ++lane) {
        const C value = row[lane];
        row[lane] = (bits[lane] & bit) != 0 ? value : fill;
      }
    }
  });
}

template <class C>
void add(C* values, const C* addends, int64_t rows) {
  with_width<C>(
      [=]<int Width>() { for_each_lane<Width>(rows, [=](int64_t at, int /*lane*/) { values[at] += addends[at]; }); });
}

/// The two parts of each lane's `log_sum`.
template <class C>
struct LogSums {
  Each<C> rests, offsets;
};

/// Turns scores into weights that are yet to be multiplied by `factors`.
template <class C>
void exponentiate(const Problem& p, C* scores, int64_t keys, Each<C>& factors, LogSums<C>& log_sums) {
  with_width<C>([&]<int Width>() {
    C* const to = scores;
    C top[Width], shift[Width], total[Width];
    std::fill_n(top, Width, -math::infinity<C>());
    for_each_lane<Width>(keys, [&](int64_t at, int lane) { top[lane] = rows::Larger{}(top[lane], to[at]); });
    for (int lane = 0; lane < Width; ++lane) shift[lane] = shift_for(top[lane]);
    double wide_total[Width] = {};
    for (int64_t first = 0; first < keys; first += stretch) {
      C part[Width] = {};
      C* const some = to + first * Width;
      for_each_lane<Width>(std::min(stretch, keys - first), [&](int64_t at, int lane) {
        some[at] = probability(some[at] - shift[lane]);
        part[lane] += some[at];
      });
      for (int lane = 0; lane < Width; ++lane) wide_total[lane] += part[lane];
    }
    std::copy_n(wide_total, Width, total);
    // As RowEnd, but without a branch round the logarithm. A query that sees no key has a shift of 0.
    const auto kept_scale = static_cast<C>(p.kept_scale), blind_result = static_cast<C>(p.blind_result);
    const C has_offsets = p.has_mask_or_bias() ? 1 : 0;
    C inverses[Width], rests[Width], offsets[Width];
    for (int lane = 0; lane < Width; ++lane) {
      const C is_blind = total[lane] == 0 ? 1 : 0, blind_part = total[lane] == 0 ? blind_result : 0;
      offsets[lane] = has_offsets * offset_for(shift[lane]);
      rests[lane] = (shift[lane] - offsets[lane]) + blind_part;
      total[lane] += is_blind;
      inverses[lane] = (1 - is_blind) * kept_scale / total[lane] + blind_part;
    }
#pragma omp simd
    for (int lane = 0; lane < Width; ++lane) rests[lane] += math::log(total[lane]);
    std::copy_n(inverses, Width, factors.begin());
    std::copy_n(rests, Width, log_sums.rests.begin());
    std::copy_n(offsets, Width, log_sums.offsets.begin());
  });
}

template <class C>
void scale_lanes(C* values, int64_t rows, const Each<C>& factors) {
  with_width<C>([&]<int Width>() {
    for_each_lane<Width>(rows, [to = values, &factors](int64_t at, int lane) { to[at] *= factors[lane]; });
  });
}

/// The dot product of two panels in each lane.
template <class C>
Each<C> dots(const C* a, const C* b, int64_t rows) {
  Each<C> result{};
  with_width<C>([&]<int Width>() {
    C sums[Width] = {};
    for_each_lane<Width>(rows, [&](int64_t at, int lane) { sums[lane] += a[at] * b[at]; });
    std::copy_n(sums, Width, result.begin());
  });
  return result;
}

/// Turns scores into weights, and `slopes` from the weights' gradient into the scores'.
template <class C>
void differentiate(C* scores, C* slopes, int64_t keys, const LogSums<C>& log_sums, const Each<C>& out_dots) {
  with_width<C>([&]<int Width>() {
    for_each_lane<Width>(keys, [&, weights = scores, to = slopes](int64_t at, int lane) {
      const C weight = probability((weights[at] - log_sums.offsets[lane]) - log_sums.rests[lane]);
      weights[at] = weight;
      to[at] = weight * (to[at] - out_dots[lane]);
    });
  });
}

}  // namespace kiln::attention::panel
