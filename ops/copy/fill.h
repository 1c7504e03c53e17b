#pragma once

#include "kiln/scalar.h"

namespace kiln::detail {

struct FillAttrs {
  Scalar value;
};

/// Whether an element of this dtype can take the value, or its whole part.
bool fits_in(Scalar value, DType dtype);
/// An error unless it can.
void require_fits(Scalar value, DType dtype);

}  // namespace kiln::detail
