#pragma once

#include <cstdlib>

#include "kiln/tensor.h"

namespace kiln::detail {

/// Whether a tensor of `shape` can be repeated to become one of `target`.
inline bool expands_to(const Shape& shape, const Shape& target) {
  if (shape.rank() > target.rank()) return false;
  for (int dim = -shape.rank(); dim < 0; ++dim) {
    if (shape[dim] != 1 && shape[dim] != target[dim]) return false;
  }
  return true;
}

/// How far apart the farthest elements of a tensor lie in memory. It must not be empty.
inline int64_t greatest_offset(const Tensor& tensor) {
  int64_t offset = 0;
  for (int dim = 0; dim < tensor.rank(); ++dim) offset += (tensor.size(dim) - 1) * std::abs(tensor.stride(dim));
  return offset;
}

}  // namespace kiln::detail
