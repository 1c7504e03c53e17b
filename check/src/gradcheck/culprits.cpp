#include <algorithm>
#include <cmath>
#include <deque>

#include "check.h"
#include "kiln/grad_mode.h"
#include "kiln/kernel/require.h"
#include "kiln/ops.h"
#include "module_state.h"
#include "precision.h"
#include "suspect.h"

namespace kiln::detail::gradients {
namespace {

using Culprit = Report::Culprit;

constexpr int walked_directions = 6;
constexpr size_t most_culprits_in_notes = 4;

/// Whether two runs made the same calls, as they need not where the function branches on values.
bool are_alike(const std::vector<TapedCall>& a, const std::vector<TapedCall>& b) {
  const auto same_shape = [](const Tensor& x, const Tensor& y) {
    return x.defined() == y.defined() && (!x.defined() || x.shape() == y.shape());
  };
  return std::ranges::equal(a, b, [&](const TapedCall& x, const TapedCall& y) {
    return &x.entry->op() == &y.entry->op() && std::ranges::equal(x.inputs, y.inputs, same_shape) &&
           std::ranges::equal(x.outputs, y.outputs, same_shape);
  });
}

std::string parent_of(const std::string& path) {
  const size_t dot = path.rfind('.');
  return dot == std::string::npos ? "" : path.substr(0, dot);
}

class TapeWalk {
 public:
  TapeWalk(const GradcheckFunction& function, const TensorList& inputs, const nn::Module* module, RandomState random)
      : function_(function), module_(module), random_(random), given_(inputs), input_count_(std::ssize(inputs)) {
    given_.insert(given_.end(), module_.tensors().begin(), module_.tensors().end());
  }

  /// Adds to the calls with the surest kind of guilt so far, each op once for each module.
  void search(bool in_f64, bool seeks_not_finite) {
    std::deque<Suspect> suspects;
    calls_ = run(in_f64, 0, 0, [&](const std::vector<TapedCall>& calls) {
      const NoGrad no_grad;
      for (const TapedCall& call : calls) suspects.emplace_back(call, seeks_not_finite);
    });
    const double step = std::pow(precision_of(coarsest_dtype()).roundoff(), 0.4);
    for (int direction = 0; direction < walked_directions; ++direction) {
      const std::vector<TapedCall> after = run(in_f64, direction, step), before = run(in_f64, direction, -step);
      if (!are_alike(calls_, after) || !are_alike(calls_, before)) continue;
      for (size_t i = 0; i < suspects.size(); ++i) suspects[i].compare(after[i], before[i]);
    }
    for (size_t i = 0; i < suspects.size(); ++i) {
      const Guilt guilt = suspects[i].verdict();
      if (guilt == Guilt::none || guilt > surest_) continue;
      if (std::exchange(surest_, guilt) != guilt) found_.clear();
      Culprit culprit = culprit_at(i, guilt, suspects[i].reason());
      const auto is_same = [&](const Culprit& other) {
        return other.op == culprit.op && other.module == culprit.module;
      };
      if (std::ranges::none_of(found_, is_same)) found_.push_back(std::move(culprit));
    }
  }

  const std::vector<Culprit>& culprits() const { return found_; }
  Guilt surest() const { return surest_; }

  bool is_one_op() const {
    return std::ranges::count_if(calls_, &TapedCall::matters) == 1 &&
           std::ranges::find_if(calls_, &TapedCall::matters)->entry->module().empty();
  }

 private:
  /// Runs the function on copies, each element of which is moved by up to `step` times its size. `inspect` may run the
  /// rules, for which the module must still hold those copies.
  std::vector<TapedCall> run(bool in_f64, int direction, double step,
                             const std::function<void(const std::vector<TapedCall>&)>& inspect = {}) const {
    manual_seed(direction);
    TensorList tensors = given_;
    for (Tensor& tensor : tensors) {
      if (!tensor.defined()) continue;
      const Tensor values = in_f64 ? checking::floats_as(tensor.detach(), DType::f64) : tensor.detach();
      const bool is_variable = tensor.requires_grad();
      tensor = empty_like(values).copy_(values);
      if (!is_variable) continue;
      const Tensor size = where(values == 0, 0.1, abs(finite_part(values)));
      tensor += size * (rand(size.shape(), size.options()) * 2 - 1) * step;
    }
    const TensorList inputs(tensors.begin(), tensors.begin() + input_count_);
    for (size_t i = 0; i < inputs.size(); ++i) {
      if (checking::needs_gradient(given_[i])) inputs[i].requires_grad_();
    }
    const ModuleState::Substitute substitute(module_, std::span(tensors).subspan(input_count_));
    set_random_state(random_);
    std::vector<TapedCall> calls = taped_run([&] { return function_(inputs); });
    if (inspect != nullptr) inspect(calls);
    return calls;
  }

  DType coarsest_dtype() const {
    DType coarsest = DType::f64;
    for (const TapedCall& call : calls_) {
      for (const Tensor& output : call.outputs) coarsest = coarser(coarsest, output.dtype());
    }
    return coarsest;
  }

  /// The module that is known to have made a call, or else the one whose parameter it takes.
  std::optional<std::string> module_of(const TapedCall& call) const {
    if (call.knows_module) return call.entry->module();
    for (const auto& [name, parameter] : module_.parameters()) {
      for (const Edge& edge : call.entry->edges()) {
        if (edge.leaf.is_same(parameter)) return parent_of(name);
      }
    }
    return {};
  }

  /// The dotted name of a call's module, and the same in words. Where it is not known, the smallest module that holds
  /// those of the calls on both sides stands for it.
  std::pair<std::string, std::string> place_of_call(size_t index) const {
    if (const auto module = module_of(calls_[index])) return {*module, module->empty() ? "" : " in " + *module};
    std::string before, after;
    for (size_t i = index; i-- > 0 && before.empty();) before = module_of(calls_[i]).value_or("");
    for (size_t i = index; ++i < calls_.size() && after.empty();) after = module_of(calls_[i]).value_or("");
    if (before.empty()) return {"", after.empty() ? "" : " before " + after};
    if (after.empty()) return {"", " after " + before};
    std::string common = before;
    while (!common.empty() && !(after + '.').starts_with(common + '.')) common = parent_of(common);
    const std::string in = common.empty() ? "" : " in " + common;
    return {common, before == after ? in : concat(in, " between ", before, " and ", after)};
  }

  Culprit culprit_at(size_t index, Guilt guilt, const std::string& reason) const {
    const TapedCall& call = calls_[index];
    const auto [module, place] = place_of_call(index);
    const std::string& op = call.entry->op().name();
    if (call.in_rule_of == nullptr) return {op, module, concat(op, place, ": ", reason)};
    const std::string& caller = call.in_rule_of->name();
    return {guilt == Guilt::untracked_input ? caller : op, module,
            concat(op, ", which the backward rule of ", caller, place, " calls: ", reason)};
  }

  const GradcheckFunction& function_;
  ModuleState module_;
  RandomState random_;
  TensorList given_;  // the inputs, then the module's tensors
  std::ptrdiff_t input_count_;
  std::vector<TapedCall> calls_;  // at the given point
  std::vector<Culprit> found_;
  Guilt surest_ = Guilt::none;
};

}  // namespace

Report check_and_blame(const Problem& problem, const GradcheckOptions& options) {
  const RandomState random = random_state();
  Report report = check(problem, options);
  if (report.mismatches.empty()) return report;
  const bool seeks_not_finite =
      std::ranges::count(report.mismatches, Report::Fault::not_finite, &Report::Mismatch::fault) > 0;
  TapeWalk walk(problem.function, problem.inputs, problem.module, random);
  // f64 shows the smallest errors, but a function may refuse it, or have a kernel that is wrong only in its own dtype.
  for (const bool in_f64 : {true, false}) {
    if (walk.surest() < Guilt::untracked_input || (!in_f64 && report.dtype == DType::f64)) break;
    try {
      walk.search(in_f64, seeks_not_finite);
    } catch (const std::exception& error) {  // what the check has found must still reach the caller
      if (!in_f64 || report.dtype == DType::f64)
        report.notes.push_back(concat("no op could be blamed: ", error.what()));
    }
  }
  report.culprits = walk.culprits();
  const size_t count = walk.is_one_op() ? 0 : report.culprits.size(), shown = std::min(count, most_culprits_in_notes);
  std::vector<std::string> lines(shown);
  for (size_t i = 0; i < shown; ++i) lines[i] = "to blame: " + report.culprits[i].message;
  if (count > shown) lines.push_back(concat("and ", count - shown, " more, which the report's `culprits` lists"));
  report.notes.insert(report.notes.begin(), lines.begin(), lines.end());
  return report;
}

}  // namespace kiln::detail::gradients
