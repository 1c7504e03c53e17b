#pragma once

#include "kiln/tensor.h"

namespace kiln::detail {

/// The product of two matrices in its compute dtype, which is f32 for 16-bit operands. It is the one epilogue that
/// cuBLASLt can do. A pass of `compile` calls it, and it has no backward rule.
Tensor matmul_wide(const Tensor& a, const Tensor& b);

/// f32 elements in the CPU's memory. Its rows, or if it is transposed its columns, are `leading` apart.
struct FloatMatrix {
  const float* data;
  int64_t rows, columns, leading;
  bool is_transposed = false;

  FloatMatrix turned() const { return {data, columns, rows, leading, !is_transposed}; }
};

/// c = a b + bias, for a kernel that does more than that. c has no gaps, and the bias may be null. The scratch grows
/// as needed.
void multiply_floats(float* c, const FloatMatrix& a, const FloatMatrix& b, const float* bias,
                     std::vector<std::byte>& scratch);

}  // namespace kiln::detail
