#pragma once

#include "kiln/kernel/builtin_attrs.h"

namespace kiln::nll {

/// Of "nll_loss_grad".
struct GradAttributes {
  NllLossAttrs loss;
  Shape shape;  // of log_probs
};

}  // namespace kiln::nll
