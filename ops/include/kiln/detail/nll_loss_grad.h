#pragma once

#include "kiln/kernel/builtin_attrs.h"

namespace kiln::nll {

inline int class_dim(const Shape& log_probs) { return log_probs.rank() == 1 ? 0 : 1; }

/// Of "nll_loss_grad".
struct GradAttributes {
  NllLossAttrs loss;
  Shape shape;  // of log_probs
};

}  // namespace kiln::nll
