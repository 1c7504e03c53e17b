#pragma once

#include <bit>
#include <cfloat>

#include "kiln/detail/op_attrs.h"
#include "random/distributions.h"

/// multinomial_scores(weights [..., C], base) checks the weights, and gives one of two things:
///
///   i64 shares of the row, for independent draws. Their running sums are exact, so a class of weight 0 has no width,
///     and devices agree. multinomial_search(running sums, base) then draws a point in each row and finds its class.
///   f64 scores, log(weight) plus Gumbel noise. The best k of them are k draws without replacement.
namespace kiln::detail {

/// What is known of some of a row's weights.
struct RowSummary {
  double largest;
  int64_t positive;

  KILN_HOST_DEVICE RowSummary operator+(const RowSummary& other) const {
    return {largest > other.largest ? largest : other.largest, positive + other.positive};
  }
};

/// Scores a row. Each of `step` workers takes every `step`th class from its own `first` on.
template <class T>
class Scorer {
 public:
  explicit Scorer(const Call& call)
      : weights_(call.in<T>(0)),
        base_(call.in<int64_t>(1)),
        out_(call.output().raw_data()),
        attrs_(call.attrs<MultinomialAttrs>()),
        classes_(call.input(0).size(-1)),
        whole_share_(static_cast<double>(int64_t{1} << (63 - std::bit_width(static_cast<uint64_t>(classes_))))),
        bad_weight_(call, "weight {position} of row {value} is negative, infinite or NaN"),
        too_few_(call, "row {position} has {value} positive weights, but needs at least {limit}") {}

  KILN_HOST_DEVICE RowSummary survey(int64_t row, int64_t first, int64_t step) const {
    RowSummary summary{};
    bool is_sound = true;  // so that no branch stands between the loads
    for (int64_t i = first; i < classes_; i += step) {
      const auto weight = convert<double>(weights_[row * classes_ + i]);
      summary = summary + RowSummary{counts(weight) ? weight : 0, counts(weight) ? 1 : 0};
      is_sound &= (weight >= 0) & (weight <= DBL_MAX);
    }
    for (int64_t i = first; !is_sound && i < classes_; i += step) {
      const auto weight = convert<double>(weights_[row * classes_ + i]);
      if (!counts(weight) && weight != 0) bad_weight_.report(row, i, 0);
    }
    return summary;
  }

  /// `summary` is of the whole row.
  KILN_HOST_DEVICE void write(int64_t row, int64_t first, int64_t step, const RowSummary& summary) const {
    const int64_t needed = attrs_.distinct ? attrs_.samples : 1;
    if (first == 0 && summary.positive < needed) too_few_.report(summary.positive, row, needed);
    const Philox philox(attrs_.state, base_);
    for (int64_t i = row * classes_ + first; i < (row + 1) * classes_; i += step) {
      const auto weight = convert<double>(weights_[i]);
      if (attrs_.distinct) {
        static_cast<double*>(out_)[i] = counts(weight) ? math::log(weight) + gumbel(philox(i)) : -DBL_MAX;
      } else {
        static_cast<int64_t*>(out_)[i] =
            counts(weight) ? static_cast<int64_t>(math::max(weight / summary.largest * whole_share_, 1.0)) : 0;
      }
    }
  }

 private:
  KILN_HOST_DEVICE static bool counts(double weight) { return (weight > 0) & (weight <= DBL_MAX); }

  KILN_HOST_DEVICE static double gumbel(const Philox::Bits& bits) {
    return -math::log(-math::log(unit_double(bits.word[0], bits.word[1] | 1U << 11)));  // the odd bit rules out 0
  }

  const T* weights_;
  const int64_t* base_;
  void* out_;
  MultinomialAttrs attrs_;
  int64_t classes_;
  double whole_share_;  // the largest weight's, such that no row's sum overflows
  IndexError bad_weight_, too_few_;
};

/// Makes each element of multinomial_search's output.
class ShareSearch {
 public:
  explicit ShareSearch(const Call& call)
      : sums_(call.in<int64_t>(0)),
        base_(call.in<int64_t>(1)),
        attrs_(call.attrs<MultinomialAttrs>()),
        classes_(call.input(0).size(-1)) {}

  KILN_HOST_DEVICE int64_t operator()(int64_t i) const {
    const int64_t* sums = sums_ + i / attrs_.samples * classes_;
    int64_t low = 0, high = classes_ - 1;
    const auto point = static_cast<int64_t>(scale_to_range(Philox(attrs_.state, base_)(i), sums[high]));
    while (low < high) {
      const int64_t middle = (low + high) / 2;
      if (sums[middle] <= point) {
        low = middle + 1;
      } else {
        high = middle;
      }
    }
    return low;
  }

 private:
  const int64_t *sums_, *base_;
  MultinomialAttrs attrs_;
  int64_t classes_;
};

}  // namespace kiln::detail
