#pragma once

#include <string>
#include <string_view>

#include "kiln/tensor.h"

namespace kiln::detail {

/// A contiguous tensor on the CPU as its dtype, its sizes and its bytes in base64, as in "f32 1 2:AACAPwAAAEA=".
std::string tensor_to_text(const Tensor& tensor);

/// The reverse. Undefined if the text is anything else.
Tensor tensor_from_text(std::string_view text);

}  // namespace kiln::detail
