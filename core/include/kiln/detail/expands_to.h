#pragma once

#include "kiln/shape.h"

namespace kiln::detail {

/// Whether a tensor of `shape` can be repeated to become one of `target`.
inline bool expands_to(const Shape& shape, const Shape& target) {
  if (shape.rank() > target.rank()) return false;
  for (int dim = -shape.rank(); dim < 0; ++dim) {
    if (shape[dim] != 1 && shape[dim] != target[dim]) return false;
  }
  return true;
}

}  // namespace kiln::detail
