#include "pullbacks.h"

#include "kiln/kernel/require.h"
#include "kiln/ops/factory.h"
#include "src/trials/placement.h"

namespace kiln::detail::gradients {
namespace {

double largest_difference(std::span<const double> values, std::span<const double> others) {
  const WorstDifference worst(values, others, {});
  return worst.count == 0 ? 0 : std::abs(values[worst.index] - others[worst.index]);
}

}  // namespace

bool compare_output(Mismatches& found, Fault fault, const Part& output, std::span<const double> values,
                    std::span<const double> wanted, const Tolerance& tolerance, std::string_view what) {
  const WorstDifference worst(values, wanted, tolerance, fault != Fault::not_finite);
  if (worst.count == 0) return false;
  const Report::Entry entry = entry_at({}, {&output, worst.index}, values[worst.index], wanted[worst.index]);
  found.push_back(mismatch_of(fault, entry, what, worst.count));
  return true;
}

bool compare_gradients(Mismatches& found, Fault fault, const Part& variable, const Part* output, const Values& gradient,
                       const Values& wanted, const Tolerance& tolerance, std::string_view what) {
  const WorstDifference worst(variable.of(gradient), variable.of(wanted), tolerance, fault != Fault::not_finite);
  if (worst.count == 0) return false;
  const Report::Entry entry = entry_at({&variable, worst.index}, {output}, variable.of(gradient)[worst.index],
                                       variable.of(wanted)[worst.index]);
  found.push_back(mismatch_of(fault, entry, what, worst.count));
  return true;
}

Tolerance reordering_of(std::span<const double> values, DType dtype) {
  return {.atol = precision_of(dtype).reordering() * typical_size(values, 1)};
}

double cancellation_in(const Values& gradients, DType dtype) { return reordering_of(gradients, dtype).atol; }

std::vector<Pullbacks> sample_pullbacks(const Subject& subject, Dice& dice) {
  std::vector<Pullbacks> pullbacks(subject.outputs().size());
  for (size_t o = 0; o < pullbacks.size(); ++o) {
    const Precision precision = precision_of(*subject.outputs()[o].options.dtype);
    const size_t size = subject.outputs()[o].size();
    for (size_t k = 0; k < pullbacks[o].size(); ++k) {
      Values& upstream = pullbacks[o][k].upstream;
      for (size_t i = 0; i < size; ++i) upstream.push_back(precision.round(dice.weight()));
      // Each element is seen with both signs.
      for (size_t i = 0; k == 1 && i < size; ++i)
        upstream[i] = std::copysign(upstream[i], -pullbacks[o][0].upstream[i]);
    }
  }
  constexpr size_t each = std::tuple_size_v<Pullbacks>;
  std::vector<Values> gradients = subject.pull_back(subject.first_run(), pullbacks.size() * each, [&](size_t k) {
    return subject.upstream_for(k / each, pullbacks[k / each][k % each].upstream);
  });
  for (size_t k = 0; k < gradients.size(); ++k) pullbacks[k / each][k % each].gradient = std::move(gradients[k]);
  return pullbacks;
}

Mismatches compare_outputs(Fault fault, const Subject& subject, const Values& values,
                           const std::function<Tolerance(const Part&)>& tolerance, std::string_view what) {
  Mismatches found;
  for (const Part& output : subject.outputs())
    compare_output(found, fault, output, output.of(subject.output_values()), output.of(values), tolerance(output),
                   what);
  return found;
}

Mismatches check_outputs_finite(const Subject& subject) {
  return compare_outputs(
      Fault::not_finite, subject, subject.output_values(), [](const Part&) { return Tolerance(); },
      "the function gives {a}");
}

Mismatches check_gradients_finite(const Subject& subject, const std::vector<Pullbacks>& pullbacks) {
  Mismatches found;
  for (size_t o = 0; o < pullbacks.size(); ++o) {
    for (const Part& variable : subject.variables()) {
      for (const Pullback& pullback : pullbacks[o]) {
        if (compare_gradients(found, Fault::not_finite, variable, &subject.outputs()[o], pullback.gradient,
                              pullback.gradient, {}, "backward gives {a}"))
          break;
      }
    }
  }
  return found;
}

Repeats check_repeatable(const Subject& subject, const std::vector<Pullbacks>& pullbacks,
                         std::optional<double> nondet_tol) {
  const auto allowed = [&](std::span<const double> values) {
    return nondet_tol ? Tolerance{.atol = *nondet_tol} : reordering_of(values, subject.dtype());
  };
  const Subject::Run second = subject.run();
  const Values outputs = subject.values_of(second);
  Repeats repeats{.output_noise = largest_difference(outputs, subject.output_values()),
                  .gradient_noise = Values(subject.variables().size())};
  repeats.mismatches = compare_outputs(
      Fault::not_repeatable, subject, outputs, [&](const Part& output) { return allowed(output.of(outputs)); },
      "changes between runs: the function gives {a}, then {n}");
  for (const Subject::Run* run : {&second, &subject.first_run()}) {
    if (!repeats.mismatches.empty()) break;
    const std::vector<Values> gradients = subject.pull_back(
        *run, pullbacks.size(), [&](size_t o) { return subject.upstream_for(o, pullbacks[o][0].upstream); });
    for (size_t o = 0; o < pullbacks.size(); ++o) {
      for (size_t v = 0; v < subject.variables().size(); ++v) {
        const Part& variable = subject.variables()[v];
        const Values& first = pullbacks[o][0].gradient;
        const bool differs =
            compare_gradients(repeats.mismatches, Fault::not_repeatable, variable, &subject.outputs()[o], gradients[o],
                              first, allowed(variable.of(first)), "changes between runs: backward gives {n}, then {a}");
        const double noise = largest_difference(variable.of(gradients[o]), variable.of(first));
        if (!differs) repeats.gradient_noise[v] = std::max(repeats.gradient_noise[v], noise);
      }
    }
  }
  return repeats;
}

Mismatches check_upstream_layouts(const Subject& subject, const std::vector<Pullbacks>& pullbacks,
                                  const Tolerances& tolerances) {
  using checking::Placement;
  constexpr std::pair<Placement, const char*> layouts[] = {
      {Placement::expanded, "an upstream gradient with strides of 0, as `sum` makes it"},
      {Placement::strided, "a transposed upstream gradient with gaps"},
      {Placement::padded, "an upstream gradient with gaps between its rows, as `cat` makes it"}};
  Mismatches found;
  for (size_t o = 0; o < pullbacks.size(); ++o) {
    const Part& output = subject.outputs()[o];
    const auto gradient_for = [&](const Values& values, Placement placement) {
      TensorList upstream(pullbacks.size());
      upstream[o] = placed(tensor(values, output.shape, {output.options.dtype}), placement, output.options.device);
      return subject.pull_back(subject.first_run(), 1, [&](size_t) { return upstream; })[0];
    };
    const Values ones(output.size(), 1), of_ones = gradient_for(ones, Placement::plain);
    const size_t before = found.size();
    for (const auto& [placement, words] : layouts) {
      if (found.size() > before) break;
      const bool is_constant = placement == Placement::expanded;
      Values gradient;
      try {
        gradient = gradient_for(is_constant ? ones : pullbacks[o][0].upstream, placement);
      } catch (const BackwardError& error) {
        found.push_back(mismatch_of(Fault::upstream_layout, entry_at({}, {&output}, 0, 0), concat("for ", words), 1));
        found.back().message += concat(", backward failed: ", error.what());
        continue;
      }
      for (size_t v = 0; v < subject.variables().size(); ++v) {
        const Part& variable = subject.variables()[v];
        // Another layout may pick another kernel, which adds in another order.
        Tolerance tolerance = tolerances[v][o];
        const Precision precision = precision_of(subject.dtype());
        tolerance.atol += precision.atol * std::max(typical_size(variable.of(of_ones), 1), tolerance.scale);
        tolerance.atol += cancellation_in(is_constant ? of_ones : pullbacks[o][0].gradient, subject.dtype());
        compare_gradients(found, Fault::upstream_layout, variable, &output, gradient,
                          is_constant ? of_ones : pullbacks[o][0].gradient, tolerance,
                          concat("backward gives {a} for ", words, ", but {n} for a contiguous copy"));
      }
    }
  }
  return found;
}

Mismatches check_outputs_together(const Subject& subject, const std::vector<Pullbacks>& pullbacks,
                                  const Tolerances& tolerances) {
  if (pullbacks.size() < 2) return {};
  TensorList upstream;
  Values sum(subject.variable_values().size());
  for (size_t o = 0; o < pullbacks.size(); ++o) {
    upstream.push_back(subject.upstream_for(o, pullbacks[o][0].upstream)[o]);
    std::ranges::transform(sum, pullbacks[o][0].gradient, sum.begin(), std::plus());
  }
  const Values together = subject.pull_back(subject.first_run(), 1, [&](size_t) { return upstream; })[0];

  Mismatches found;
  for (size_t v = 0; v < subject.variables().size(); ++v) {
    const Part& variable = subject.variables()[v];
    Tolerance tolerance{.atol = cancellation_in(sum, subject.dtype())};
    for (size_t o = 0; o < pullbacks.size(); ++o)
      tolerance.atol += tolerances[v][o].at(typical_size(variable.of(pullbacks[o][0].gradient), 1));
    const bool differs = compare_gradients(found, Fault::wrong_gradient, variable, nullptr, together, sum, tolerance,
                                           "backward gives {a} for all outputs at once, but {n} for one at a time");
    const auto is_all_that_arrives = [&](const Pullbacks& one) {
      return WorstDifference(variable.of(together), variable.of(one[0].gradient), tolerance).count == 0;
    };
    if (differs && std::ranges::any_of(pullbacks, is_all_that_arrives))
      add_diagnosis(found.back(), Report::Diagnosis::overwritten, 1, 1);
  }
  return found;
}

}  // namespace kiln::detail::gradients
