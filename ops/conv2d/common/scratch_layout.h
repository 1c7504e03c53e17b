#pragma once

#include <cstddef>

#include "kiln/kernel/layout.h"

namespace kiln::detail::conv {

/// Lays buffers out in a kernel's scratch, one after another.
class ScratchLayout {
 public:
  /// The offset of a further buffer.
  size_t add(size_t bytes) {
    const size_t offset = bytes_;
    bytes_ += ceil_div(bytes, alignment) * alignment;
    return offset;
  }
  size_t bytes() const { return bytes_; }

 private:
  static constexpr size_t alignment = 256;  // what cuBLAS asks of a workspace
  size_t bytes_ = 0;
};

}  // namespace kiln::detail::conv
