#include "trial.h"

#include "kiln/kernel/require.h"
#include "kiln/ops/factory.h"

namespace kiln::checking {
namespace {

/// One run, from placing the inputs to fetching the gradients.
class TrialRun {
 public:
  TrialRun(const Trial& trial, const Setup& setup)
      : trial_(trial), setup_(setup), sandbox_(setup.poison), module_(trial.module) {}
  ~TrialRun() { set_random_state(random_); }
  TrialRun(const TrialRun&) = delete;
  TrialRun& operator=(const TrialRun&) = delete;

  Outcome finish() {
    const ModuleState::Substitute substitute(module_, module_.copies(trial_.module_dtype));
    forward();
    if (trial_.has_backward) backward();
    const std::vector<Flaw> damage = sandbox_.inspect();
    outcome_.flaws.insert(outcome_.flaws.begin(), damage.begin(), damage.end());
    outcome_.buffers = sandbox_.labels();
    return std::move(outcome_);
  }

 private:
  Tensor nudged(const Tensor& values) {
    if (setup_.nudge == 0 || !is_floating(values.dtype())) return values;
    std::vector<double> moved = values.to_vector<double>();
    for (double& value : moved) value *= 1 + setup_.nudge * dice_.weight() / 1.5;
    return empty_like(values).copy_(tensor(moved, values.shape()));
  }

  void forward() {
    for (const Trial::Input& input : trial_.inputs) {
      const Placement placement = setup_.arrangement.of(inputs_.size());
      Tensor& copy = inputs_.emplace_back();
      if (!input.values.defined()) continue;
      copy = sandbox_.place(nudged(input.values), placement, input.device, input.name, input.is_writable);
      if (input.is_tracked && trial_.has_backward) copy.requires_grad_();
    }
    sandbox_.watch([&] { outputs_ = trial_.function(inputs_); });
    for (size_t i = 0; i < outputs_.size(); ++i) add(Role::output, i, output_name(i), outputs_[i]);
    for (size_t i = 0; i < inputs_.size(); ++i) {
      if (trial_.inputs[i].is_writable) add(Role::written_input, i, trial_.inputs[i].name, inputs_[i]);
    }
  }

  void backward() {
    const auto is_tracked = [&](size_t i) { return i < outputs_.size() && needs_gradient(outputs_[i]); };
    if (!std::ranges::all_of(trial_.fed, is_tracked)) return;
    outcome_.fed = trial_.fed;
    for (size_t i = 0; trial_.fed.empty() && i < outputs_.size(); ++i) {
      if (is_tracked(i)) outcome_.fed.push_back(i);
    }
    if (outcome_.fed.empty()) return;

    sandbox_.begin_backward();
    TensorList upstream(outputs_.size());
    for (const size_t i : outcome_.fed) {
      Tensor values = nudged(upstream_for(trial_, i, outputs_[i].shape(), outputs_[i].dtype()));
      if (setup_.has_constant_upstream) values = repeated(values);
      upstream[i] =
          sandbox_.place(values, setup_.upstream, outputs_[i].device(), "the upstream gradient of " + output_name(i));
    }
    try {
      add_gradients(upstream);
    } catch (const detail::gradients::BackwardError& error) {
      outcome_.flaws.push_back({Fault::wrong_gradient, concat("backward failed: ", error.what()), {}, true});
    }
    for (const auto& [key, before] : outcome_.effects) {
      if (before.role != Role::output) continue;
      if (const auto change = change_between(before, {{}, fetched(outputs_[key.second])}, Sameness::bits)) {
        const std::string message = concat(before.operand, " changed in backward: its element ", change->text);
        outcome_.flaws.push_back({Fault::modified_input, message, before.operand, true});
      }
    }
  }

  void add_gradients(const TensorList& upstream) {
    std::vector<nn::NamedTensor> sources;
    sources.reserve(inputs_.size() + module_.parameters().size());
    for (size_t i = 0; i < inputs_.size(); ++i) sources.push_back({trial_.inputs[i].name, inputs_[i]});
    sources.insert(sources.end(), module_.parameters().begin(), module_.parameters().end());
    std::vector<size_t> numbers;
    TensorList leaves, gradients;
    for (size_t i = 0; i < sources.size(); ++i) {
      if (!needs_gradient(sources[i].tensor)) continue;
      numbers.push_back(i);
      leaves.push_back(sources[i].tensor);
    }
    sandbox_.watch([&] { gradients = detail::gradients::pull(outputs_, upstream, leaves, false); });
    for (size_t k = 0; k < leaves.size(); ++k) {
      add(Role::gradient, numbers[k], sources[numbers[k]].name,
          gradients[k].defined() ? gradients[k] : zeros(leaves[k].shape(), {leaves[k].dtype()}));
    }
  }

  void add(Role role, size_t index, const std::string& operand, const Tensor& result) {
    add_result(outcome_.effects, role, index, operand, result);
    if (result.defined()) sandbox_.set_name(result, outcome_.effects.at({role, index}).title());
  }

  std::string output_name(size_t i) const { return name_in(trial_.output_names, "output", i); }

  const Trial& trial_;
  const Setup& setup_;
  RandomState random_ = random_state();
  Dice dice_{setup_.nudge_seed};
  Sandbox sandbox_;
  ModuleState module_;
  TensorList inputs_, outputs_;
  Outcome outcome_;
};

}  // namespace

TensorList Trial::values() const {
  TensorList list;
  for (const Input& input : inputs) list.push_back(input.values);
  return list;
}

Trial Trial::with(const TensorList& values) const {
  Trial copy = *this;
  for (size_t i = 0; i < inputs.size(); ++i) copy.inputs[i].values = values[i];
  return copy;
}

Trial Trial::in(DType dtype) const {
  Trial copy = *this;
  copy.module_dtype = dtype;
  for (Input& input : copy.inputs) input.values = floats_as(input.values, dtype);
  return copy;
}

Tensor upstream_for(const Trial& trial, size_t output, const Shape& shape, DType dtype) {
  return tensor(Dice(~trial.seed + output).weights(shape.numel()), shape, {DType::bf16}).to(dtype);
}

Outcome run(const Trial& trial, const Setup& setup) { return TrialRun(trial, setup).finish(); }

}  // namespace kiln::checking
