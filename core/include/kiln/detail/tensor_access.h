#pragma once

#include <memory>
#include <utility>

#include "kiln/detail/recycling.h"
#include "kiln/detail/storage.h"
#include "kiln/tensor.h"

namespace kiln::detail {

/// The library's own way inside a Tensor.
struct TensorAccess {
  static TensorImpl& impl(const Tensor& tensor) { return tensor.impl(); }
  static const std::shared_ptr<TensorImpl>& handle(const Tensor& tensor) { return tensor.impl_; }
  static Tensor wrap(std::shared_ptr<TensorImpl> impl) {
    Tensor tensor;
    tensor.impl_ = std::move(impl);
    return tensor;
  }
  /// Makes assignments to this handle replace the slot's parameter. The slot must outlive it.
  static void place_in(Tensor& tensor, ParameterSlot& slot) { tensor.slot_ = &slot; }
};

/// The deleter of the undefined tensor that `grad()` gives, by which `w.grad() = g` finds `w`.
struct AbsentGradient {
  std::weak_ptr<TensorImpl> leaf;

  void operator()(TensorImpl* /*null*/) const {}
};

inline TensorImpl& impl_of(const Tensor& tensor) { return TensorAccess::impl(tensor); }
inline Storage& storage_of(const Tensor& tensor) { return *impl_of(tensor).storage; }

/// The bytes from a tensor's first element to the end of its last; 0 if it has none.
inline size_t span_bytes(const Layout& layout) {
  int64_t elements = 1;
  for (int dim = 0; dim < layout.shape.rank(); ++dim) {
    if (layout.shape[dim] == 0) return 0;
    elements += (layout.shape[dim] - 1) * layout.strides[dim];
  }
  return static_cast<size_t>(elements) * size_of(layout.dtype);
}

/// The first element's address, for the library's own reading. An error if the tensor has no values.
std::byte* address_of(const Tensor& tensor);

/// The dimensions from the outermost in memory to the innermost.
Shape memory_order(const Tensor& tensor);

/// Whether the strides may lead two places of the tensor to one element.
bool repeats_elements(const Tensor& tensor);

/// The order of dimensions that undoes `permute(order)`.
inline Shape inverse_of(const Shape& order) {
  Shape inverse = order;
  for (int i = 0; i < order.rank(); ++i) inverse[order[i]] = i;
  return inverse;
}

/// An untracked tensor over `storage`.
Tensor make_tensor(const Layout& layout, std::shared_ptr<Storage> storage);

/// Notes that a new tensor shows elements of `source`, for the tape to follow writes from one to the other.
void link_view(const Tensor& view, const Tensor& source, bool is_opaque);

/// An error if a size is negative, or their product too large to address.
void check_shape(const Shape& shape);

/// A tensor with this layout over new storage of just the right size, which has no memory yet.
Tensor make_unallocated(const Shape& shape, const Strides& strides, DType dtype, Device device);

/// Gives a storage memory, or hands it to the tracer if a step is being traced.
void provide_memory(const std::shared_ptr<Storage>& storage);

/// As `empty`, with strides that leave no gaps.
Tensor empty_strided(const Shape& shape, const Strides& strides, DType dtype, Device device);

/// Makes every handle of `tensor` read the elements of `contents`, as moving a module to a device needs.
void replace_contents(const Tensor& tensor, const Tensor& contents);

}  // namespace kiln::detail
