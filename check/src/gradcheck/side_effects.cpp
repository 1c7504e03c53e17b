#include "kiln/ops/factory.h"
#include "pullbacks.h"
#include "src/trials/sandbox.h"

namespace kiln::detail::gradients {
namespace {

/// For every output, and the same each time.
TensorList random_upstream(const Subject& subject) {
  Dice dice(0);
  TensorList upstream;
  for (const Part& output : subject.outputs())
    upstream.push_back(tensor(dice.weights(output.size()), output.shape, output.options));
  return upstream;
}

}  // namespace

Mismatches check_operands_unchanged(Subject& subject) {
  Mismatches found;
  const auto compare_inputs = [&](const Values& after, const Values& before, std::string_view what) {
    for (const Part& variable : subject.variables()) {
      if (!subject.is_parameter(variable))
        compare_gradients(found, Fault::modified_input, variable, nullptr, after, before, {}, what);
    }
  };
  const Subject::Run& run = subject.first_run();
  const Values inputs = subject.variables_of(run);
  const Values& outputs = subject.output_values();
  compare_inputs(inputs, subject.variable_values(), "the function overwrote this input: it was {n}, and is {a}");

  const size_t found_in_forward = found.size();
  const TensorList upstream = random_upstream(subject), untouched = random_upstream(subject);
  subject.pull_back_once(run, upstream);
  compare_inputs(subject.variables_of(run), inputs, "backward overwrote this input: it was {n}, and is {a}");
  const Values outputs_after = subject.values_of(run);
  for (size_t o = 0; o < upstream.size(); ++o) {
    const Part& output = subject.outputs()[o];
    compare_output(found, Fault::modified_input, output, output.of(outputs_after), output.of(outputs), {},
                   "backward overwrote this output: it was {n}, and is {a}");
    compare_output(found, Fault::modified_input, output, upstream[o].to_vector<double>(),
                   untouched[o].to_vector<double>(), {},
                   "backward overwrote its upstream gradient, which other rules may share: it was {n}, and is {a}");
  }
  if (found.size() > found_in_forward) subject.use_tapes_once();
  return found;
}

Mismatches check_initialized(const Subject& subject) {
  struct Results {
    Values outputs, gradient;
  };
  const auto results_with = [&](const checking::Poison& poison) {
    Results results;
    checking::Sandbox(poison).watch([&] {
      const Subject::Run run = subject.run();
      results = {subject.values_of(run), subject.pull_back_once(run, random_upstream(subject))};
    });
    return results;
  };
  const Results clean = results_with({}), again = results_with({});
  const Results poisoned = results_with(checking::Poison::everywhere());
  Mismatches found;
  const auto blame = [&](const Part& part, bool is_output) {
    const auto of = [&](const Results& results) { return part.of(is_output ? results.outputs : results.gradient); };
    const Tolerance noise = reordering_of(of(clean), subject.dtype());
    const WorstDifference worst(of(poisoned), of(clean), noise);
    if (worst.count == 0 || WorstDifference(of(again), of(clean), noise).count > 0) return;
    const Place place{&part, worst.index};
    const Report::Entry entry = entry_at(is_output ? Place() : place, is_output ? place : Place(),
                                         of(poisoned)[worst.index], of(clean)[worst.index]);
    found.push_back(mismatch_of(Fault::reads_uninitialized, entry,
                                "it is {n} where new memory holds zeros, but {a} where that holds NaN", worst.count));
    found.back().message +=
        "\na buffer is not cleared before it is added to, or is written only in part, or a kernel "
        "reads past one. `check_function` tells which";
  };
  for (const Part& output : subject.outputs()) blame(output, true);
  for (const Part& variable : subject.variables()) blame(variable, false);
  return found;
}

}  // namespace kiln::detail::gradients
