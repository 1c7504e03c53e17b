#pragma once

#include <algorithm>
#include <array>
#include <utility>

#include "kiln/detail/cpu_rows.h"
#include "kiln/detail/independent_iterations.h"
#include "softmax/row.h"

namespace kiln::rows {

/// One contiguous row, with vector lanes along it.
template <class T>
struct ContiguousRow {
  using C = Compute<T>;

  int64_t start, size;

  const T* read(const T* tensor, C /*padding*/) const { return tensor + start; }

  /// Stretches are added up in f64, so that the error does not grow with the row.
  template <class Term, class... Xs>
  C sum(Term term, Xs... xs) const {
    constexpr int64_t stretch = 1024;
    double total = 0;
    for (int64_t begin = 0; begin < size; begin += stretch) {
      const int64_t end = std::min(size, begin + stretch);
      C part = 0;
#pragma omp simd reduction(+ : part)
      for (int64_t i = begin; i < end; ++i) part += term(convert<C>(xs[i])...);
      total += part;
    }
    return static_cast<C>(total);
  }

  C max(const T* x) const {
    C top = -math::infinity<C>();
#pragma omp simd reduction(max : top)
    for (int64_t i = 0; i < size; ++i) top = Larger{}(top, convert<C>(x[i]));
    return top;
  }

  Normaliser<C> normaliser(const T* x) const {
    const C top = max(x);
    return {top, math::log(sum([top](C value) { return probability(value - top); }, x))};
  }

  template <class F, class Found, class... Xs>
  void write(T* out, F f, Found found, Xs... xs) const {
    T* to = out + start;
    for (int64_t i = 0; i < size; ++i) to[i] = convert<T>(f(found, convert<C>(xs[i])...));
  }
};

/// Up to `max_width` neighbouring rows whose elements lie `step` apart, with a vector lane for each row.
template <class T>
struct RowPanel {
  using C = Compute<T>;
  static constexpr int64_t max_width = 128;
  template <class Value>
  using Each = std::array<Value, max_width>;

  int64_t start, size, step, width;

  const T* read(const T* tensor, C /*padding*/) const { return tensor + start; }

  template <class Term, class... Xs>
  Each<C> sum(Term term, Xs... xs) const {
    Each<double> total{};
    for_each([&](int64_t at, int64_t lane) { total[lane] += term(convert<C>(xs[at])...); });
    Each<C> narrowed{};
    std::copy_n(total.begin(), width, narrowed.begin());
    return narrowed;
  }

  Each<Normaliser<C>> normaliser(const T* x) const {
    Each<C> top;
    top.fill(-math::infinity<C>());
    for_each([&](int64_t at, int64_t lane) { top[lane] = Larger{}(top[lane], convert<C>(x[at])); });
    Each<double> total{};
    for_each([&](int64_t at, int64_t lane) { total[lane] += probability(convert<C>(x[at]) - top[lane]); });
    Each<Normaliser<C>> found{};
    for (int64_t lane = 0; lane < width; ++lane) found[lane] = {top[lane], math::log(static_cast<C>(total[lane]))};
    return found;
  }

  template <class F, class Found, class... Xs>
  void write(T* out, F f, const Each<Found>& found, Xs... xs) const {
    T* to = out + start;
    for_each([&](int64_t at, int64_t lane) { to[at] = convert<T>(f(found[lane], convert<C>(xs[at])...)); });
  }

  template <class Body>
  void for_each(Body body) const {
    for (int64_t i = 0; i < size; ++i) {
      KILN_INDEPENDENT_ITERATIONS
      for (int64_t lane = 0; lane < width; ++lane) body(i * step + lane, lane);
    }
  }
};

/// A shorter contiguous row would spend its time on the elements that fill no vector.
inline constexpr int64_t least_long_row = 64;

/// Turns `width` short contiguous rows into a panel, and the results back.
template <class RowOp, class T, class... Inputs>
void apply_to_short_rows(int64_t width, int64_t size, T* out, Inputs... inputs) {
  using Turned = std::array<T, least_long_row * RowPanel<T>::max_width>;
  const auto turned = [&](const T* rows) {
    Turned copy;
    for (int64_t i = 0; i < size; ++i) {
      for (int64_t lane = 0; lane < width; ++lane) copy[i * width + lane] = rows[lane * size + i];
    }
    return copy;
  };
  Turned results;
  RowOp{}.apply(RowPanel<T>{0, size, width, width}, results.data(), turned(inputs).data()...);
  for (int64_t i = 0; i < size; ++i) {
    for (int64_t lane = 0; lane < width; ++lane) out[lane * size + i] = results[i * width + lane];
  }
}

template <class RowOp, class T, class... Inputs>
void apply_on_cpu(const AroundDim& extent, T* out, Inputs... inputs) {
  constexpr int64_t work_each = 8;
  if (extent.inner == 1 && extent.size < least_long_row) {
    constexpr int64_t width = RowPanel<T>::max_width;
    const int64_t grain = grain_for(work_each * extent.size * width);
    parallel_for(ceil_div(extent.outer, width), grain, [&](int64_t begin, int64_t end) {
      detail::with_vectors_for<T>([&](auto /*bytes*/) {
        for (int64_t row = begin * width; row < end * width; row += width) {
          const int64_t start = row * extent.size;
          apply_to_short_rows<RowOp>(std::min(width, extent.outer - row), extent.size, out + start, inputs + start...);
        }
      });
    });
    return;
  }
  if (extent.inner == 1) {
    parallel_for(extent.outer, grain_for(work_each * extent.size), [&](int64_t begin, int64_t end) {
      detail::with_vectors_for<T>([&](auto /*bytes*/) {
        for (int64_t i = begin; i < end; ++i)
          RowOp{}.apply(ContiguousRow<T>{i * extent.size, extent.size}, out, inputs...);
      });
    });
    return;
  }
  const int64_t width = std::min(extent.inner, RowPanel<T>::max_width);
  const int64_t panels = ceil_div(extent.inner, width);
  parallel_for(extent.outer * panels, grain_for(work_each * extent.size * width), [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) {
      const int64_t place = i % panels * width;
      const int64_t start = i / panels * extent.size * extent.inner + place;
      const RowPanel<T> panel{start, extent.size, extent.inner, std::min(width, extent.inner - place)};
      detail::with_vectors_for<T>([&](auto /*bytes*/) { RowOp{}.apply(panel, out, inputs...); });
    }
  });
}

/// The CPU kernel of a row op whose inputs and output share one shape and dtype.
template <class RowOp>
void run_on_cpu(const Call& call) {
  with_floating(call.output().dtype(), [&]<class T>() {
    [&]<size_t... I>(std::index_sequence<I...>) {
      apply_on_cpu<RowOp>(extent_of(call), call.out<T>(), call.in<T>(I)...);
    }
    (std::make_index_sequence<RowOp::inputs>());
  });
}

}  // namespace kiln::rows
