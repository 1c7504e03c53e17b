#pragma once

#include "kiln/tensor.h"

/// A call's inputs and outputs, of which any may be undefined.
namespace kiln::checking {

inline bool holds_floats(const Tensor& x) { return x.defined() && is_floating(x.dtype()); }
inline bool needs_gradient(const Tensor& x) { return x.defined() && x.requires_grad(); }

/// `x` in this dtype if it holds floats, else as it is.
inline Tensor floats_as(const Tensor& x, DType dtype) { return holds_floats(x) ? x.to(dtype) : x; }

/// The list with `convert(x)` in place of each tensor that is defined.
template <class Convert>
TensorList mapped(TensorList tensors, const Convert& convert) {
  for (Tensor& x : tensors) {
    if (x.defined()) x = convert(x);
  }
  return tensors;
}

}  // namespace kiln::checking
