#include "kiln/gradcheck.h"

#include "check.h"
#include "differences.h"
#include "kiln/kernel/require.h"
#include "kiln/ops/factory.h"
#include "src/check_scope.h"
#include "src/trials/effects.h"

namespace kiln {
namespace {

using detail::gradients::Problem;

Problem first_order(const char* caller, const GradcheckFunction& function, const TensorList& inputs,
                    const GradcheckOptions& options) {
  require_in(caller, static_cast<bool>(function), "the function is empty");
  const double eps = options.eps.value_or(1);
  require_in(caller, eps > 0 && std::isfinite(eps), "eps must be positive and finite, but is ", eps);
  for (const auto& [name, value] :
       {std::pair("atol", options.atol.value_or(0)), std::pair("rtol", options.rtol.value_or(0)),
        std::pair("nondet_tol", options.nondet_tol.value_or(0))})
    require_in(caller, value >= 0 && std::isfinite(value), name, " must be finite and not negative, but is ", value);
  require_in(caller, is_floating(options.precision.value_or(DType::f64)), "precision must be a floating dtype, but is ",
             options.precision.value_or(DType::f64));
  return {.function = function,
          .reference = options.reference,
          .module = options.module != nullptr ? options.module : function.module(),
          .inputs = inputs,
          .input_names = options.input_names,
          .output_names = options.output_names};
}

/// The gradients of the inputs and parameters, as a function of the inputs and then of an upstream gradient for each
/// output in `fed`.
GradcheckFunction gradient_of(const GradcheckFunction& function, const TensorList& parameters,
                              const std::vector<size_t>& fed, bool create_graph) {
  if (!function) return {};
  return [=](const TensorList& given) {
    TensorList sources(given.begin(), given.end() - std::ssize(fed));
    const TensorList outputs = function(sources);
    TensorList upstream(fed.empty() ? 0 : fed.back() + 1), leaves;
    for (size_t k = 0; k < fed.size(); ++k) upstream[fed[k]] = given[sources.size() + k];
    sources.insert(sources.end(), parameters.begin(), parameters.end());
    std::ranges::copy_if(sources, std::back_inserter(leaves), checking::needs_gradient);

    const TensorList grads = detail::gradients::pull(outputs, upstream, leaves, create_graph);
    auto next = grads.begin();
    for (Tensor& source : sources) source = checking::needs_gradient(source) ? *next++ : Tensor();
    return sources;
  };
}

// The differences are taken of the gradient as training computes it, without create_graph, for which a rule may have
// another path.
Problem second_order(const Problem& first, uint64_t seed) {
  Problem second{.order = 2, .module = first.module, .inputs = first.inputs, .input_names = first.input_names};
  std::vector<size_t> fed;
  detail::gradients::Dice dice(~seed);
  const detail::gradients::Subject subject(first, false);
  for (const detail::gradients::Part& output : subject.outputs()) {
    fed.push_back(output.place);
    second.inputs.push_back(tensor(dice.weights(output.size()), output.shape, output.options).requires_grad_());
    second.upstream_names.push_back("upstream of " + output.name);
  }
  for (size_t i = 0; i < first.inputs.size(); ++i)
    second.output_names.push_back("grad of " + checking::name_in(first.input_names, "input", i));
  TensorList parameters;
  if (first.module != nullptr) {
    for (const auto& [name, parameter] : first.module->named_parameters()) {
      parameters.push_back(parameter);
      second.output_names.push_back("grad of " + name);
    }
  }
  second.function = gradient_of(first.function, parameters, fed, true);
  second.unrecorded = gradient_of(first.function, parameters, fed, false);
  second.reference = gradient_of(first.reference, parameters, fed, false);
  return second;
}

}  // namespace

void GradcheckFunction::fail_input_count(size_t count) {
  fail("gradcheck: the function takes neither a TensorList nor ", count, count == 1 ? " tensor" : " tensors");
}

GradcheckReport gradcheck(const GradcheckFunction& function, const TensorList& inputs,
                          const GradcheckOptions& options) {
  const Problem problem = first_order("gradcheck", function, inputs, options);
  const detail::CheckScope scope(/*records_tape=*/true);
  return check_and_blame(problem, options);
}

GradcheckReport gradgradcheck(const GradcheckFunction& function, const TensorList& inputs,
                              const GradcheckOptions& options) {
  const Problem first = first_order("gradgradcheck", function, inputs, options);
  const detail::CheckScope scope(/*records_tape=*/true);
  const Problem second = second_order(first, options.seed);
  scope.rewind();
  return check_and_blame(second, options);
}

}  // namespace kiln
