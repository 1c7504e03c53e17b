#pragma once

#include "kiln/kernel/elementwise.h"

namespace kiln::detail {

/// The operands of a functor's call that are numbers, as its kernels take them.
Numbers numbers_of(const Call& call, Domain domain);

/// `apply_elementwise`, without the copies of the operands that its list makes.
Tensor apply_binary(const Op& op, const Operand& a, const Operand& b);

}  // namespace kiln::detail
