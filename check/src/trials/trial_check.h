#pragma once

#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "trial.h"

namespace kiln::checking {

using What = CheckOpReport::Skipped::What;

/// Throws where no check can run, or for a bad value of the options that both checks have.
void validate_options(const char* caller, int gradient_order, double tolerance_scale);

/// Where a fault showed.
struct Site {
  std::string kernel = {};
  std::optional<Device> device = {};
  std::optional<DType> dtype = {};
  int sample = -1;
  std::string inputs = {};  // a line that describes them
};

/// "inputs, with size 7 made 1: f32 [3, 1]", where `how` is "with size 7 made 1" or empty.
std::string describe_sample(const TensorList& inputs, const std::string& how);

/// A report in the making.
struct Findings {
  CheckOpReport report = {};
  /// Set once a kernel has left its GPU unusable, after which nothing runs.
  bool has_lost_device = false;

  /// Adds a finding, or counts it with an earlier one of its kind in the same operand and kernel.
  void add(const Site& site, const Flaw& flaw);
  /// Notes this once.
  void skip(What what, const std::string& reason);
  /// Runs `body`, and gives the message of what it throws, if it does.
  std::optional<std::string> error_from(const Site& site, const std::function<void()>& body);
};

/// What a trial's results are held to: another trial, that has been run.
struct Reference {
  Trial trial;
  Effects effects;
  std::string name;
  DType dtype = DType::f64;
};

/// How strict the checks of one trial are.
struct Standards {
  Tolerance tolerance = {};
  /// Whether rounding noise is a fault.
  bool is_deterministic = false;
  /// Whether the forward pass has checks of its own, so that only what backward does counts.
  bool is_backward_only = false;
};

/// The checks of one trial. Each adds what it finds, and none stops at what another has found.
class TrialCheck {
 public:
  /// Examines the trial's use of memory, and whether it repeats. It passes on what the function throws.
  TrialCheck(Findings& findings, Site site, const Trial& trial, const Standards& standards);

  const Trial& trial() const { return trial_; }
  const Effects& effects() const { return plain_.effects; }
  bool has_gradients() const;
  /// Whether nothing was found so far, so that the trial may run outside a sandbox.
  bool is_sound() const { return is_sound_; }
  void add(const Flaw& flaw);

  void check_values(const Reference& reference);
  /// Gives the message of an error, which is the function's right to refuse a layout, or else a fault.
  std::optional<std::string> check_layout(const Arrangement& arrangement);
  void check_upstream_layout(Placement placement);
  /// Runs `gradcheck`, or for order 2 `gradgradcheck`, on `wide`: this trial, perhaps in a wider dtype.
  GradcheckReport check_differences(const Trial& wide, GradcheckOptions options, int order);

  /// Whether that could find anything new in a derived sample, going by two calls for each input, not dozens.
  bool needs_differences(const Trial& wide) const;

 private:
  /// The results that differ from `wanted`, which `source` gave for `setup`.
  std::vector<Difference> compare(const Effects& actual, Effects wanted, const Trial& source, const Setup& setup,
                                  DType wanted_dtype = DType::f64) const;
  /// Allows for what slightly other inputs do to these results of `source`.
  void add_slack(Effects& effects, const Trial& source, Setup setup, const Tolerance& tolerance) const;
  /// Holds a run to one of the same values in plain tensors, and adds what differs with these words in front.
  void compare_layouts(const Outcome& odd, const Outcome& plain, const Trial& source, const Setup& setup,
                       const std::string& words);
  Poison safe_poison() const { return is_sound_ ? Poison::everywhere() : Poison(); }
  bool has_flaw(Fault fault) const { return std::ranges::count(plain_.flaws, fault, &Flaw::fault) > 0; }
  void add_mismatches(const GradcheckReport& result);
  bool is_within_own_rounding(const GradcheckReport::Mismatch& mismatch, DType checked_in) const;

  Findings& findings_;
  Site site_;
  Trial trial_;
  Standards standards_;
  Outcome plain_;
  bool is_sound_ = true;
};

/// The layouts to try: of all inputs at once and, if `one_by_one`, of the first few alone.
std::vector<Arrangement> arrangements_for(const Trial& trial, bool follows_strides, bool one_by_one);

/// Stretches a dimension until an input has more than 2³¹ elements, and checks the results at the far end.
void check_huge(Findings& findings, Site site, const Trial& trial, const Tolerance& tolerance,
                const std::vector<int64_t>& fixed_sizes);

}  // namespace kiln::checking
