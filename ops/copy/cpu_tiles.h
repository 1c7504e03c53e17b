#pragma once

#include "kiln/detail/elementwise_loop.h"

namespace kiln::detail {

/// Runs a copy within one dtype if it moves whole rows, or transposes elements of four bytes, and says whether it did.
bool copy_by_tiles(const ElementwiseLoop& loop);

}  // namespace kiln::detail
