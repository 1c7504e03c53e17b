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

/// A handle that keeps the tensor's present place on the tape. A recorded write may move the tensor itself behind the
/// entry that keeps it, and the two would then own each other.
inline Tensor as_it_is_now(const Tensor& tensor) {
  const TensorImpl& impl = impl_of(tensor);
  if (!is_floating(impl.dtype) || impl.is_parameter || (impl.requires_grad && impl.entry == nullptr)) return tensor;
  Tensor now = make_tensor(impl, impl.storage);
  if (impl.entry != nullptr) attach(now, impl.entry, impl.output_index);
  return now;
}

}  // namespace kiln::detail
