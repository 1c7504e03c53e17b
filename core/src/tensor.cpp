#include "kiln/tensor.h"

#include <algorithm>
#include <cstring>

#include "kiln/detail/gpu.h"
#include "kiln/detail/pointer_guard.h"
#include "kiln/detail/recycling.h"
#include "kiln/detail/tensor_access.h"
#include "kiln/detail/trace.h"
#include "kiln/kernel/layout.h"
#include "kiln/kernel/require.h"
#include "thread_state.h"

namespace kiln {
namespace detail {
namespace {

/// Its constructor writes each field once, where assigning to a blank TensorImpl would write most of them twice.
struct NewTensor : TensorImpl {
  NewTensor(const Shape& sizes, const Strides& steps, int64_t first, DType type, Device where,
            std::shared_ptr<Storage>&& bytes) {
    shape = sizes;
    strides = steps;
    offset = first;
    dtype = type;
    device = where;
    storage = std::move(bytes);
  }
};

template <class... Fields>
Tensor make_handle(Fields&&... fields) {
  return TensorAccess::wrap(std::allocate_shared<NewTensor>(Recycling<NewTensor>(), std::forward<Fields>(fields)...));
}

}  // namespace

void fail_undefined_tensor() {
  fail("this tensor is undefined: it was never assigned, or is a gradient that does not exist");
}

Tensor make_tensor(const Layout& layout, std::shared_ptr<Storage> storage) {
  return make_handle(layout.shape, layout.strides, layout.offset, layout.dtype, layout.device, std::move(storage));
}

void link_view(const Tensor& view, const Tensor& source, bool is_opaque) {
  TensorImpl& linked = impl_of(view);
  const TensorImpl& from = impl_of(source);
  if (!is_floating(linked.dtype)) return;
  const std::shared_ptr<TensorImpl>& base = from.has_base() ? from.base : TensorAccess::handle(source);
  if (!this_thread().grad_enabled) {
    linked.cut_from = base->cut_from.expired() ? base : base->cut_from;
    return;
  }
  linked.base = base;
  linked.is_opaque = is_opaque || (from.has_base() && from.is_opaque);
  linked.recorded_writes.store(base->recorded_writes, std::memory_order_relaxed);
  ++base->view_count;
}

void check_shape(const Shape& shape) {
  int64_t most_bytes = 8;
  for (const int64_t size : shape) {
    require(size >= 0, "shape ", shape, " has a negative size");
    require(!__builtin_mul_overflow(most_bytes, std::max<int64_t>(size, 1), &most_bytes), "shape ", shape,
            " has more than 2^60 elements");
  }
}

Tensor make_unallocated(const Shape& shape, const Strides& strides, DType dtype, Device device) {
  check_shape(shape);
  const size_t bytes = static_cast<size_t>(shape.numel()) * size_of(dtype);
  return make_handle(shape, strides, 0, dtype, device,
                     std::allocate_shared<Storage>(Recycling<Storage>(), device, bytes));
}

void provide_memory(const std::shared_ptr<Storage>& storage) {
  if (Tracer* tracer = current_tracer()) {
    tracer->adopt(storage);
  } else {
    storage->allocate();
  }
}

Tensor empty_strided(const Shape& shape, const Strides& strides, DType dtype, Device device) {
  Tensor tensor = make_unallocated(shape, strides, dtype, device);
  provide_memory(impl_of(tensor).storage);
  return tensor;
}

void replace_contents(const Tensor& tensor, const Tensor& contents) {
  static_cast<Layout&>(impl_of(tensor)) = impl_of(contents);
  impl_of(tensor).storage = impl_of(contents).storage;
  impl_of(tensor).leave_base();
  impl_of(tensor).cut_from.reset();
}

}  // namespace detail

Tensor empty(const Shape& shape, const TensorOptions& options) {
  return detail::empty_strided(shape, contiguous_strides(shape), options.dtype.value_or(DType::f32), options.device);
}

int64_t Tensor::size(int64_t dim) const {
  require_in("size", rank() > 0, "a tensor of rank 0 has no dimension ", dim);
  return shape()[wrap_dim("size", dim, rank())];
}

int64_t Tensor::stride(int64_t dim) const {
  require_in("stride", rank() > 0, "a tensor of rank 0 has no dimension ", dim);
  return strides()[wrap_dim("stride", dim, rank())];
}

bool Tensor::is_contiguous() const {
  const detail::Layout& layout = impl();
  int64_t step = 1;
  for (int dim = layout.shape.rank() - 1; dim >= 0; --dim) {
    if (layout.shape[dim] != 1 && layout.strides[dim] != step) return numel() == 0;
    step *= layout.shape[dim];
  }
  return true;
}

std::byte* detail::address_of(const Tensor& tensor) {
  const Storage& storage = storage_of(tensor);
  require(storage.has_memory(), "this tensor has no values: it was made in a compiled step that failed");
  return storage.data() == nullptr ? nullptr : storage.data() + impl_of(tensor).offset * size_of(tensor.dtype());
}

void* Tensor::raw_data() const {
  const detail::ThreadState& thread = detail::this_thread();
  if (!thread.is_in_kernel) {
    if (thread.tracer != nullptr) detail::forbid_in_trace("data");
    if (thread.guards_pointers) detail::PointerGuard::check(*this);
    if (!impl().storage->is_shared()) impl().storage->mark_shared();
  }
  return detail::address_of(*this);
}

void Tensor::fail_data_type(DType asked) const {
  fail("the elements of a tensor of ", dtype(), " were asked for as ", asked);
}

void Tensor::read(void* destination, DType as, const char* caller) const {
  detail::forbid_in_trace(caller);
  const Tensor values = detach().to(as).contiguous();
  if (device().is_cuda()) {
    const Stream stream = Stream::current(device());
    if (numel() == 0) return stream.synchronize();
    detail::gpu::copy_to_host(destination, detail::address_of(values), values.nbytes(), stream);
  } else if (numel() > 0) {
    std::memcpy(destination, detail::address_of(values), values.nbytes());
  }
}

void Tensor::read_item(void* destination, DType as) const {
  require_in("item", numel() == 1, "needs one element, but the tensor is ", shape());
  read(destination, as, "item");
}

Tensor Tensor::detach() const {
  detail::Tracer* const tracer = detail::current_tracer();
  if (tracer != nullptr && (tracer->is_fixed() || tracer->is_export())) tracer->observe(*this);
  return detail::make_tensor(impl(), impl().storage);
}

Tensor Tensor::requires_grad_(bool value) const {
  if (detail::Tracer* tracer = detail::fixed_tracer()) tracer->observe(*this);
  require_in("requires_grad_", !value || is_floating(dtype()), "only floating tensors have gradients, but this one is ",
             dtype());
  require_in("requires_grad_", value || is_leaf(),
             "this tensor is the result of an op: use detach() to stop tracking it");
  if (is_leaf() && value) impl().leave_base();  // its gradient now ends here
  impl().requires_grad = value;
  return *this;
}

Tensor Tensor::grad() const {
  detail::Tracer* const tracer = detail::current_tracer();
  Tensor gradient = tracer != nullptr ? tracer->read_grad(*this) : detail::TensorAccess::wrap(impl().grad);
  return gradient.defined() ? gradient : absent_gradient();
}

void Tensor::set_grad(const Tensor& gradient) const {
  if (gradient.defined()) {
    require_in("set_grad", gradient.shape() == shape() && gradient.dtype() == dtype() && gradient.device() == device(),
               "the tensor is ", dtype(), ' ', shape(), " on ", device(), " but the gradient is ", gradient.dtype(),
               ' ', gradient.shape(), " on ", gradient.device());
    require_in("set_grad", !is_same(gradient), "a tensor cannot be its own gradient");
  }
  if (detail::Tracer* tracer = detail::current_tracer()) return tracer->write_grad(*this, gradient);
  impl().grad = gradient.defined() ? gradient.impl_ : nullptr;
}

}  // namespace kiln
