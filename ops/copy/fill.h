#pragma once

#include "kiln/detail/op_attrs.h"

namespace kiln::detail {

/// Whether an element of this dtype can take the value, or its whole part.
bool fits_in(Scalar value, DType dtype);
/// An error unless it can.
void require_fits(Scalar value, DType dtype);

}  // namespace kiln::detail
