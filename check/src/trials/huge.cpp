// No reference is needed past 2^31 elements. The given inputs are put at the far end of one long dimension, and where
// a short trial shows that their results do not depend on what comes before them, they must be the same there.
#include "kiln/kernel/require.h"
#include "kiln/ops/factory.h"
#include "trial_check.h"

namespace kiln::checking {
namespace {

constexpr int64_t few_copies = 7;

/// A trial in which the dimensions of one size are `copies` times as long.
class Stretched {
 public:
  Stretched(const Trial& trial, int64_t size, int64_t copies) : trial_(trial), size_(size), total_(size * copies) {}

  TensorList inputs_as_described() const {
    return mapped(trial_.values(), [&](const Tensor& input) { return stretched_start(input); });
  }

  /// The results at the far end. Only that end gets an upstream gradient.
  Outcome run() const {
    const ModuleState module(trial_.module);
    const ModuleState::Substitute substitute(module, module.copies());
    Sandbox sandbox(Poison::everywhere());
    Outcome outcome;
    const RandomState random = random_state();
    sandbox.watch([&] {
      TensorList inputs(trial_.inputs.size()), leaves;
      for (size_t i = 0; i < inputs.size(); ++i) {
        const Trial::Input& input = trial_.inputs[i];
        if (!input.values.defined()) continue;
        const Tensor given = input.values.to(input.device);
        inputs[i] = stretched_start(given).clone();
        end_of(inputs[i]).copy_(given);
        if (input.is_tracked && trial_.has_backward) leaves.push_back(inputs[i].requires_grad_());
      }
      const TensorList outputs = trial_.function(inputs);
      TensorList upstream(outputs.size());
      for (size_t i = 0; i < outputs.size(); ++i) {
        if (!outputs[i].defined()) continue;
        const Tensor end = end_of(outputs[i].detach());
        if (dim_in(outputs[i], total_) >= 0)
          add_result(outcome.effects, Role::output, i, name_in(trial_.output_names, "output", i), end.clone());
        if (leaves.empty() || !outputs[i].requires_grad()) continue;
        upstream[i] = zeros_like(outputs[i]);
        end_of(upstream[i]).copy_(upstream_for(trial_, i, end.shape(), end.dtype()));
      }
      if (std::ranges::none_of(upstream, &Tensor::defined)) return;
      const TensorList gradients = detail::gradients::pull(outputs, upstream, leaves, false);
      for (size_t i = 0, k = 0; i < inputs.size(); ++i) {
        if (trial_.inputs[i].is_tracked && gradients[k++].defined())
          add_result(outcome.effects, Role::gradient, i, trial_.inputs[i].name, end_of(gradients[k - 1]).clone());
      }
    });
    set_random_state(random);
    outcome.flaws = sandbox.inspect();
    return outcome;
  }

 private:
  static int dim_in(const Tensor& tensor, int64_t size) {
    const auto* const found = std::ranges::find(tensor.shape(), size);
    return found == tensor.shape().end() ? -1 : static_cast<int>(found - tensor.shape().begin());
  }

  /// A view that repeats the first entry all along the dimension.
  Tensor stretched_start(const Tensor& given) const {
    const int dim = dim_in(given, size_);
    if (dim < 0) return given;
    Shape shape = given.shape();
    shape[dim] = total_;
    return given.slice(dim, 0, 1).expand(shape);
  }

  Tensor end_of(const Tensor& tensor) const {
    const int dim = dim_in(tensor, total_);
    return dim < 0 ? tensor : tensor.slice(dim, total_ - size_);
  }

  const Trial& trial_;
  int64_t size_, total_;
};

/// The results for the given inputs that stretching this size leaves as they are.
Effects unmoved_results(const Trial& trial, int64_t size, const Tolerance& tolerance) {
  Effects results = Stretched(trial, size, 1).run().effects;
  const Effects stretched = Stretched(trial, size, few_copies).run().effects;
  std::erase_if(results, [&](const auto& entry) {
    return !stretched.contains(entry.first) || difference(stretched.at(entry.first), entry.second, tolerance);
  });
  return results;
}

}  // namespace

void check_huge(Findings& findings, Site site, const Trial& trial, const Tolerance& tolerance,
                const std::vector<int64_t>& fixed_sizes) {
  const TensorList inputs = trial.values();
  const auto count_of = [](const Tensor& input) { return input.defined() ? input.numel() : 0; };
  const Tensor largest = inputs.empty() ? Tensor() : std::ranges::max(inputs, {}, count_of);
  for (const int64_t size : count_of(largest) > 0 ? largest.shape() : Shape()) {
    const auto has_it_twice = [&](const Tensor& x) { return x.defined() && std::ranges::count(x.shape(), size) > 1; };
    if (std::ranges::count(fixed_sizes, size) > 0 || std::ranges::any_of(inputs, has_it_twice)) continue;
    Effects wanted;
    findings.error_from(site, [&] { wanted = unmoved_results(trial, size, tolerance); });
    if (wanted.empty()) continue;

    const Stretched huge(trial, size, (int64_t{1} << 31) / largest.numel() + 2);
    site.inputs = describe_sample(huge.inputs_as_described(), "stretched past 2^31 elements");
    Outcome outcome;
    if (const auto error = findings.error_from(site, [&] { outcome = huge.run(); }))
      return findings.skip(What::sample, concat(site.inputs, ": ", *error));
    ++findings.report.harder_samples;
    for (const Flaw& flaw : outcome.flaws) findings.add(site, flaw);
    for (const auto& [result, text] : differences(outcome.effects, wanted, tolerance)) {
      findings.add(site, {result->role == Role::gradient ? Fault::wrong_gradient : Fault::wrong_values,
                          concat("in the last ", size, " entries of the long dimension, ", text,
                                 "\nan offset or a count may have overflowed 32 bits"),
                          result->operand});
    }
    return;
  }
  findings.skip(What::sample,
                "more than 2^31 elements: that needs a dimension whose entries are computed apart, as a batch's are, "
                "and whose size no other dimension has");
}

}  // namespace kiln::checking
