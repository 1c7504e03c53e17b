#pragma once

#include <cstdlib>

#include "kiln/tensor.h"

namespace kiln::detail {

/// How far apart the farthest elements of a tensor lie in memory. It must not be empty.
inline int64_t greatest_offset(const Tensor& tensor) {
  int64_t offset = 0;
  for (int dim = 0; dim < tensor.rank(); ++dim) offset += (tensor.size(dim) - 1) * std::abs(tensor.stride(dim));
  return offset;
}

}  // namespace kiln::detail
