#pragma once

#include "attention/hopper/arguments.h"
#include "kiln/detail/runtime_compile.h"
#include "kiln/dtype.h"

namespace kiln::attention::hopper {

/// For heads of up to this size, where a query sees so many keys at most.
Tiling tiling_for(bool is_grad, int64_t size, int64_t seen_keys);

/// It defines the kernel "attend", and for a gradient "prepare" too. They take `Arguments`.
detail::rtc::Source source_of(DType dtype, const Tiling& tiling);

}  // namespace kiln::attention::hopper
