#pragma once

#include "kiln/tensor.h"

namespace kiln::detail {

/// The product of two matrices in its compute dtype, which is f32 for 16-bit operands. It is the one epilogue that
/// cuBLASLt can do. A pass of `compile` calls it, and it has no backward rule.
Tensor matmul_wide(const Tensor& a, const Tensor& b);

}  // namespace kiln::detail
