#pragma once

#include "../program.h"
#include "kiln/kernel/layout.h"

/// How tensors lie in their storages.
namespace kiln::detail {

inline bool shares_storage(const Tensor& a, const Tensor& b) { return &storage_of(a) == &storage_of(b); }

/// Whether the call reads or writes any of the tensor's storage.
inline bool uses_storage(const Call& call, const Tensor& tensor) {
  return any_use(call, [&](const Tensor& used, bool /*is_written*/) { return shares_storage(used, tensor); });
}

/// Whether the tensor's elements are exactly those of its storage, in any order.
inline bool covers_storage(const Tensor& tensor) {
  return tensor.nbytes() == storage_of(tensor).bytes() && is_dense(tensor);
}

/// Whether the tensor is all of its storage, in order.
inline bool is_whole(const Tensor& tensor) { return tensor.is_contiguous() && covers_storage(tensor); }

/// Whether both put the same dtype at the same places of their storages. Strides of dimensions of size 1 do not count.
inline bool is_same_layout(const Tensor& a, const Tensor& b) {
  const TensorImpl &x = impl_of(a), &y = impl_of(b);
  if (x.shape != y.shape || x.offset != y.offset || x.dtype != y.dtype || x.device != y.device) return false;
  for (int dim = 0; dim < x.shape.rank(); ++dim) {
    if (x.shape[dim] != 1 && x.strides[dim] != y.strides[dim]) return false;
  }
  return true;
}

/// Whether both are the same elements of one storage, in the same arrangement.
inline bool is_same_view(const Tensor& a, const Tensor& b) {
  return a.defined() && b.defined() && shares_storage(a, b) && is_same_layout(a, b);
}

/// Whether both are whole, and the same elements in any shapes.
inline bool is_same_whole(const Tensor& a, const Tensor& b) {
  return shares_storage(a, b) && a.dtype() == b.dtype() && is_whole(a) && is_whole(b);
}

}  // namespace kiln::detail
