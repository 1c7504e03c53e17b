#pragma once

#include "kiln/detail/kernel_tools.h"

#include <algorithm>
#include <array>

#include "kiln/detail/cpu_rows.h"
#include "kiln/detail/independent_iterations.h"
#include "reduce/cpu_centred.h"
#include "reduce/engine.h"
#include "reduce/reducers.h"

namespace kiln::detail {

/// The sum over the axes of place `index`'s coordinate times that axis's `step`.
inline int64_t offset_of(const Axes& axes, int64_t index, int64_t Axis::*step = &Axis::stride) {
  int64_t offset = 0;
  for (int i = 0; i + 1 < axes.rank; ++i) {
    offset += index % axes.axis[i].size * axes.axis[i].*step;
    index /= axes.axis[i].size;
  }
  return offset + index * axes.axis[axes.rank - 1].*step;
}

/// Cuts places [begin, end) where the fastest axis starts again, and calls `body(offset, first place, count)`.
template <class Body>
void for_each_run(const Axes& axes, int64_t begin, int64_t end, const Body& body) {
  const int64_t size = axes.axis[0].size;
  while (begin < end) {
    const int64_t count = axes.rank == 1 ? end - begin : std::min(end - begin, size - begin % size);
    body(offset_of(axes, begin), begin, count);
    begin += count;
  }
}

/// Reduces on the CPU. A task is one part of the reduced range for one tile: a single output, or neighbouring columns.
/// It halves its range down to short leaves, so rounding errors grow with the logarithm of the length. The parts
/// depend on the shape alone, and so the result does not depend on the number of threads.
template <class Reducer>
class CpuReduction {
  using In = typename Reducer::In;
  using Acc = typename Reducer::Acc;
  using Out = typename Reducer::Out;

 public:
  CpuReduction(const Call& call, typename Reducer::Mode mode)
      : plan_(plan_for(call)),
        reducer_(plan_.reduced.count, mode),
        width_(plan_.by_columns ? std::min(max_width, plan_.kept.axis[0].size) : 1) {
    if (plan_.kept.count == 0) return;
    const bool is_matrix = plan_.by_columns && plan_.kept.axis[0].stride == 1 && plan_.reduced.axis[0].stride == width_;
    if (is_matrix && width_ * narrow <= max_width) fold_ = narrow;
    tiles_per_line_ = ceil_div(plan_.kept.axis[0].size, width_);
    tiles_ = plan_.kept.count / plan_.kept.axis[0].size * tiles_per_line_;
    parts_ = std::max<int64_t>(1, std::min(enough_tasks / tiles_, plan_.reduced.count * width_ / parallel_grain));
  }

  size_t scratch_bytes() const { return parts_ > 1 ? static_cast<size_t>(tiles_ * parts_ * width_) * sizeof(Acc) : 0; }

  void run(const Call& call) const {
    const auto* x = static_cast<const In*>(call.input(0).raw_data());
    auto* out = static_cast<Out*>(call.output().raw_data());
    Acc* partials = call.scratch<Acc>();
    const int64_t length = plan_.reduced.count, per_part = ceil_div(length, parts_);
    parallel_for(tiles_ * parts_, grain_for(per_part * width_), [&](int64_t begin, int64_t end) {
      std::array<Acc, max_width> totals;
      for (int64_t task = begin; task < end; ++task) {
        const Tile tile = tile_at(parts_ > 1 ? task / parts_ : task);
        const int64_t first = parts_ > 1 ? task % parts_ * per_part : 0;
        const In* start = length > 0 ? x + offset_of(plan_.kept, tile.first) : nullptr;  // an empty x is null
        reduce(start, tile.width, first, std::min(first + per_part, length),
               parts_ > 1 ? partials + task * width_ : totals.data());
        if (parts_ == 1) finish(tile, totals.data(), out);
      }
    });
    if (parts_ > 1) join_parts(partials, out);
  }

 private:
  static constexpr int64_t max_width = 256;
  static constexpr int64_t enough_tasks = 64;
  static constexpr int64_t leaf_rows = 128;
  /// Independent accumulators along a contiguous row: enough vectors to hide the latency of an addition.
  static constexpr int64_t lanes = 32;

  /// Fewer neighbours than this do not fill a vector.
  static constexpr int64_t narrow = 16;

  /// Short rows are taken many at a time, as columns are.
  static ReducePlan plan_for(const Call& call) {
    ReducePlan plan = plan_reduction(call, Reducer::uses_position);
    if (plan.reduced.count < narrow && plan.kept.axis[0].size >= narrow) plan.by_columns = true;
    return plan;
  }

  struct Tile {
    int64_t first, width;
  };

  template <class Body>
  static void with_vectors(const Body& body) {
    if constexpr (std::is_same_v<In, float>)
      with_widest_vectors([&](auto /*bytes*/) { body(); });
    else
      body();
  }

  Tile tile_at(int64_t index) const {
    if (width_ == 1) return {index, 1};
    const int64_t line = plan_.kept.axis[0].size, column = index % tiles_per_line_ * width_;
    return {index / tiles_per_line_ * line + column, std::min(width_, line - column)};
  }

  void combine_into(Acc* totals, const Acc* others, int64_t width) const {
    KILN_INDEPENDENT_ITERATIONS
    for (int64_t i = 0; i < width; ++i) totals[i] = reducer_.combine(totals[i], others[i]);
  }

  void reduce(const In* x, int64_t width, int64_t begin, int64_t end, Acc* totals) const {
    const Axis& along = plan_.reduced.axis[0];
    const bool has_lanes = !plan_.by_columns && (along.stride == 1 || std::is_arithmetic_v<Acc>)&&along.size >= lanes;
    if (end - begin > leaf_rows * (has_lanes ? lanes : fold_)) return reduce_halves(x, width, begin, end, totals);
    std::fill_n(totals, width, reducer_.identity());
    for_each_run(plan_.reduced, begin, end, [&](int64_t offset, int64_t first, int64_t count) {
      if (plan_.by_columns) {
        with_vectors([&] { add_folded_rows(x + offset, width, first, count, totals); });
      } else {
        with_vectors([&] { totals[0] = reducer_.combine(totals[0], reduce_run(x + offset, first, count)); });
      }
    });
  }

  [[gnu::noinline]] void reduce_halves(const In* x, int64_t width, int64_t begin, int64_t end, Acc* totals) const {
    const int64_t middle = begin + (end - begin) / (2 * lanes) * lanes;
    std::array<Acc, max_width> second;
    reduce(x, width, begin, middle, totals);
    reduce(x, width, middle, end, second.data());
    combine_into(totals, second.data(), width);
  }

  Acc reduce_run(const In* x, int64_t first, int64_t count) const {
    const int64_t stride = plan_.reduced.axis[0].stride;
    if constexpr (Centred<Reducer>) {
      return stride == 1 ? sum_about_centre(reducer_, x, 1, count) : sum_about_centre(reducer_, x, stride, count);
    }
    Acc total = reducer_.identity();
    int64_t done = 0;
    if constexpr (std::is_arithmetic_v<Acc>) {
      const auto take = [&]<int64_t Lanes>(auto step) {
        const int64_t whole = (count - done) / Lanes * Lanes;
        if (whole == 0) return;
        total = reducer_.combine(total, reduce_in_lanes<Lanes>(x + done * step, step, whole));
        done += whole;
      };
      if (constexpr std::integral_constant<int64_t, 1> one; stride == one) {
        take.template operator()<lanes>(one);
        take.template operator()<lanes / 4>(one);
      } else {
        take.template operator()<lanes / 2>(stride);
      }
    }
    for (int64_t i = done; i < count; ++i) total = reducer_.combine(total, reducer_.load(x[i * stride], first + i));
    return total;
  }

  template <int64_t Lanes, class Step>
  Acc reduce_in_lanes(const In* x, Step step, int64_t count) const {
    std::array<Acc, Lanes> totals;
    totals.fill(reducer_.identity());
    for (int64_t i = 0; i < count; i += Lanes) {
#pragma omp simd
      for (int64_t lane = 0; lane < Lanes; ++lane) {
        totals[lane] = reducer_.combine(totals[lane], reducer_.load(x[(i + lane) * step], 0));
      }
    }
#pragma GCC unroll 5
    for (int64_t half = Lanes / 2; half > 0; half /= 2) combine_into(totals.data(), totals.data() + half, half);
    return totals[0];
  }

  /// The rows of a narrow matrix are taken `fold_` at a time, as one long row.
  void add_folded_rows(const In* x, int64_t width, int64_t first, int64_t count, Acc* totals) const {
    const int64_t row_stride = plan_.reduced.axis[0].stride,
                  done = fold_ > 1 && count >= 4 * fold_ ? count / fold_ * fold_ : 0;
    if (done > 0) {
      std::array<Acc, max_width> folded;
      std::fill_n(folded.data(), width * fold_, reducer_.identity());
      add_rows(x, row_stride * fold_, width * fold_, 0, done / fold_, folded.data());
      if constexpr (Reducer::uses_position) {
        for (int64_t i = 0; i < width * fold_; ++i) folded[i].position = first + folded[i].position * fold_ + i / width;
      }
      for (int64_t i = 0; i < fold_; ++i) combine_into(totals, folded.data() + i * width, width);
    }
    if (done < count) add_rows(x + done * row_stride, row_stride, width, first + done, count - done, totals);
  }

  void add_rows(const In* x, int64_t row_stride, int64_t width, int64_t first, int64_t count, Acc* totals) const {
    const int64_t stride = plan_.kept.axis[0].stride;
    if constexpr (Centred<Reducer>) {
      return stride == 1 ? sum_about_centres<max_width>(reducer_, x, row_stride, count, 1, width, totals)
                         : sum_about_centres<max_width>(reducer_, x, row_stride, count, stride, width, totals);
    }
    if constexpr (Reducer::uses_position) return find_best_rows(x, row_stride, width, first, count, totals);
    int64_t row = 0;
    if constexpr (std::is_same_v<Reducer, Sum<float>>) {  // as a bias's gradient is
      constexpr int together = 8;  // rows for each load and store of a total, and streams from memory
      for (; stride == 1 && !reducer_.squares && row + together <= count; row += together) {
        const In* values = x + row * row_stride;
        KILN_INDEPENDENT_ITERATIONS
        for (int64_t i = 0; i < width; ++i) {
          Acc total = totals[i];
#pragma GCC unroll 8
          for (int k = 0; k < together; ++k) total += values[k * row_stride + i];
          totals[i] = total;
        }
      }
    }
    for (; row < count; ++row) {
      const In* values = x + row * row_stride;
      const auto add = [&](int64_t step) {
        KILN_INDEPENDENT_ITERATIONS
        for (int64_t i = 0; i < width; ++i) {
          totals[i] = reducer_.combine(totals[i], reducer_.load(values[i * step], first + row));
        }
      };
      stride == 1 ? add(1) : add(stride);
    }
  }

  /// `add_rows` for ExtremePosition, whose `combine` does not vectorise. The rows come in order, so a later one must be
  /// better to win. A leaf is short, so their numbers are exact in the values' type.
  void find_best_rows(const In* x, int64_t row_stride, int64_t width, int64_t first, int64_t count, Acc* totals) const {
    using C = Compute<In>;
    const int64_t stride = plan_.kept.axis[0].stride;
    const auto rank = reducer_.rank;
    std::array<C, max_width> best, winners;
    std::fill_n(best.data(), width, rank.lowest());
    std::fill_n(winners.data(), width, 0);
    for (int64_t row = 0; row < count; ++row) {
#pragma omp simd
      for (int64_t i = 0; i < width; ++i) {
        const C value = rank(convert<C>(x[row * row_stride + i * stride])), old = best[i], winner = winners[i];
        const bool wins = !(value <= old) & !math::is_nan(old);
        best[i] = wins ? value : old;
        winners[i] = wins ? static_cast<C>(row) : winner;
      }
    }
    for (int64_t i = 0; i < width; ++i)
      totals[i] = reducer_.combine(totals[i], {best[i], first + static_cast<int64_t>(winners[i])});
  }

  void finish(Tile tile, const Acc* totals, Out* out) const {
    out += offset_of(plan_.kept, tile.first, &Axis::out_stride);
    const int64_t stride = plan_.kept.axis[0].out_stride;
    for (int64_t i = 0; i < tile.width; ++i) out[i * stride] = reducer_.finish(totals[i]);
  }

  void join_parts(Acc* partials, Out* out) const {
    for (int64_t index = 0; index < tiles_; ++index) {
      const Tile tile = tile_at(index);
      Acc* totals = partials + index * parts_ * width_;
      for (int64_t step = 1; step < parts_; step *= 2) {
        for (int64_t part = 0; part + step < parts_; part += 2 * step) {
          combine_into(totals + part * width_, totals + (part + step) * width_, tile.width);
        }
      }
      finish(tile, totals, out);
    }
  }

  ReducePlan plan_;
  Reducer reducer_;
  int64_t width_;
  int64_t fold_ = 1;
  int64_t tiles_per_line_ = 0;
  int64_t tiles_ = 0;
  int64_t parts_ = 1;
};

/// The CPU kernel of an op that reduces input 0 as its ReduceAttrs say.
template <template <class> class Reducer, class Mode>
Kernel cpu_reduction_kernel(Mode mode) {
  return reduction_kernel<CpuReduction, Reducer>("pairwise", DeviceType::cpu, mode);
}

}  // namespace kiln::detail
