#pragma once

#include <cstdint>

#include "kiln/tensor.h"

namespace kiln::detail {

/// How often this tensor, or another view of its memory, has been written in place.
uint64_t write_count(const Tensor& tensor);

}  // namespace kiln::detail
