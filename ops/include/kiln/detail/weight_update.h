#pragma once

#include <functional>
#include <optional>
#include <vector>

#include "kiln/kernel/call.h"

namespace kiln::detail {

/// An optimizer's call, taken apart so that a pass of `compile` can give it more work.
struct WeightUpdate {
  struct Weight {
    Tensor value, gradient;
    TensorList state;
    Tensor copy = {};  // gets the new f32 value in 16 bits. It lies as the value does, and all have one dtype
  };

  std::vector<Weight> weights;
  Tensor lr;
  Tensor skip;  // a bool: if it is true, nothing is written
  Tensor norm;  // the gradients are first clipped, in place, from this to `max_norm`. It excludes `skip`
  double max_norm = 0;
  /// Calls the same op, under the same rule, on these parts.
  std::function<void(const WeightUpdate&)> call;
};

/// Nothing for a call of any other op.
std::optional<WeightUpdate> weight_update_of(const Call& call);

}  // namespace kiln::detail
