#include <algorithm>
#include <array>

#include "cumsum/segments.h"
#include "kiln/detail/independent_iterations.h"

namespace kiln::scan {
namespace {

/// A task takes this many neighbouring lines at once, with a vector lane for each.
constexpr int64_t max_width = 256;
constexpr int64_t enough_tasks = 32;

/// Floats add up in f64, so that a long sum keeps its digits. Integers are unsigned, so that overflow wraps.
template <class T>
using Total = std::conditional_t<std::is_integral_v<T>, uint64_t, double>;

Segments segments_of(const Call& call) {
  const AroundDim extent = extent_of(call);
  const int64_t tasks = std::max<int64_t>(extent.outer * ceil_div(extent.inner, max_width), 1);
  const int64_t unit = grain_for(std::min(extent.inner, max_width));
  return {extent, enough_tasks / tasks, unit, call.attrs<Attributes>().reverse};
}

// A pass that `writes` starts each segment from `totals`, if there are any, and fills `y`. The other fills `totals`.

template <bool writes, class T, class Sum>
void run_along_row(const Segment& segment, bool reverse, const T* x, T* y, Sum* totals) {
  const int64_t first = segment.start, last = first + segment.size - 1;
  Sum sum = writes && segment.previous >= 0 ? totals[segment.previous] : 0;
  if constexpr (writes) {
    const int64_t step = reverse ? -1 : 1;
    for (int64_t i = 0, at = reverse ? last : first; i < segment.size; ++i, at += step) {
      sum += convert<Sum>(x[at]);
      y[at] = convert<T>(sum);
    }
  } else {
#pragma omp simd reduction(+ : sum)
    for (int64_t at = first; at <= last; ++at) sum += convert<Sum>(x[at]);
    totals[segment.total] = sum;
  }
}

template <bool writes, class T, class Sum>
void run_down_columns(const Segments& all, const Segment& segment, int64_t width, const T* x, T* y, Sum* totals) {
  std::array<Sum, max_width> sums;
  for (int64_t lane = 0; lane < width; ++lane)
    sums[lane] = writes && segment.previous >= 0 ? totals[segment.previous + lane] : 0;
  for (int64_t i = 0; i < segment.size; ++i) {
    const int64_t at = segment.start + (all.reverse ? segment.size - 1 - i : i) * all.extent.inner;
    KILN_INDEPENDENT_ITERATIONS
    for (int64_t lane = 0; lane < width; ++lane) {
      sums[lane] += convert<Sum>(x[at + lane]);
      if constexpr (writes) y[at + lane] = convert<T>(sums[lane]);
    }
  }
  if constexpr (!writes) std::copy_n(sums.begin(), width, totals + segment.total);
}

template <bool writes, class T, class Sum>
void run_pass(const Segments& all, const T* x, T* y, Sum* totals) {
  const int64_t inner = all.extent.inner, panels = ceil_div(inner, max_width);
  const int64_t work = std::min(all.length, all.extent.size) * std::min(inner, max_width);
  parallel_for(all.extent.outer * all.parts * panels, grain_for(work), [&](int64_t begin, int64_t end) {
    if (inner == 1 && all.parts == 1) {  // the divisions below would cost more than a short row
      for (int64_t row = begin; row < end; ++row) run_along_row<writes>(all.at(row, 0, 0), all.reverse, x, y, totals);
      return;
    }
    for (int64_t task = begin; task < end; ++task) {
      const int64_t line = task / panels, column = task % panels * max_width;
      const Segment segment = all.at(line / all.parts, line % all.parts, column);
      if (inner == 1) {
        run_along_row<writes>(segment, all.reverse, x, y, totals);
      } else {
        run_down_columns<writes>(all, segment, std::min(max_width, inner - column), x, y, totals);
      }
    }
  });
}

}  // namespace

size_t cpu_scratch(const Call& call) {
  const Segments all = segments_of(call);
  return all.parts > 1 ? all.count() * sizeof(double) : 0;
}

void run_on_cpu(const Call& call) {
  const Segments all = segments_of(call);
  with_element(call, [&]<class T>() {
    auto* const totals = call.scratch<Total<T>>();
    if (all.parts > 1) {
      run_pass<false>(all, call.in<T>(0), call.out<T>(), totals);
      run_pass<true>(Segments(all.extent_of_totals(), 1, 1, all.reverse), totals, totals, totals);
    }
    run_pass<true>(all, call.in<T>(0), call.out<T>(), totals);
  });
}

}  // namespace kiln::scan
