#pragma once

#include "kiln/kernel/convert.h"
#include "kiln/ops/operand.h"

namespace kiln {

/// A 16-bit tensor in f32, and any other, defined or not, as it is. A chain of ops starts from this, so that it rounds
/// only once, at its end: in f16, an intermediate value can overflow or vanish where the result does not. The tape
/// rounds what a backward rule returns.
inline Tensor widened(const Tensor& x) {
  return x.defined() && is_floating(x.dtype()) ? x.to(compute_dtype(x.dtype())) : x;
}

inline Operand widened(const Operand& x) { return x.is_tensor() ? Operand(widened(x.tensor())) : x; }

}  // namespace kiln
