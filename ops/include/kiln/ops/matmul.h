#pragma once

#include "kiln/tensor.h"

namespace kiln {

/// The matrix product, as in PyTorch: vectors count as a row or a column, and leading dimensions broadcast.
/// Both have one floating dtype; 16-bit values are summed in f32.
Tensor matmul(const Tensor& x, const Tensor& other);

/// input [..., in] times the transpose of weight [out, in], plus an optional bias [out].
Tensor linear(const Tensor& input, const Tensor& weight, const Tensor& bias = {});

}  // namespace kiln
