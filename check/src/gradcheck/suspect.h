#pragma once

#include <string>
#include <utility>
#include <vector>

#include "taped_run.h"

namespace kiln::detail::gradients {

/// What is wrong with a call, the surest first. A sound model too may make an infinity or detach a tensor.
enum class Guilt { wrong_rule, makes_nan, gradient_not_finite, makes_infinity, untracked_input, none };

/// The evidence on one call of a tape.
class Suspect {
 public:
  /// Runs the call's backward rule, if the function's results depend on it. `call` must outlive this.
  Suspect(const TapedCall& call, bool seeks_not_finite);

  /// Takes the same call from two runs, whose variables were moved by opposite steps.
  void compare(const TapedCall& after, const TapedCall& before);
  /// After the last of those.
  Guilt verdict();
  const std::string& reason() const { return reason_; }

 private:
  using LayOut = Tensor (*)(const Tensor&);

  void accuse(Guilt guilt, const std::string& reason);
  TensorList gradients_for(TensorList upstream, LayOut lay_out) const;
  void look_for_not_finite();
  bool gradients_change(LayOut lay_out) const;

  const TapedCall& call_;
  std::vector<bool> is_tracked_;
  std::vector<std::pair<TensorList, TensorList>> pairs_;  // upstream gradients, and what the rule makes of them
  double errors_ = 0, bends_ = 0, allowed_ = 0;           // sums of squares
  std::vector<double> ratios_;                            // of what the rule says to what happened
  std::string untracked_, reason_;
  Guilt guilt_ = Guilt::none;
};

/// In f64, with 0 for what is not finite.
Tensor finite_part(const Tensor& x);

}  // namespace kiln::detail::gradients
