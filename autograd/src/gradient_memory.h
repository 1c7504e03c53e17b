#pragma once

#include "kiln/detail/tensor_access.h"
#include "kiln/detail/trace.h"

/// Whether a gradient can be kept, or written, where it lies.
namespace kiln::detail {

/// Whether nothing can see this tensor's elements but the `handles` that the caller knows of.
inline bool is_sole_owner(const Tensor& tensor, long handles = 1) {
  const std::shared_ptr<Storage>& storage = impl_of(tensor).storage;
  const Tracer* tracer = current_tracer();
  return TensorAccess::handle(tensor).use_count() == handles &&
         storage.use_count() - (tracer != nullptr ? tracer->references_to(*storage) : 0) == 1;
}

inline bool has_strides(const Tensor& tensor, const Strides& strides) {
  for (int dim = 0; dim < tensor.rank(); ++dim) {
    if (tensor.shape()[dim] > 1 && tensor.strides()[dim] != strides[dim]) return false;
  }
  return true;
}

}  // namespace kiln::detail
