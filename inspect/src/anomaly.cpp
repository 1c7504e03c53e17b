#include "kiln/anomaly.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <optional>

#include "kiln/detail/dispatch.h"
#include "kiln/detail/expands_to.h"
#include "kiln/detail/observer.h"
#include "kiln/detail/tensor_access.h"
#include "kiln/detail/trace.h"
#include "kiln/detail/unravel_index.h"
#include "kiln/kernel.h"

namespace kiln {
namespace {

using detail::concat;
using detail::expands_to;
using detail::unravel_index;

bool is_special(double value) { return !std::isfinite(value); }

/// On the tensor's own device: x - x is 0 for a finite x, and NaN for any other.
bool holds_special(const Tensor& tensor) {
  return tensor.defined() && is_floating(tensor.dtype()) && tensor.numel() > 0 &&
         sum(tensor - tensor).item<double>() != 0;
}

std::string show(double value) { return std::isnan(value) ? "NaN" : concat(value); }

/// Whether the op makes its values from nothing, in a tensor whose old contents may never have been written.
bool only_generates(const Op& op) {
  return std::ranges::any_of(std::array{"arange", "rand", "randn", "randint", "randperm"},
                             [&](const char* name) { return op.name() == name; });
}

/// The inputs as the kernel will read them: those that it is about to overwrite are copied.
TensorList inputs_before(const Call& call) {
  if (only_generates(call.op())) return {};
  TensorList inputs = call.inputs();
  for (size_t i = 0; i < inputs.size(); ++i) {
    if (!inputs[i].defined()) continue;
    const auto shares = [&](const Tensor& out) { return &detail::storage_of(out) == &detail::storage_of(inputs[i]); };
    if (call.writes(i) || std::ranges::any_of(call.outputs(), shares)) inputs[i] = inputs[i].clone();
  }
  return inputs;
}

/// Operand `i` of an elementwise op, where that is a number and not a tensor.
std::optional<double> number_operand(const Call& call, size_t i) {
  if (i >= std::size(Numbers{}.values)) return {};
  try {
    return call.attrs<Numbers>().values[i].as<double>();
  } catch (const Error&) {  // an op with attributes of its own, and an optional input
    return {};
  }
}

/// What went into each element of one result: for an elementwise op the operands at its place, else all inputs.
class Sources {
 public:
  Sources(const Call& call, const TensorList& inputs, const Shape& result) {
    const auto fits = [&](const Tensor& input) { return !input.defined() || expands_to(input.shape(), result); };
    if (call.op().record().elementwise && std::ranges::all_of(inputs, fits)) {
      read_operands(call, inputs, result);
    } else {
      find_special(inputs);
    }
  }

  bool are_finite(size_t place) const {
    const auto special_here = [&](const std::vector<double>& values) { return is_special(at(values, place)); };
    return special_.empty() && std::ranges::none_of(operands_, special_here);
  }

  std::string describe(size_t place) const {
    std::string text = concat("Its inputs ", operands_.empty() ? "" : "there ", "were ",
                              are_finite(place) ? "finite" : "not finite", special_);
    for (size_t i = 0; i < operands_.size(); ++i) text += concat(i == 0 ? ": " : ", ", show(at(operands_[i], place)));
    return text;
  }

 private:
  static double at(const std::vector<double>& values, size_t place) { return values[values.size() == 1 ? 0 : place]; }

  void read_operands(const Call& call, const TensorList& inputs, const Shape& result) {
    for (size_t i = 0; i < inputs.size(); ++i) {
      if (inputs[i].defined()) {
        operands_.push_back(inputs[i].expand(result).to_vector<double>());
      } else if (const std::optional<double> number = number_operand(call, i)) {
        operands_.push_back({*number});
      }
    }
  }

  // A NaN says more than an infinity, which may be a mask's.
  void find_special(const TensorList& inputs) {
    for (size_t i = 0; i < inputs.size(); ++i) {
      if (!holds_special(inputs[i])) continue;
      const std::vector<double> values = inputs[i].to_vector<double>();
      auto found = std::ranges::find_if(values, [](double value) { return std::isnan(value); });
      const bool is_nan = found != values.end();
      if (!is_nan) found = std::ranges::find_if(values, is_special);
      if (found == values.end() || (!is_nan && !special_.empty())) continue;
      special_ = concat(": input ", i, ", ", inputs[i].dtype(), ' ', inputs[i].shape(), ", held ", show(*found), " at ",
                        unravel_index(found - values.begin(), inputs[i].shape()));
      if (is_nan) return;
    }
  }

  std::vector<std::vector<double>> operands_;  // a value for each place, or one for all
  std::string special_;                        // where an input was not finite, in words
};

std::string describe_phase(const Anomaly& anomaly) {
  if (!anomaly.backward_of.empty()) return ", in the backward rule of " + anomaly.backward_of;
  if (anomaly.phase == Phase::backward) return ", in a gradient hook or a sum of gradients";
  return anomaly.phase == Phase::update ? ", in an optimizer's step" : "";
}

class Checker final : public detail::LaunchObserver {
 public:
  explicit Checker(const AnomalyOptions& options) : LaunchObserver(Interest::values), options_(options) {}

  void observe(const detail::Launch& launch, const std::function<void()>& run) override {
    const Call& call = launch.call;
    if (call.op().name() == "fill" || !is_innermost()) return run();
    const NoGrad no_grad;
    const TensorList inputs = inputs_before(call);
    run();
    for (size_t i = 0; i < call.outputs().size(); ++i) check(launch, inputs, false, i);
    for (size_t i = 0; i < call.inputs().size(); ++i) {
      if (call.writes(i)) check(launch, inputs, true, i);
    }
  }

 private:
  bool is_innermost() const {
    for (const LaunchObserver* later = next(); later != nullptr; later = later->next()) {
      if (dynamic_cast<const Checker*>(later) != nullptr) return false;
    }
    return true;
  }

  /// Only a result that is not all finite is brought to the host.
  void check(const detail::Launch& launch, const TensorList& inputs, bool in_place, size_t which) const {
    const Call& call = launch.call;
    const Tensor& result = in_place ? call.input(which) : call.output(which);
    if (!holds_special(result)) return;
    const std::vector<double> values = result.to_vector<double>();
    const Sources sources(call, inputs, result.shape());
    const bool only_copies = call.op().name() == "copy" || call.op().name() == "transfer";
    for (size_t place = 0; place < values.size(); ++place) {
      const double value = values[place];
      if (!is_special(value) || (std::isinf(value) && !options_.infinities)) continue;
      const bool from_finite = sources.are_finite(place);
      if (!from_finite && (std::isinf(value) || only_copies)) continue;

      const detail::Origin& origin = launch.origin;
      const Anomaly anomaly{.op = call.op().name(),
                            .module = origin.module,
                            .phase = origin.phase,
                            .backward_of = origin.backward_of != nullptr ? origin.backward_of->name() : "",
                            .in_place = in_place,
                            .tensor = which,
                            .index = unravel_index(static_cast<int64_t>(place), result.shape()),
                            .value = value,
                            .inputs_were_finite = from_finite};
      const detail::ErrorScope module(origin.module);
      const std::string message =
          concat("wrote ", show(value), " at ", anomaly.index, " of ", in_place ? "input " : "output ", which, ", ",
                 result.dtype(), ' ', result.shape(), " on ", result.device(), describe_phase(anomaly), ". ",
                 sources.describe(place));
      throw AnomalyError(detail::in_context(anomaly.op, message), anomaly);
    }
  }

  AnomalyOptions options_;
};

}  // namespace

AnomalyMode::AnomalyMode(const AnomalyOptions& options) {
  detail::forbid_in_trace("AnomalyMode");
  observer_ = std::make_unique<Checker>(options);
}

AnomalyMode::~AnomalyMode() = default;

}  // namespace kiln
