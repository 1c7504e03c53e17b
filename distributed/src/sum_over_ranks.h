#pragma once

#include "kiln/tensor.h"

namespace kiln::detail {

/// The sums over all ranks of tensors of one device and one dtype, floating or i64, as contiguous tensors. They travel
/// together, and 16-bit ones as f32.
TensorList sum_over_ranks(const TensorList& tensors);

}  // namespace kiln::detail
