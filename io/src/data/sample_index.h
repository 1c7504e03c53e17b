#pragma once

#include <cstdint>

#include "kiln/kernel/require.h"

namespace kiln::detail {

/// Returns `index`; an error in a dataset's name if it has no such sample.
inline int64_t checked_sample_index(const char* dataset, int64_t index, int64_t size) {
  require_in(dataset, index >= 0 && index < size, "there is no sample ", index, " among ", size);
  return index;
}

}  // namespace kiln::detail
