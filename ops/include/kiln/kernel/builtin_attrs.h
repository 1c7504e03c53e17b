#pragma once

#include <cstdint>

#include "kiln/ops/loss.h"
#include "kiln/ops/positional_encoding.h"

/// The attributes of built-in ops, which a kernel given to `add_kernel` reads with `Call::attrs`.
namespace kiln {

/// Of "positional_encoding" and its gradient.
struct PositionalEncodingAttrs {
  int64_t dim;
  PositionalEncodingOptions options;
};

/// Of "softmax", "log_softmax" and their gradients.
struct SoftmaxAttrs {
  int dim;  ///< Never negative.
};

/// Of "nll_loss".
struct NllLossAttrs {
  int64_t ignore_index;
  Reduction reduction;
};

/// Of "cross_entropy" and its gradient.
struct CrossEntropyAttrs {
  NllLossAttrs loss;
  double smoothing;
  bool wide_loss = false;  ///< Whether 16-bit logits give an f32 loss.
};

}  // namespace kiln
