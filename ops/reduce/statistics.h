#pragma once

#include "kiln/detail/kernel_tools.h"

#include "reduce/plan.h"

/// The centred reducers. `plan.h` says what those are.
namespace kiln::detail {

struct VarianceMode {
  double correction;
  bool is_root;
};

inline VarianceMode variance_mode(const Call& call) {
  return {call.attrs<ReduceAttrs>().correction, call.op().name() == "std"};
}

/// Sums the distances from one of the values, and their squares. So a large mean costs no digits, and in f64 no square
/// of a narrower float overflows or vanishes.
template <class T>
struct Variance {
  using In = T;
  using Term = double;
  struct Acc {
    double centre, count, plain, squares;
  };
  using Out = T;
  using Mode = VarianceMode;
  static constexpr bool uses_position = false;

  double share, divisor;
  bool is_root;

  Variance(int64_t length, VarianceMode mode)
      : share(1 / math::max(static_cast<double>(length), 1.0)),
        divisor(math::max(static_cast<double>(length) - mode.correction, 0.0)),
        is_root(mode.is_root) {}

  KILN_HOST_DEVICE Acc identity() const { return {}; }
  KILN_HOST_DEVICE Acc load(In value, int64_t /*position*/) const { return {convert<double>(value), 1, 0, 0}; }
  KILN_HOST_DEVICE Acc combine(Acc a, Acc b) const {
    const double centre = a.count > 0 ? a.centre : b.centre, gap = b.centre - centre;
    if (b.count == 1) return {centre, a.count + 1, a.plain + gap, a.squares + gap * gap};
    const double moved = b.plain + b.count * gap;
    return {centre, a.count + b.count, a.plain + moved, a.squares + b.squares + gap * (b.plain + moved)};
  }
  KILN_HOST_DEVICE Out finish(Acc total) const {
    const double variance = math::max(total.squares - total.plain * (total.plain * share), 0.0) / divisor;
    return convert<Out>(is_root ? math::sqrt(variance) : variance);
  }

  Term term(Compute<T> value, Compute<T> centre) const { return double{value} - centre; }
  Acc of_terms(int64_t count, Compute<T> centre, Term plain, Term squares) const {
    return {centre, static_cast<double>(count), plain, squares};
  }
};

/// Sums exp(value - top), where top is the largest value so far.
template <class T>
struct LogSumExp {
  using In = T;
  using Term = Compute<T>;
  struct Acc {
    Term top, total;
  };
  using Out = T;
  using Mode = std::nullptr_t;
  static constexpr bool uses_position = false;

  LogSumExp(int64_t /*length*/, Mode /*mode*/) {}

  KILN_HOST_DEVICE Acc identity() const { return {-math::infinity<Term>(), 0}; }
  KILN_HOST_DEVICE Acc load(In value, int64_t /*position*/) const { return {convert<Term>(value), 1}; }
  KILN_HOST_DEVICE Acc combine(Acc a, Acc b) const {
    if (a.total == 0) return b;
    const Acc high = a.top > b.top ? a : b, low = a.top > b.top ? b : a;
    return {high.top, high.total + low.total * term(low.top, high.top)};
  }
  KILN_HOST_DEVICE Out finish(Acc total) const { return convert<Out>(total.top + math::log(total.total)); }

  /// An infinity minus itself would be NaN.
  KILN_HOST_DEVICE Term term(Term value, Term centre) const { return math::exp(value == centre ? 0 : value - centre); }
  Acc of_terms(int64_t /*count*/, Term centre, Term plain, Term /*squares*/) const { return {centre, plain}; }
};

}  // namespace kiln::detail
