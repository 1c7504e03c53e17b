#pragma once

#include "kiln/kernel/elementwise.h"

namespace kiln::detail {

/// The operands of a functor's call that are numbers, as its kernels take them.
Numbers numbers_of(const Call& call, Domain domain);

/// `apply_elementwise`, without the copies of the operands that its list makes.
Tensor apply_binary(const Op& op, const Operand& a, const Operand& b);

/// Runs a loop on the CPU through one functor.
using LoopFunction = void (*)(const ElementwiseLoop&);
void attach_loop_function(const Op& op, LoopFunction run);
LoopFunction loop_function_of(const Op& op);

}  // namespace kiln::detail
