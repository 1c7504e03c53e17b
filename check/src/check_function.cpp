#include "kiln/check_function.h"

#include <cmath>
#include <set>

#include "check_scope.h"
#include "kiln/kernel/require.h"
#include "kiln/ops/arithmetic.h"
#include "kiln/ops/random.h"
#include "trials/harder.h"
#include "trials/trial_check.h"

namespace kiln {
namespace checking {
namespace {

bool is_finite_number(double value) { return std::isfinite(value); }

Trial given_trial(const GradcheckFunction& function, const TensorList& inputs, const CheckFunctionOptions& options) {
  Trial trial{.function = function,
              .inputs = {},
              .output_names = options.output_names,
              .module = options.module != nullptr ? options.module : function.module(),
              .has_backward = options.gradient_order > 0,
              .seed = options.seed};
  for (const Tensor& input : inputs) {
    const size_t i = trial.inputs.size();
    Trial::Input& own = trial.inputs.emplace_back(Trial::Input{{}, {}, name_in(options.input_names, "input", i)});
    if (!input.defined()) continue;
    own.values = input.detach().to(Device::cpu());
    own.device = input.device();
    own.is_tracked = input.requires_grad();
    own.is_writable = std::ranges::count(options.mutates_args, static_cast<int>(i)) > 0;
  }
  return trial;
}

class FunctionCheck {
 public:
  FunctionCheck(Trial given, const CheckFunctionOptions& options) : given_(std::move(given)), options_(options) {
    for (const Trial::Input& input : given_.inputs) {
      if (input.device.is_cuda()) device_ = input.device;
      if (holds_floats(input.values)) dtype_ = coarser(dtype_, input.values.dtype());
    }
  }

  CheckOpReport finish() {
    findings_.report.samples = 1;
    Stream::current(device_).synchronize();  // an error of the caller's earlier work is not the function's
    TrialCheck check(findings_, site_of(given_, {}), given_, standards());
    given_.fed = check.trial().fed;
    if (const auto reason = why_it_cannot_fail(check)) check.add({Fault::could_not_fail, *reason});
    if (output_elements(check.effects()) == 0) return std::move(findings_.report);

    choose_wide_dtype(check);
    check_given(check);
    const Derivation derivation{.has_reference = static_cast<bool>(options_.reference),
                                .fixed_sizes = options_.fixed_sizes,
                                .input_names = options_.input_names,
                                .seed = options_.seed};
    const auto try_sample = [&](const Derived& sample) { return check_derived(sample); };
    if (options_.harder_samples)
      derive_samples(given_.values(), output_elements(check.effects()), derivation, try_sample);
    if (options_.huge_sample)
      check_huge(findings_, site_of(given_, {}), given_, standards().tolerance, options_.fixed_sizes);
    return std::move(findings_.report);
  }

 private:
  Standards standards() const { return {{dtype_, options_.tolerance_scale, true}, options_.deterministic}; }

  Site site_of(const Trial& trial, const std::string& how) const {
    return {.device = device_, .inputs = describe_sample(trial.values(), how)};
  }

  /// Nothing if it throws.
  std::optional<Outcome> try_run(const Trial& trial) {
    std::optional<Outcome> outcome;
    findings_.error_from(site_of(trial, {}), [&] { outcome = run(trial); });
    return outcome;
  }

  std::optional<std::string> why_it_cannot_fail(const TrialCheck& check) {
    if (output_elements(check.effects()) == 0) return "no output has any elements, so there is nothing to check";
    if (!check.is_sound() || !all_outputs(check.effects(), is_finite_number)) return {};
    if (std::ranges::none_of(given_.inputs, holds_floats, &Trial::Input::values)) return {};
    // The outputs of a large loss in 16 bits can stand still while its gradient is worth checking.
    const auto is_constant = [&](const Effects& other) {
      double largest = 0;
      return std::ranges::all_of(check.effects(), [&](const auto& entry) {
        const auto& [key, result] = entry;
        const double own = typical_size(result.values, 1);
        if (result.role == Role::gradient) return own <= 1e-5 * largest;
        largest = std::max(largest, own);
        const Sameness sameness = size_of(result.tensor.dtype()) > 2 ? Sameness::values : Sameness::bits;
        return other.contains(key) && !change_between(result, other.at(key), sameness);
      });
    };
    for (uint64_t attempt = 0; attempt < 16; ++attempt) {
      const auto other = try_run(given_.with(with_other_values(given_.values(), options_.seed + attempt)));
      if (!other || !is_constant(other->effects)) return {};
    }
    return "the outputs are the same for other values of the inputs, so a wrong kernel could pass\n"
           "check a function that is not constant, on inputs where it is not flat";
  }

  /// Whether the function computes the same in this dtype. A kernel may as well refuse it, or misread it.
  bool works_in(DType wide, const Effects& narrow) {
    const auto outcome = try_run(given_.in(wide));
    const Tolerance rough{dtype_, std::max(options_.tolerance_scale, dtype_ == DType::f32 ? 100.0 : 2.0), true};
    return outcome && std::ranges::all_of(narrow, [&](const auto& entry) {
             const auto& [key, result] = entry;
             if (!outcome->effects.contains(key)) return false;
             const Result& other = outcome->effects.at(key);
             if (result.role == Role::gradient || !is_floating(result.tensor.dtype())) return true;
             return !difference(result, other, rough);
           });
  }

  void choose_wide_dtype(const TrialCheck& check) {
    if (dtype_ == DType::f64 || options_.has_foreign_draws) return;
    // Where the two wide dtypes agree with each other, it is a 16-bit result that is off.
    const auto in_f32 = dtype_ == DType::f32 ? std::nullopt : try_run(given_.in(DType::f32));
    if (works_in(DType::f64, in_f32 ? in_f32->effects : check.effects())) {
      wide_ = DType::f64;
    } else if (in_f32 && works_in(DType::f32, check.effects())) {
      wide_ = DType::f32;
    }
  }

  /// It throws if the reference does.
  std::optional<Reference> reference_for(Trial trial) const {
    if (!options_.reference) return {};
    trial = trial.in(DType::f64);
    trial.function = options_.reference;
    Reference reference{trial, run(trial).effects, "the reference"};
    for (const auto& [key, result] : reference.effects) {
      if (is_floating(result.tensor.dtype())) reference.dtype = coarser(reference.dtype, result.tensor.dtype());
    }
    return reference;
  }

  /// Holds the results to the reference's, and those that it lacks to the function's own in the wide dtype.
  void check_values(TrialCheck& check, const std::optional<Reference>& reference) {
    if (reference) check.check_values(*reference);
    const auto is_known = [&](const auto& entry) { return reference && reference->effects.contains(entry.first); };
    if (!wide_ || std::ranges::all_of(check.effects(), is_known)) return;
    const Trial wide = check.trial().in(*wide_);
    std::optional<Outcome> outcome = try_run(wide);
    if (!outcome) return;
    std::erase_if(outcome->effects, is_known);
    check.check_values({wide, std::move(outcome->effects), "the same function", *wide_});
  }

  /// The trial in the wide dtype, for differences. 16 bits make many ties, at which there is no derivative, so the
  /// digits that those lack are filled in.
  Trial widened(const Trial& trial) const {
    if (!wide_ || has_module_tensors_) return trial;
    const RandomState random = random_state();
    Trial wide = trial.in(*wide_);
    for (Trial::Input& input : wide.inputs) {
      if (input.is_tracked && size_of(dtype_) == 2) input.values = input.values * (1 - rand_like(input.values) / 256);
    }
    set_random_state(random);  // for the function's own draws
    return wide;
  }

  GradcheckReport check_differences(TrialCheck& check, const Trial& trial, const std::optional<Reference>& reference,
                                    int order) const {
    GradcheckOptions options;
    const auto is_known = [&](size_t output) { return reference->effects.contains({Role::output, output}); };
    if (reference && reference->dtype == DType::f64 && std::ranges::all_of(given_.fed, is_known) && order == 1)
      options.reference = options_.reference;
    return check.check_differences(trial, options, order);
  }

  void check_given(TrialCheck& check) {
    const std::optional<Reference> reference = reference_for(given_);
    const bool is_finite = all_outputs(check.effects(), is_finite_number);
    if (!reference) {
      findings_.skip(What::values, "the maths of the outputs, for want of a `reference`");
      if (!is_finite)
        check.add({Fault::not_finite, "an output is NaN or infinite. If that is right, give a `reference`"});
    } else if (output_elements(reference->effects) == 0) {
      check.add({Fault::could_not_fail, "the reference gives no output that has elements"});
    }
    if (const auto reason = reason_to_skip_differences(check, is_finite)) {
      findings_.skip(What::gradient, *reason);
    } else {
      // In its own dtype, unless that has too few digits to show a small mistake.
      const Trial trial = dtype_ == DType::f32 ? check.trial() : widened(check.trial());
      const GradcheckReport first = check_differences(check, trial, reference, 1);
      findings_.report.gradient_entries = first.checked_entries;
      if (first.checked_entries == 0 && check.is_sound()) check.add({Fault::could_not_fail, first.text()});
      if (options_.gradient_order > 1 && check.has_gradients())
        findings_.report.second_gradient_entries = check_differences(check, trial, reference, 2).checked_entries;
    }
    check_values(check, reference);
    check_layouts(check);
  }

  std::optional<std::string> reason_to_skip_differences(const TrialCheck& check, bool is_finite) const {
    if (options_.gradient_order == 0) return "gradients: `gradient_order` is 0";
    if (!check.has_gradients() && std::ranges::none_of(given_.inputs, &Trial::Input::is_tracked))
      return "gradients: no input requires one";
    if (!is_finite) return "finite differences, of outputs that are not finite";
    return {};
  }

  void check_layouts(TrialCheck& check) {
    if (options_.has_foreign_draws && findings_.report.has(Fault::not_repeatable))
      return findings_.skip(What::layout, "other layouts, since the random draws do not repeat");
    for (const Placement placement : {Placement::expanded, Placement::padded, Placement::strided, Placement::offset})
      check.check_upstream_layout(placement);
    if (options_.has_foreign_draws)
      return findings_.skip(What::layout, "other layouts of the inputs, for which the random draws may differ");
    bool has_refused = false;
    for (const Arrangement& arrangement : arrangements_for(given_, true, true)) {
      const auto error = check.check_layout(arrangement);
      if (error && !std::exchange(has_refused, true))
        findings_.skip(What::layout, concat("inputs that are ", name_of(arrangement.placement), ": ", *error));
    }
  }

  std::optional<int64_t> check_derived(const Derived& sample) {
    Trial trial = given_.with(sample.inputs);
    trial.has_backward = given_.has_backward && sample.has_gradient();
    const Site site = site_of(trial, sample.how);
    std::optional<Reference> reference;
    std::optional<TrialCheck> check;
    // The reference goes first, since it throws on shapes that a kernel takes on trust.
    if (findings_.error_from(site, [&] { reference = reference_for(trial); })) return {};
    if (const auto error = findings_.error_from(site, [&] { check.emplace(findings_, site, trial, standards()); })) {
      if (refused_sizes_.insert(sample.size).second) findings_.skip(What::sample, concat(site.inputs, ": ", *error));
      return {};
    }
    ++findings_.report.harder_samples;
    if (sample.is_extreme()) {
      relax_for(sample.kind, reference->effects, check->effects());
      check->check_values(*reference);
      return 0;
    }
    const auto is_gradient = [](const auto& entry) { return entry.second.role == Role::gradient; };
    const bool knows_gradient = reference && std::ranges::any_of(reference->effects, is_gradient);
    if (const Trial wide = widened(check->trial()); !knows_gradient && check->needs_differences(wide))
      check_differences(*check, wide, reference, 1);
    check_values(*check, reference);
    return output_elements(check->effects());
  }

  Trial given_;
  const CheckFunctionOptions& options_;
  /// `gradcheck` takes a module in its own dtype.
  bool has_module_tensors_ = given_.module != nullptr && !given_.module->state_dict().empty();
  Findings findings_;
  Device device_;
  DType dtype_ = DType::f64;   // the coarsest of the inputs'
  std::optional<DType> wide_;  // a wider one that the function takes too
  std::set<int64_t> refused_sizes_;
};

}  // namespace
}  // namespace checking

CheckFunctionReport check_function(const GradcheckFunction& function, const TensorList& inputs,
                                   const CheckFunctionOptions& options) {
  checking::validate_options("check_function", options.gradient_order, options.tolerance_scale);
  require_in("check_function", static_cast<bool>(function), "the function is empty");
  for (const int i : options.mutates_args) {
    require_in("check_function", i >= 0 && i < std::ssize(inputs), "mutates_args lists input ", i, ", but there are ",
               inputs.size(), " inputs");
  }
  const detail::CheckScope scope(/*records_tape=*/true);
  return checking::FunctionCheck(checking::given_trial(function, inputs, options), options).finish();
}

}  // namespace kiln
