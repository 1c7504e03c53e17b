#include <numeric>
#include <tuple>

#include "cross_entropy/cross_entropy.h"
#include "softmax/rows_cpu.h"

namespace kiln::entropy {
namespace {

constexpr int64_t max_panel = 256;
template <class Value>
using Each = std::array<Value, max_panel>;

/// Rows that are worked on together: one long contiguous row with vector lanes along it, or a panel of neighbours
/// with a lane for each.
struct Tile {
  int64_t position, rows;  // of its targets
  int64_t start;           // of its logits
};

/// Cuts the logits into tiles by their shape alone, so the order of additions does not depend on the thread count.
class Tiling {
 public:
  explicit Tiling(const Shape& logits)
      : extent_(extent_of(logits)),
        run_(extent_.inner == 1 ? extent_.outer : extent_.inner),
        height_(has_long_rows() ? 1 : max_panel),
        tiles_in_run_(ceil_div(run_, height_)) {}

  bool has_long_rows() const { return extent_.inner == 1 && extent_.size >= rows::least_long_row; }
  int64_t count() const { return extent_.inner == 1 ? tiles_in_run_ : extent_.outer * tiles_in_run_; }

  /// Calls `body(number, tile)` for each tile, in parallel.
  template <class Body>
  void for_each(const Body& body) const {
    parallel_for(count(), grain_for(8 * extent_.size * std::min(height_, run_)), [&](int64_t begin, int64_t end) {
      for (int64_t i = begin; i < end; ++i) {
        const int64_t sample = i / tiles_in_run_;
        const int64_t place = i % tiles_in_run_ * height_;
        const int64_t start = extent_.inner == 1 ? place * extent_.size : sample * extent_.size * run_ + place;
        body(i, Tile{sample * run_ + place, std::min(height_, run_ - place), start});
      }
    });
  }

 private:
  AroundDim extent_;
  int64_t run_;  // how many rows in succession lie evenly spaced
  int64_t height_, tiles_in_run_;
};

/// From one row of a panel to the next.
int64_t row_step(const Targets& targets) { return targets.inner == 1 ? targets.classes : 1; }

/// Calls `body(row, logit)` for one class of each of a panel's rows.
template <class T, class Body>
void read_class(const T* logits, const Targets& targets, const Tile& panel, int64_t of, Body body) {
  const T* from = logits + panel.start + of * targets.inner;
  const int64_t step = row_step(targets);
  const int64_t count = panel.rows;
  for (int64_t i = 0; i < count; ++i) body(i, convert<Compute<T>>(from[i * step]));
}

template <class T>
Sums<double> finish_row(const Forward<T>& op, int64_t position, int64_t start, const RowSums<Compute<T>>& row) {
  const auto [loss, weight] = op.finish_row(position, op.pick(start, op.targets.values[position]), row);
  return {loss, weight};
}

template <class T>
Sums<double> loss_of_long_row(const Forward<T>& op, const Tile& tile) {
  using C = Compute<T>;
  const rows::ContiguousRow<T> row{tile.start, op.targets.classes};
  const T* x = op.logits + tile.start;
  const C top = row.max(x);
  RowSums<C> sums{top, row.sum([top](C value) { return rows::probability(value - top); }, x)};
  if (op.is_smoothed() && op.weights != nullptr) {
    sums.gaps = row.sum([top](C value, C weight) { return weighted_loss(weight, value - top); }, x, op.weights);
    sums.weights = row.sum([](C weight) { return weight; }, op.weights);
  } else if (op.is_smoothed()) {
    sums.gaps = row.sum([top](C value) { return top - value; }, x);
    sums.weights = static_cast<C>(row.size);
  }
  return finish_row(op, tile.position, tile.start, sums);
}

template <class T>
Sums<double> loss_of_panel(const Forward<T>& op, const Tile& panel) {
  using C = Compute<T>;
  Each<C> top;
  top.fill(RowSums<C>{}.max);
  for (int64_t c = 0; c < op.targets.classes; ++c) {
    read_class(op.logits, op.targets, panel, c, [&](int64_t i, C x) { top[i] = rows::Larger{}(top[i], x); });
  }
  Each<double> exps{};
  Each<double> gaps{};
  double weights = 0;
  for (int64_t c = 0; c < op.targets.classes; ++c) {
    read_class(op.logits, op.targets, panel, c, [&](int64_t i, C x) { exps[i] += rows::probability(x - top[i]); });
    if (!op.is_smoothed()) continue;
    const C weight = op.weight(c);
    weights += weight;
    read_class(op.logits, op.targets, panel, c, [&](int64_t i, C x) { gaps[i] += weighted_loss(weight, x - top[i]); });
  }
  Sums<double> total{};
  for (int64_t i = 0; i < panel.rows; ++i) {
    const RowSums<C> row{top[i], static_cast<C>(exps[i]), static_cast<C>(gaps[i]), static_cast<C>(weights)};
    total = total + finish_row(op, panel.position + i, panel.start + i * row_step(op.targets), row);
  }
  return total;
}

template <class T>
void write_long_row(const Gradient<T>& op, const Tile& tile) {
  using C = Compute<T>;
  const int64_t target = op.targets.values[tile.position];
  const RowGradient<C> gradient = op.of_row(tile.position, target, op.scale());
  const rows::ContiguousRow<T> row{tile.start, op.targets.classes};
  const T* x = op.logits + tile.start;
  if (op.spreads_by_weight()) {
    row.write(
        op.dx, [](RowGradient<C> of, C value, C weight) { return of(value, weight, false); }, gradient, x, op.weights);
  } else {
    row.write(
        op.dx, [](RowGradient<C> of, C value) { return of(value, 1, false); }, gradient, x);
  }
  if (op.targets.counts(target))
    op.dx[tile.start + target] = convert<T>(gradient(convert<C>(x[target]), op.weight(target), true));
}

template <class T>
void write_panel(const Gradient<T>& op, const Tile& panel) {
  using C = Compute<T>;
  const int64_t* target = op.targets.values + panel.position;
  const int64_t step = row_step(op.targets);
  const C scale = op.scale();
  Each<C> max, log_sum, mass, at_target, spread;  // apart, so that they load as vectors
  for (int64_t i = 0; i < panel.rows; ++i) {
    const RowGradient<C> row = op.of_row(panel.position + i, target[i], scale);
    std::tie(max[i], log_sum[i], mass[i], at_target[i], spread[i]) =
        std::tie(row.by.max, row.by.log_sum, row.mass, row.at_target, row.spread);
  }
  Each<C> x;
  for (int64_t c = 0; c < op.targets.classes; ++c) {
    read_class(op.logits, op.targets, panel, c, [&](int64_t i, C value) { x[i] = value; });
    const C weight = op.spreads_by_weight() ? op.weight(c) : C{1};
    for (int64_t i = 0; i < panel.rows; ++i)
      x[i] = RowGradient<C>{{max[i], log_sum[i]}, mass[i], at_target[i], spread[i]}(x[i], weight, target[i] == c);
    T* to = op.dx + panel.start + c * op.targets.inner;
    for (int64_t i = 0; i < panel.rows; ++i) to[i * step] = convert<T>(x[i]);
  }
}

}  // namespace

size_t cpu_scratch(const Call& call) { return Tiling(call.input(0).shape()).count() * sizeof(Sums<double>); }

void run_on_cpu(const Call& call) {
  const Tiling tiling(call.input(0).shape());
  auto* partial = call.scratch<Sums<double>>();
  with_floating(call.input(0).dtype(), [&]<class T>() {
    const Forward<T> op(call);
    tiling.for_each([&](int64_t number, const Tile& tile) {
      partial[number] = detail::with_vectors_for<T>([&](auto /*bytes*/) {
        return tiling.has_long_rows() ? loss_of_long_row(op, tile) : loss_of_panel(op, tile);
      });
    });
    op.finish(std::accumulate(partial, partial + tiling.count(), Sums<double>{}));
  });
}

void run_grad_on_cpu(const Call& call) {
  const Tiling tiling(call.output().shape());
  with_floating(call.output().dtype(), [&]<class T>() {
    const Gradient<T> op(call);
    tiling.for_each([&](int64_t /*number*/, const Tile& tile) {
      detail::with_vectors_for<T>(
          [&](auto /*bytes*/) { tiling.has_long_rows() ? write_long_row(op, tile) : write_panel(op, tile); });
    });
  });
}

}  // namespace kiln::entropy
