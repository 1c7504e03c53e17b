// A functor's derivative is exact and cheap, so it can try many more points than differences can, and so the branches
// that the samples miss. The points are random, since at a kink a rule may choose any slope.
#include <algorithm>
#include <cmath>
#include <random>

#include "checker.h"
#include "kiln/autograd.h"
#include "kiln/detail/derived_gradient.h"
#include "kiln/kernel/require.h"
#include "kiln/ops.h"

namespace kiln::checking {
namespace {

/// The first half lie in the sample's range. The others have either sign, and sizes from 0.01 to 100.
constexpr int64_t derived_points = 1024;

/// With `moves`, new values. Otherwise those of the sample, in a random order.
Tensor points_from(const Tensor& sample, bool moves, std::mt19937_64& engine) {
  const auto uniform = [&] { return std::ldexp(static_cast<double>(engine() >> 11), -53); };
  std::vector<double> given = sample.to_vector<double>(), points(derived_points);
  const auto [low, high] = std::ranges::minmax(given);
  for (int64_t i = 0; i < derived_points; ++i) {
    const double share = uniform(), sign = uniform() < 0.5 ? -1 : 1;
    points[i] = !moves                   ? given[engine() % given.size()]
                : i < derived_points / 2 ? low + share * (high - low + 1e-3)
                                         : sign * std::pow(10, 4 * share - 2);
  }
  return tensor(points).to(sample.dtype()).requires_grad_(moves);
}

std::string operands_at(const Sample& call, int64_t point) {
  std::string text;
  for (size_t i = 0; i < call.inputs.size(); ++i) {
    const Tensor& input = call.inputs[i];
    const double value =
        input.defined() ? input[point].item<double>() : call.attrs.as<Numbers>().values[i].as<double>();
    text += concat(i == 0 ? "(" : ", ", value);
  }
  return text + ')';
}

std::optional<std::string> compare_slopes(const Sample& call, size_t operand, const Tensor& of_rule,
                                          const Tensor& derived, double tolerance) {
  const Tensor is_known = isfinite(derived), size = where(is_known, abs(derived), 0);
  const double typical = sort(size).values[derived_points * 3 / 4].item<double>();
  const Tensor is_wrong =
      is_known & logical_not(abs(of_rule - derived) <= tolerance * (size + std::min(typical, 1.0)) + 1e-12);
  const auto count = sum(is_wrong).item<int64_t>();
  if (count == 0) return {};
  const auto first = nonzero(is_wrong)[0].item<int64_t>();
  return concat("for the operands ", operands_at(call, first), ", the rule gives ", of_rule[first].item<double>(),
                " as the derivative by input ", operand, ", but the functor's own is ", derived[first].item<double>(),
                " (", count, " of ", derived_points, " points differ",
                first < derived_points / 2 ? "" : ", all outside the sample's range",
                ")\nleave `backward` out to use the derived gradient");
}

std::optional<std::string> difference_from_derived(const Op& op, const Sample& sample, double tolerance_scale) {
  const auto is_empty = [](const Tensor& x) { return x.defined() && x.numel() == 0; };
  if (detail::functor_of(op) == nullptr || std::ranges::any_of(sample.inputs, is_empty)) return {};
  const GradMode recording(true);
  std::mt19937_64 engine(sample.inputs.size());
  Sample call = sample;
  for (int i = 0; i < std::ssize(call.inputs); ++i) {
    Tensor& input = call.inputs[i];
    const bool is_constant = std::ranges::count(op.record().constant_inputs, i) > 0;
    if (input.defined()) input = points_from(input, input.dtype() == DType::f64 && !is_constant, engine);
  }
  const Tensor upstream = points_from(tensor<double>({0.5, 1.5}), true, engine).detach();
  for (size_t i = 0; i < call.inputs.size(); ++i) {
    if (!needs_gradient(call.inputs[i])) continue;
    Tensor output, derived;
    try {
      output = op(call.inputs, call.attrs);
      derived = detail::derived_gradient(op, i, call, upstream).detach() / upstream;
    } catch (const Error& /*error*/) {  // the op takes no vectors, or its functor is too hard: differences remain
      return {};
    }
    const Tensor given = grad(output, {call.inputs[i]}, {.grad_outputs = {upstream}, .allow_unused = true})[0];
    const Tensor of_rule = given.defined() ? given / upstream : zeros_like(upstream);
    derived = where(isfinite(output), derived, NAN);
    if (auto text = compare_slopes(call, i, of_rule, derived, 1e-6 * tolerance_scale)) return text;
  }
  return {};
}

}  // namespace

void check_against_derived(Checker& checker, const OpSample& sample) {
  const auto is_of_memory = [](const CheckOpReport::Finding& finding) {
    return finding.fault == Fault::writes_outside;
  };
  if (std::ranges::any_of(checker.report.findings, is_of_memory)) return;  // this check has no guards round its tensors
  const Site site{.sample = sample.index};
  checker.error_from(site, [&] {  // a rule that throws has been reported
    if (const auto text = difference_from_derived(checker.op, sample.sample, checker.options.tolerance_scale))
      checker.add(site, {Fault::wrong_gradient, *text});
  });
}

}  // namespace kiln::checking
