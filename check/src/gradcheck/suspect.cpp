// When the whole function runs at a nearby point, a call on its tape has its inputs moved by some dx, and its outputs
// by some dy. If its rule turns an upstream gradient u into g, then u·dy must equal g·dx. That holds for each call by
// itself, whatever the other rules do, and no op has to be run alone.
#include "suspect.h"

#include <algorithm>
#include <cmath>

#include "kiln/detail/dispatch.h"
#include "kiln/kernel/require.h"
#include "kiln/ops.h"
#include "precision.h"

namespace kiln::detail::gradients {
namespace {

constexpr int upstreams_for_suspect = 3;

/// Of a weighted sum of tensors: its change from one side to the other, how far the two sides are from a straight line
/// through the centre, and the square of the error that the first may have.
struct WeightedChange {
  double across = 0, bend = 0, allowed = 0;
};

WeightedChange weighted_change(const TensorList& weights, const TensorList& centre, const TensorList& after,
                               const TensorList& before) {
  WeightedChange change;
  for (size_t i = 0; i < weights.size(); ++i) {
    if (!weights[i].defined() || !centre[i].defined()) continue;
    const Tensor weight = finite_part(weights[i]), middle = finite_part(centre[i]);
    const Tensor up = weight * (finite_part(after[i]) - middle), down = weight * (finite_part(before[i]) - middle);
    const Precision precision = precision_of(centre[i].dtype());
    const Tensor room = precision.rtol * abs(up - down) + 4 * precision.roundoff() * abs(weight * middle);
    change.across += sum(up - down).item<double>();
    change.bend += sum(up + down).item<double>();
    change.allowed += sum(room * room).item<double>();
  }
  return change;
}

bool holds_nan(const Tensor& x) { return x.defined() && any(isnan(x)).item<bool>(); }
bool holds_not_finite(const Tensor& x) { return x.defined() && !all(isfinite(x)).item<bool>(); }

Tensor plain_copy(const Tensor& x) { return x.clone(); }
Tensor copy_with_gaps(const Tensor& x) {
  return x.rank() < max_rank ? stack({x, x * -3}, -1).select(-1, 0) : x.clone();
}

}  // namespace

Tensor finite_part(const Tensor& x) { return where(isfinite(x), x.to(DType::f64), 0); }

Suspect::Suspect(const TapedCall& call, bool seeks_not_finite) : call_(call) {
  if (!call.matters()) return;
  for (const Edge& edge : call.entry->edges()) is_tracked_.push_back(edge.entry != nullptr || edge.leaf.defined());
  try {
    for (int k = 0; k < upstreams_for_suspect; ++k) {
      TensorList upstream(call.outputs.size());
      for (size_t i = 0; i < upstream.size(); ++i) {
        if (!call.is_used[i]) continue;
        const TapeEntry::Info& output = call.entry->output_info(i);
        upstream[i] = where(isfinite(call.outputs[i]), randn(output.shape, {output.dtype, output.device}), 0);
      }
      pairs_.emplace_back(upstream, gradients_for(upstream, plain_copy));
    }
    if (seeks_not_finite) look_for_not_finite();
    if (std::ranges::any_of(pairs_[0].second, holds_not_finite)) pairs_.clear();  // nothing can be compared
    if (pairs_.empty()) return;
    if (gradients_change(plain_copy)) accuse(Guilt::wrong_rule, "its backward rule gives another gradient each time");
    if (gradients_change(copy_with_gaps))
      accuse(Guilt::wrong_rule, "its backward rule depends on the strides of the upstream gradient");
  } catch (const OutOfMemory&) {
    throw;
  } catch (const std::exception& /*error*/) {  // the check has reported its message
    accuse(Guilt::wrong_rule, "its backward rule fails, or it has none");
    pairs_.clear();
  }
}

void Suspect::accuse(Guilt guilt, const std::string& reason) {
  if (guilt >= guilt_) return;
  guilt_ = guilt;
  reason_ = reason;
}

TensorList Suspect::gradients_for(TensorList upstream, LayOut lay_out) const {
  for (Tensor& gradient : upstream) gradient = gradient.defined() ? lay_out(gradient) : gradient;
  TensorList gradients = TapeEntry::apply(call_.entry, upstream, is_tracked_);
  for (Tensor& gradient : gradients) gradient = gradient.defined() ? gradient.detach().clone() : gradient;
  return gradients;
}

void Suspect::look_for_not_finite() {
  using std::ranges::any_of;
  if (any_of(call_.inputs, holds_nan)) return;
  if (any_of(call_.outputs, holds_nan)) accuse(Guilt::makes_nan, "it gives NaN for inputs that hold none");
  if (any_of(call_.inputs, holds_not_finite)) return;
  if (any_of(call_.outputs, holds_not_finite)) {
    accuse(Guilt::makes_infinity, "it gives an infinity for finite inputs");
  } else if (any_of(pairs_[0].second, holds_not_finite)) {
    accuse(Guilt::gradient_not_finite, "its gradient is not finite, although its inputs and outputs are");
  }
}

bool Suspect::gradients_change(LayOut lay_out) const {
  const auto are_close = [](const Tensor& a, const Tensor& b) {
    if (!a.defined() || !b.defined()) return a.defined() == b.defined();
    const Tensor difference = finite_part(a) - finite_part(b), room = finite_part(b) * precision_of(b.dtype()).rtol;
    return sum(difference * difference).item<double>() <= sum(room * room).item<double>();
  };
  return !std::ranges::equal(gradients_for(pairs_[0].first, lay_out), pairs_[0].second, are_close);
}

void Suspect::compare(const TapedCall& after, const TapedCall& before) {
  if (pairs_.empty()) return;
  for (size_t i = 0; i < call_.inputs.size(); ++i) {
    const Tensor &a = after.inputs[i], &b = before.inputs[i];
    if (is_tracked_[i] || !a.defined() || equal(finite_part(a), finite_part(b))) continue;
    if (!is_floating(a.dtype())) return;  // an index or a mask has jumped
    untracked_ = concat("its input ", i);
  }
  const auto attributes = [](const TapedCall& call) { return CallAccess::take_apart(call.entry->attrs()).second; };
  if (!std::ranges::equal(attributes(after), attributes(before))) untracked_ = "a number that it is given";
  for (const auto& [upstream, gradients] : pairs_) {
    const WeightedChange out = weighted_change(upstream, call_.outputs, after.outputs, before.outputs);
    const WeightedChange in = weighted_change(gradients, call_.inputs, after.inputs, before.inputs);
    errors_ += std::pow(out.across - in.across, 2);
    bends_ += std::pow(out.bend - in.bend, 2);
    allowed_ += out.allowed + in.allowed;
    ratios_.push_back(out.across != 0 ? in.across / out.across : INFINITY);
  }
}

// Kinks and rounding add as much to `bends_` as to `errors_`, and a curve more. Only a wrong rule adds to `errors_`
// alone.
Guilt Suspect::verdict() {
  if (!(errors_ > allowed_ && errors_ > 5 * bends_)) return guilt_;
  if (!untracked_.empty()) {
    accuse(Guilt::untracked_input, untracked_ +
                                       " depends on the checked tensors, but was detached, read as a number, " +
                                       "or computed with gradients off");
    return guilt_;
  }
  std::ranges::sort(ratios_);
  const double factor = ratios_[ratios_.size() / 2];
  const double spread = ratios_[ratios_.size() * 5 / 6] - ratios_[ratios_.size() / 6];
  const std::string verb = spread <= 0.02 * std::abs(factor - 1)
                               ? concat("gives ", std::round(factor * 1e4) / 1e4 + 0.0, " times")
                               : "does not give";
  accuse(Guilt::wrong_rule, concat("its backward rule ", verb, " the gradient of its forward pass"));
  return guilt_;
}

}  // namespace kiln::detail::gradients
