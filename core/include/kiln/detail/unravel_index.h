#pragma once

#include <cstdint>

#include "kiln/shape.h"

namespace kiln::detail {

/// The index of element number `position` in row-major order.
inline Shape unravel_index(int64_t position, const Shape& shape) {
  Shape index = shape;
  for (int dim = shape.rank() - 1; dim >= 0; --dim) {
    index[dim] = position % shape[dim];
    position /= shape[dim];
  }
  return index;
}

}  // namespace kiln::detail
