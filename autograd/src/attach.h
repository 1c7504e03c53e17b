#pragma once

#include <memory>

#include "kiln/detail/tensor_access.h"

namespace kiln::detail {

/// Makes a floating tensor output `index` of `entry`.
inline void attach(const Tensor& output, const std::shared_ptr<TapeEntry>& entry, size_t index) {
  if (!is_floating(output.dtype())) return;
  TensorImpl& impl = impl_of(output);
  impl.requires_grad = true;
  impl.entry = entry;
  impl.output_index = static_cast<int>(index);
}

}  // namespace kiln::detail
