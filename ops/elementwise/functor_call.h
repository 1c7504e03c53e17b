#pragma once

#include "kiln/kernel/elementwise.h"

namespace kiln::detail {

/// `apply_elementwise`, without the copies of the operands that its list makes.
Tensor apply_binary(const Op& op, const Operand& a, const Operand& b);

}  // namespace kiln::detail
