#pragma once

#include "kiln/kernel/call.h"

namespace kiln::detail {

/// The sums over all ranks of tensors of one device and one dtype, floating or i64, as contiguous tensors. They travel
/// together, and 16-bit ones as f32. The ranks must give the same `label`, which tells apart lists that look alike.
TensorList sum_over_ranks(const TensorList& tensors, uint32_t label = 0);

/// For a kernel of that op: a number below 2^40 that is the same on all ranks only if their calls match.
int64_t signature_of_sum(const Call& call);

}  // namespace kiln::detail
