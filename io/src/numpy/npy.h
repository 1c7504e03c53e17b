#pragma once

#include <string>

#include "kiln/tensor.h"
#include "src/input_file.h"

namespace kiln::detail {

/// Reads the array that makes up all of `source`.
Tensor read_npy(ByteSource& source);

/// NumPy has no bf16, and gets the same values as f32.
inline DType npy_dtype_of(const Tensor& tensor) { return tensor.dtype() == DType::bf16 ? DType::f32 : tensor.dtype(); }
/// All that stands before the elements in a tensor's .npy file.
std::string npy_header_of(const Tensor& tensor);

}  // namespace kiln::detail
