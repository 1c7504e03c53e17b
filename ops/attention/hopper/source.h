#pragma once

#include "attention/hopper/arguments.h"
#include "kiln/detail/runtime_compile.h"
#include "kiln/dtype.h"

namespace kiln::attention::hopper {

/// For heads of up to this size, and so many streamed rows.
Tiling tiling_for(Role role, int64_t size, int64_t streamed);

/// It defines the kernel "attend", which takes `Arguments`.
detail::rtc::Source source_of(DType dtype, const Tiling& tiling);

}  // namespace kiln::attention::hopper
