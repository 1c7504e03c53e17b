#pragma once

#include <array>

#include "kiln/detail/kernel_tools.h"

/// The CPU's two sweeps for a centred reducer, which `plan.h` describes. A NaN is never the centre, but makes its term
/// NaN.
namespace kiln::detail {

/// Reduces `count` elements that lie `stride` apart.
template <class Reducer>
auto sum_about_centre(const Reducer reducer, const typename Reducer::In* x, int64_t stride, int64_t count) {
  using C = Compute<typename Reducer::In>;
  C centre = -math::infinity<C>();
#pragma omp simd reduction(max : centre)
  for (int64_t i = 0; i < count; ++i) {
    const C value = convert<C>(x[i * stride]);
    centre = value > centre ? value : centre;
  }
  typename Reducer::Term plain = 0, squares = 0;
#pragma omp simd reduction(+ : plain, squares)
  for (int64_t i = 0; i < count; ++i) {
    const auto term = reducer.term(convert<C>(x[i * stride]), centre);
    plain += term;
    squares += term * term;
  }
  return reducer.of_terms(count, centre, plain, squares);
}

/// Reduces each of `width` columns, which lie `stride` apart, and combines the results into `totals`.
template <int64_t max_width, class Reducer>
void sum_about_centres(const Reducer reducer, const typename Reducer::In* x, int64_t row_stride, int64_t rows,
                       int64_t stride, int64_t width, typename Reducer::Acc* totals) {
  using C = Compute<typename Reducer::In>;
  std::array<C, max_width> centres, values;
  std::array<typename Reducer::Term, max_width> plain, squares;
  for (int64_t i = 0; i < width; ++i) centres[i] = -math::infinity<C>(), plain[i] = squares[i] = 0;
  for (const bool is_summing : {false, true}) {
    for (int64_t row = 0; row < rows; ++row) {
#pragma omp simd
      for (int64_t i = 0; i < width; ++i) values[i] = convert<C>(x[row * row_stride + i * stride]);
      if (is_summing) {
#pragma omp simd
        for (int64_t i = 0; i < width; ++i) {
          const auto term = reducer.term(values[i], centres[i]);
          plain[i] += term;
          squares[i] += term * term;
        }
      } else {
#pragma omp simd
        for (int64_t i = 0; i < width; ++i) centres[i] = values[i] > centres[i] ? values[i] : centres[i];
      }
    }
  }
  for (int64_t i = 0; i < width; ++i)
    totals[i] = reducer.combine(totals[i], reducer.of_terms(rows, centres[i], plain[i], squares[i]));
}

}  // namespace kiln::detail
