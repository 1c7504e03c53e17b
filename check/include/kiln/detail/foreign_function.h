#pragma once

#include <functional>
#include <string>

#include "kiln/tensor.h"

/// What the Python package needs to put another library's function before the checks.
namespace kiln::detail {

/// Puts `outputs`, which the other library has computed from `inputs`, on the tape. `rule` gets an upstream gradient
/// for each, with any strides and undefined where none arrived, and gives a gradient for each input.
TensorList record_foreign_call(const std::string& name, const TensorList& inputs, const TensorList& outputs,
                               const std::function<TensorList(const TensorList&)>& rule);

/// How a tensor reads its storage, and all the elements of that, in one dimension and untracked.
Layout layout_of(const Tensor& tensor);
Tensor whole_storage(const Tensor& tensor);

/// Whether a check is putting guards round the memory that this thread allocates.
bool is_memory_guarded();

/// New memory between such guards. Reports say of it that it is `origin`.
Tensor guarded_buffer(const Shape& shape, const Strides& strides, DType dtype, Device device, std::string origin);

}  // namespace kiln::detail
