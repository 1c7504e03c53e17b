#include "trial_check.h"

#include <cmath>
#include <iterator>

#include "kiln/kernel/require.h"

namespace kiln::checking {
namespace {

/// Of a trial's inputs, so many are laid out differently one at a time.
constexpr int most_single_inputs = 4;
constexpr int nudge_pairs = 4;
/// Past this many input elements, random projections stand in for the whole Jacobian.
constexpr int64_t most_elements_in_full = 512;

/// Adds to each element's slack twice as much as it moved.
void allow_for_moves(Effects& wanted, const Effects& moved) {
  for (auto& [key, result] : wanted) {
    if (!moved.contains(key) || moved.at(key).values.size() != result.values.size()) continue;
    const std::vector<double>& others = moved.at(key).values;
    for (size_t i = 0; i < others.size(); ++i) {
      const double value = result.values[i], move = std::abs(others[i] - value);
      if (others[i] == value || (std::isnan(value) && std::isnan(others[i]))) continue;
      result.slack[i] = std::isnan(move) ? INFINITY : std::max(result.slack[i], 2 * move);
    }
  }
}

/// Such an error is clear, and no wrong result.
bool says_it_has_no_second_derivative(const GradcheckReport::Mismatch& mismatch) {
  const auto mentions = [&](const char* words) { return mismatch.message.find(words) != std::string::npos; };
  return mismatch.fault == GradcheckReport::Fault::backward_threw &&
         (mentions("has no backward rule") || mentions("ignores its gradient"));
}

}  // namespace

TrialCheck::TrialCheck(Findings& findings, Site site, const Trial& trial, const Standards& standards)
    : findings_(findings), site_(std::move(site)), trial_(trial), standards_(standards), plain_(examine(trial)) {
  ++findings_.report.cases;
  trial_.fed = plain_.fed;
  for (const Flaw& flaw : plain_.flaws) add(flaw);
  if (!plain_.noise) return;
  if (standards_.is_deterministic) {
    add(*plain_.noise);
  } else if (findings_.report.notes.empty()) {
    findings_.report.notes.push_back(concat(plain_.noise->message, '\n', site_.inputs));
  }
}

bool TrialCheck::has_gradients() const {
  return !plain_.effects.empty() && plain_.effects.rbegin()->second.role == Role::gradient;
}

void TrialCheck::add(const Flaw& flaw) {
  is_sound_ = false;
  if (flaw.is_in_backward || !standards_.is_backward_only) findings_.add(site_, flaw);
}

// No kernel can do better than the exact result for inputs that are off by a few roundings. So where terms cancel, or
// a value is near a kink or a tie, the slack grows by as much as such inputs move the result.
std::vector<Difference> TrialCheck::compare(const Effects& actual, Effects wanted, const Trial& source,
                                            const Setup& setup, DType wanted_dtype) const {
  Tolerance tolerance = standards_.tolerance;
  tolerance.dtype = coarser(tolerance.dtype, wanted_dtype);
  std::erase_if(wanted,
                [&](const auto& entry) { return standards_.is_backward_only && entry.second.role != Role::gradient; });
  std::vector<Difference> found = differences(actual, wanted, tolerance);
  if (found.empty() || !tolerance.is_adaptive) return found;
  add_slack(wanted, source, setup, tolerance);
  return differences(actual, wanted, tolerance);
}

void TrialCheck::add_slack(Effects& effects, const Trial& source, Setup setup, const Tolerance& tolerance) const {
  const uint64_t first_seed = trial_.seed + setup.nudge_seed;
  for (int k = 0; k < 2 * nudge_pairs; ++k) {
    setup.nudge = std::min(tolerance.relative() / 4, 0.02) * (k % 2 == 0 ? 1 : -1);
    setup.nudge_seed = first_seed + k / 2;
    findings_.error_from(site_, [&] { allow_for_moves(effects, run(source, setup).effects); });
  }
}

void TrialCheck::check_values(const Reference& reference) {
  const auto differences_of = [&](const Effects& actual) {
    return compare(actual, reference.effects, reference.trial, {}, reference.dtype);
  };
  std::vector<Difference> found = differences_of(plain_.effects);
  // A rule can be noisier than its maths, where it reads rounded outputs or its terms cancel. Its own runs show that.
  // Rounding moves an element in jumps, which a few runs may miss, so there are more while differences are left.
  const Tolerance& tolerance = standards_.tolerance;
  Effects noisy;
  for (uint64_t round = 0; round < 3 && tolerance.is_adaptive && tolerance.dtype != DType::f64; ++round) {
    if (found.empty() || found.back().result->role != Role::gradient) break;
    const auto is_gradient = [](const auto& entry) { return entry.second.role == Role::gradient; };
    std::erase_if(noisy, std::not_fn(is_gradient));
    std::ranges::copy_if(plain_.effects, std::inserter(noisy, noisy.end()), is_gradient);
    add_slack(noisy, trial_, {.nudge_seed = round * nudge_pairs}, tolerance);
    noisy.insert(plain_.effects.begin(), plain_.effects.end());
    found = differences_of(noisy);
  }
  for (const auto& [result, text] : found) {
    const bool is_gradient = result->role == Role::gradient;
    add({is_gradient ? Fault::wrong_gradient : Fault::wrong_values,
         concat(text, ", by ", reference.name, " in ", reference.dtype), result->operand, is_gradient});
  }
}

void TrialCheck::compare_layouts(const Outcome& odd, const Outcome& plain, const Trial& source, const Setup& setup,
                                 const std::string& words) {
  ++findings_.report.cases;
  findings_.report.gradient_cases += static_cast<int>(!odd.fed.empty());
  Effects wanted = plain.effects;
  for (auto& [key, result] : wanted) {
    const auto known = plain_.effects.find(key);
    if (known != plain_.effects.end() && known->second.slack.size() == result.slack.size())
      result.slack = known->second.slack;
  }
  std::vector<Flaw> flaws = odd.flaws;
  std::erase_if(flaws, [&](const Flaw& flaw) { return has_flaw(flaw.fault); });
  if (flaws.empty()) {
    bool has_wrong_output = false;  // from which wrong gradients would follow
    for (const auto& [result, text] : compare(odd.effects, std::move(wanted), source, setup)) {
      const bool is_gradient = result->role == Role::gradient;
      if (!is_gradient || !has_wrong_output) flaws.push_back({Fault::wrong_layout, text, result->operand, is_gradient});
      has_wrong_output = has_wrong_output || !is_gradient;
    }
  }
  for (const Flaw& flaw : flaws)
    add({Fault::wrong_layout, concat("with ", words, ", ", flaw.message), flaw.operand, flaw.is_in_backward});
}

std::optional<std::string> TrialCheck::check_layout(const Arrangement& arrangement) {
  const bool is_all = arrangement.input == Arrangement::all;
  const std::string words =
      concat(is_all ? "the operands" : trial_.inputs[arrangement.input].name, ' ', name_of(arrangement.placement));
  const Setup setup{.arrangement = arrangement, .poison = safe_poison()};
  if (arrangement.placement != Placement::expanded)
    return findings_.error_from(site_, [&] { compare_layouts(run(trial_, setup), plain_, trial_, {}, words); });

  if (has_flaw(Fault::modified_input)) return {};
  // Expanding makes all values equal, and a gradient at such ties is anyone's choice.
  Trial equal = trial_;
  equal.has_backward = false;
  equal.inputs[arrangement.input].values = fetched(repeated(equal.inputs[arrangement.input].values));
  Outcome plain;
  if (findings_.error_from(site_, [&] { plain = run(equal); })) return {};  // it refuses such values
  return findings_.error_from(site_, [&] { compare_layouts(run(equal, setup), plain, equal, {}, words); });
}

void TrialCheck::check_upstream_layout(Placement placement) {
  const bool is_expanded = placement == Placement::expanded;
  if (!has_gradients() || (is_expanded && has_flaw(Fault::modified_input))) return;
  const Setup plain{.has_constant_upstream = is_expanded};
  const auto error = findings_.error_from(site_, [&] {
    const Outcome odd =
        run(trial_, {.upstream = placement, .has_constant_upstream = is_expanded, .poison = safe_poison()});
    compare_layouts(odd, is_expanded ? run(trial_, plain) : plain_, trial_, plain,
                    concat("the upstream gradient ", name_of(placement)));
  });
  if (error) add({Fault::kernel_threw, *error, {}, true});
}

// A kernel that takes a wider dtype may still round to its own inside, so only what that cannot explain is blamed.
bool TrialCheck::is_within_own_rounding(const GradcheckReport::Mismatch& mismatch, DType checked_in) const {
  const Tolerance& tolerance = standards_.tolerance;
  const auto gradient = plain_.effects.find({Role::gradient, static_cast<size_t>(mismatch.input)});
  if (mismatch.fault != GradcheckReport::Fault::wrong_gradient || gradient == plain_.effects.end()) return false;
  if (checked_in == tolerance.dtype && tolerance.scale <= 1) return false;
  const auto precision = precision_of(tolerance.dtype);
  const double typical = typical_size(gradient->second.values, 0.5);
  return std::abs(mismatch.analytic - mismatch.numeric) <=
         tolerance.scale * (precision.rtol * std::abs(mismatch.numeric) + precision.atol * typical);
}

bool TrialCheck::needs_differences(const Trial& wide) const {
  const auto is_spoiled = [](const auto& entry) {
    return entry.second.role == Role::output && std::ranges::count(entry.second.slack, INFINITY) > 0;
  };
  if (!has_gradients() || std::ranges::any_of(plain_.effects, is_spoiled)) return false;
  Outcome centre;
  if (findings_.error_from(site_, [&] { centre = run(wide); })) return false;
  if (!all_outputs(centre.effects, [](double value) { return std::isfinite(value); })) return false;
  for (size_t i = 0; i < wide.inputs.size(); ++i) {
    const auto is_about_it = [&](const CheckOpReport::Finding& finding) {
      return finding.fault == Fault::wrong_gradient && finding.operand == wide.inputs[i].name;
    };
    bool is_settled = !wide.inputs[i].is_tracked || std::ranges::any_of(findings_.report.findings, is_about_it);
    if (!is_settled) findings_.error_from(site_, [&] { is_settled = is_right_along_a_line(wide, centre, i); });
    if (!is_settled) return true;
  }
  return false;
}

GradcheckReport TrialCheck::check_differences(const Trial& wide, GradcheckOptions options, int order) {
  TensorList inputs;
  int64_t elements = 0;
  bool is_on_gpu = false;  // where each difference costs a round trip
  for (const Trial::Input& input : wide.inputs) {
    inputs.push_back(input.values.defined() ? placed(input.values, Placement::plain, input.device) : Tensor());
    if (input.is_tracked) inputs.back().requires_grad_();
    is_on_gpu = is_on_gpu || input.device.is_cuda();
    options.input_names.push_back(input.name);
  }
  for (const auto& [key, result] : plain_.effects)
    elements += result.role == Role::gradient ? std::ssize(result.values) : 0;
  options.fast_mode = options.fast_mode || is_on_gpu || elements > most_elements_in_full ||
                      output_elements(plain_.effects) > 16 * most_elements_in_full || !has_gradients();
  options.module = wide.module;
  options.seed = wide.seed;
  options.output_names = wide.output_names;

  GradcheckReport result;
  const auto check = [&] {
    result = order == 1 ? gradcheck(wide.function, inputs, options) : gradgradcheck(wide.function, inputs, options);
  };
  const auto error = findings_.error_from(site_, [&] { is_sound_ ? check() : Sandbox().watch(check); });
  if (error) add({order == 1 ? Fault::wrong_gradient : Fault::wrong_second_gradient, *error, {}, true});
  add_mismatches(result);
  return result;
}

void TrialCheck::add_mismatches(const GradcheckReport& result) {
  using Other = GradcheckReport::Fault;
  std::vector<Flaw> flaws;
  for (const GradcheckReport::Mismatch& mismatch : result.mismatches) {
    if (result.order == 2 && says_it_has_no_second_derivative(mismatch)) {
      findings_.skip(What::second_gradient, "second derivatives: " + mismatch.message);
      continue;
    }
    // The trial's own runs have looked for the other faults, and say more about them.
    const bool is_of_rule = mismatch.fault == Other::wrong_gradient || mismatch.fault == Other::not_finite ||
                            mismatch.fault == Other::backward_threw;
    const bool is_news = is_sound_ && (result.order == 2 || mismatch.fault == Other::not_repeatable);
    if ((!is_of_rule && !is_news) || is_within_own_rounding(mismatch, result.dtype)) continue;
    const Fault fault = result.order == 2 ? Fault::wrong_second_gradient
                        : is_of_rule      ? Fault::wrong_gradient
                                          : Fault::not_repeatable;
    const std::string& operand = mismatch.input >= 0 ? mismatch.input_name : mismatch.output_name;
    if (!flaws.empty() && flaws.back().operand == operand && flaws.back().fault == fault) {
      flaws.back().message += '\n' + mismatch.message;  // of another output
    } else {
      flaws.push_back({fault, mismatch.message, operand, true});
    }
  }
  for (const Flaw& flaw : flaws) add(flaw);
}

std::vector<Arrangement> arrangements_for(const Trial& trial, bool follows_strides, bool one_by_one) {
  std::vector<Arrangement> list = {{Placement::offset}, {Placement::strided}};
  if (follows_strides) list.insert(list.end(), {{Placement::padded}, {Placement::transposed}});
  for (int i = 0, taken = 0; one_by_one && i < std::ssize(trial.inputs) && taken < most_single_inputs; ++i) {
    const Trial::Input& input = trial.inputs[i];
    if (!input.values.defined() || input.values.numel() == 0) continue;
    ++taken;
    if (trial.inputs.size() > 1) list.push_back({Placement::offset, i});
    if (!follows_strides || input.values.numel() == 1) continue;
    if (trial.inputs.size() > 1) list.push_back({Placement::strided, i});
    // Indices may have to be distinct.
    if (is_floating(input.values.dtype()) && !input.is_writable) list.push_back({Placement::expanded, i});
  }
  return list;
}

}  // namespace kiln::checking
