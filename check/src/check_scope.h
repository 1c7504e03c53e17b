#pragma once

#include <optional>

#include "kiln/autocast.h"
#include "kiln/grad_mode.h"
#include "kiln/random.h"
#include "kiln/tensor.h"

namespace kiln::detail {

/// Switches TF32 and autocast off for a check, and sets the grad mode. At its end it also gives back the random draws.
class CheckScope {
 public:
  explicit CheckScope(bool records_tape) : grad_mode_(records_tape) { set_allow_tf32(false); }
  ~CheckScope() {
    set_allow_tf32(allowed_tf32_);
    rewind();
  }
  CheckScope(const CheckScope&) = delete;
  CheckScope& operator=(const CheckScope&) = delete;

  /// Returns to where the random sequence was at the start.
  void rewind() const { set_random_state(random_); }

 private:
  RandomState random_ = random_state();
  bool allowed_tf32_ = allow_tf32();
  GradMode grad_mode_;
  Autocast full_precision_{std::nullopt};
};

}  // namespace kiln::detail
