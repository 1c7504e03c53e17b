#pragma once

#include "kiln/kernel/call.h"

/// Matrix products that also do the work of the op after them. The passes of `compile` call them; they have no
/// backward rules.
namespace kiln::detail {

/// Whether this call of `linear`, or of `matmul` on two matrices, runs a kernel in which an epilogue saves time.
bool takes_epilogue(const Call& product);

/// relu(linear(x, weight, bias)).
Tensor linear_relu(const Tensor& x, const Tensor& weight, const Tensor& bias);
/// The product of two matrices, cleared where `y`, a relu's output, is not positive.
Tensor matmul_relu_grad(const Tensor& a, const Tensor& b, const Tensor& y);
/// The product of two matrices, and the sum of each row of `a`.
TensorList matmul_row_sums(const Tensor& a, const Tensor& b);
/// The product in its compute dtype, which is f32 for 16-bit operands.
Tensor matmul_wide(const Tensor& a, const Tensor& b);

}  // namespace kiln::detail
