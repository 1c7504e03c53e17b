#pragma once

#include <limits>

#include "kiln/kernel/builtin_attrs.h"
#include "nll_loss/nll_loss.h"
#include "softmax/row.h"

/// What the kernels of cross_entropy and its gradient share.
///
///   cross_entropy(logits, target, weight?) -> loss, totals, normalisers
///   cross_entropy_grad(dy, target, weight?, logits, totals, normalisers) -> the gradient of the logits
///
/// A row is the logits of one target. With smoothing s, C classes and weights w, its loss is -sum(q log(p)), where
/// q = s w / C, plus (1 - s) w at the target. Its gradient is sum(q) p - q.
///
/// `normalisers` [outer, 1, inner, 2] holds each row's Normaliser, or zeros if its target does not count.
/// `totals` [2] holds the divisor, as in nll_loss, and the sum of the class weights if there is smoothing.
namespace kiln::entropy {

using nll::Sums;
using nll::Targets;
using nll::weighted_loss;
using rows::Normaliser;

using Attributes = CrossEntropyAttrs;

inline AroundDim extent_of(const Shape& logits) { return around_dim(logits, nll::class_dim(logits)); }

/// What both ops know of the classes and targets.
template <class T>
struct Labels {
  using C = Compute<T>;

  Targets targets;
  const T* weights;
  C target_share, class_share;  // 1 - s and s / C

  Labels(const Call& call, const Shape& logits)
      : targets(call, logits, call.attrs<Attributes>().loss),
        weights(call.in<T>(2)),
        target_share(static_cast<C>(1 - call.attrs<Attributes>().smoothing)),
        class_share(static_cast<C>(call.attrs<Attributes>().smoothing /
                                   static_cast<double>(std::max<int64_t>(targets.classes, 1)))) {}

  KILN_HOST_DEVICE bool is_smoothed() const { return class_share != 0; }
  KILN_HOST_DEVICE C weight(int64_t of) const { return weights == nullptr ? C{1} : convert<C>(weights[of]); }
};

/// What the loss needs of some of a row's logits. Both sums are measured from the maximum, so that large logits cost
/// no precision. That starts finite, because -inf minus itself would spoil them.
template <class C>
struct RowSums {
  C max = std::numeric_limits<C>::lowest();
  C exps = 0;     // of exp(x - max)
  C gaps = 0;     // of w (max - x), for smoothing
  C weights = 0;  // of w, likewise

  KILN_HOST_DEVICE void raise_max(C candidate) {
    const C grown = rows::Larger{}(max, candidate);
    exps *= rows::probability(max - grown);
    gaps += weighted_loss(weights, max - grown);
    max = grown;
  }

  /// Takes in a logit that is at most `max`.
  template <bool is_smoothed>
  KILN_HOST_DEVICE void add(C x, C weight) {
    exps += rows::probability(x - max);
    if constexpr (is_smoothed) {
      gaps += weighted_loss(weight, x - max);
      weights += weight;
    }
  }

  /// For two with the same maximum.
  KILN_HOST_DEVICE RowSums operator+(const RowSums& other) const {
    return {max, exps + other.exps, gaps + other.gaps, weights + other.weights};
  }
};

/// The inputs and outputs of the forward op.
template <class T>
struct Forward : Labels<T> {
  using C = Compute<T>;

  /// A target's logit and weight.
  struct Pick {
    int64_t target;
    C logit, weight;
  };

  const T* logits;
  nll::Results<T> results;
  C* class_weight_sum;
  C* normalisers;
  IndexError error;

  explicit Forward(const Call& call)
      : Labels<T>(call, call.input(0).shape()),
        logits(call.in<T>(0)),
        results(call, call.attrs<Attributes>().loss.reduction),
        class_weight_sum(call.out<C>(1) + 1),
        normalisers(call.out<C>(2)),
        error(call, "target") {}

  /// For the row whose class 0 lies at `start`.
  KILN_HOST_DEVICE Pick pick(int64_t start, int64_t target) const {
    if (!this->targets.counts(target)) return {target, 0, 0};
    return {target, convert<C>(logits[start + target * this->targets.inner]), this->weight(target)};
  }

  /// Stores all that belongs to one row, and returns its part of a reduced loss.
  KILN_HOST_DEVICE Sums<C> finish_row(int64_t position, const Pick& picked, const RowSums<C>& row) const {
    Normaliser<C> by{0, 0};
    C loss = 0;
    if (this->targets.counts(picked.target)) {
      by = {row.max, math::log(row.exps)};
      loss = weighted_loss(this->target_share * picked.weight, by.log_probability(picked.logit));
      if (this->is_smoothed()) loss += this->class_share * (row.gaps + weighted_loss(row.weights, -by.log_sum));
    } else if (this->targets.is_bad(picked.target)) {
      error.report(picked.target, position, this->targets.classes);
    }
    normalisers[2 * position] = by.max;
    normalisers[2 * position + 1] = by.log_sum;
    if (position == 0) *class_weight_sum = row.weights;
    if (results.reduction == Reduction::none) results.set_loss(position, loss);
    return {loss, picked.weight};
  }

  template <class Wide>
  KILN_HOST_DEVICE void finish(const Sums<Wide>& sums) const {
    results.finish(sums);
    if (this->targets.count == 0) *class_weight_sum = 0;
  }
};

/// What turns a row's logits into their gradients. The factors include the upstream gradient.
template <class C>
struct RowGradient {
  Normaliser<C> by;
  C mass;       // sum(q)
  C at_target;  // what q has there beyond the smoothing
  C spread;     // s / C

  KILN_HOST_DEVICE C operator()(C x, C weight, bool is_target) const {
    // A row that does not count may hold anything. A choice after the exp would keep it from vectorising.
    const C log_probability = mass == 0 ? mass : by.log_probability(x);
    return mass * rows::probability(log_probability) - spread * weight - (is_target ? at_target : C{0});
  }
};

/// A result of the forward op. It has the compute dtype, or f32, the only one that suits a sample in every dtype.
template <class C>
struct Saved {
  const void* values;
  bool is_f32;

  explicit Saved(const Tensor& tensor) : values(tensor.raw_data()), is_f32(tensor.dtype() == DType::f32) {}

  KILN_HOST_DEVICE C operator[](int64_t i) const {
    if (std::is_same_v<C, float> || is_f32) return static_cast<const float*>(values)[i];
    return static_cast<const C*>(values)[i];
  }
};

/// The inputs and output of the gradient op. It passes over a bad target, which the forward op has reported.
template <class T>
struct Gradient : Labels<T> {
  using C = Compute<T>;

  const void* dy;  // of T, or of C
  const T* logits;
  Saved<C> totals, normalisers;
  T* dx;
  bool is_reduced, is_dy_wide;

  explicit Gradient(const Call& call)
      : Labels<T>(call, call.input(3).shape()),
        dy(call.input(0).raw_data()),
        logits(call.in<T>(3)),
        totals(call.input(4)),
        normalisers(call.input(5)),
        dx(call.out<T>()),
        is_reduced(call.attrs<Attributes>().loss.reduction != Reduction::none),
        is_dy_wide(call.input(0).dtype() != dtype_of<T>) {}

  /// 1 over the divisor, or 0 where that is 0.
  KILN_HOST_DEVICE C scale() const { return totals[0] == 0 ? C{0} : 1 / totals[0]; }

  /// Only the weight's load waits for the target.
  KILN_HOST_DEVICE RowGradient<C> of_row(int64_t position, int64_t target, C scale) const {
    const bool counts = this->targets.counts(target);
    const int64_t at = is_reduced ? 0 : position;
    const C upstream = is_dy_wide ? static_cast<const C*>(dy)[at] : convert<C>(static_cast<const T*>(dy)[at]);
    const C factor = counts ? -weighted_loss(scale, upstream) : C{0};
    const C at_target = -weighted_loss(this->target_share * this->weight(counts ? target : 0), factor);
    const C spread = -weighted_loss(this->class_share, factor);
    return {
        {normalisers[2 * position], normalisers[2 * position + 1]}, at_target + spread * totals[1], at_target, spread};
  }

  /// Whether the gradient reads every class's weight.
  KILN_HOST_DEVICE bool spreads_by_weight() const { return this->is_smoothed() && this->weights != nullptr; }
};

size_t cpu_scratch(const Call& call);
void run_on_cpu(const Call& call);
void run_grad_on_cpu(const Call& call);

}  // namespace kiln::entropy
