#include "kiln/kernel/call.h"

#include <cxxabi.h>

#include <cstdlib>
#include <memory>

#include "kiln/detail/gpu.h"
#include "kiln/detail/tensor_access.h"
#include "kiln/kernel/layout.h"
#include "kiln/kernel/require.h"

namespace kiln {
namespace {

std::string type_name(const std::type_info& type) {
  const std::unique_ptr<char, void (*)(void*)> name(abi::__cxa_demangle(type.name(), nullptr, nullptr, nullptr),
                                                    std::free);
  return name != nullptr ? name.get() : type.name();
}

}  // namespace

void detail::check_view(const Tensor& tensor, DType dtype, int rank, const char* role, int index) {
  if (tensor.dtype() == dtype && tensor.rank() == rank) return;
  fail(role, index < 0 ? "" : concat(' ', index), " is ", tensor.dtype(), ' ', tensor.shape(),
       ", but was asked for as a view of ", dtype, " with rank ", rank);
}

void Attrs::fail_type(const std::type_info& asked) const {
  fail("needs attributes of type ", type_name(asked), " but got ", type_ == nullptr ? "none" : type_name(*type_));
}

Call::Call(const Op& op, TensorList inputs, const Attrs& attrs) : op_(&op), inputs_(std::move(inputs)), attrs_(attrs) {
  const Tensor* first = nullptr;
  for (const Tensor& input : inputs_) {
    if (!input.defined()) continue;
    if (first == nullptr) {
      first = &input;
      device_ = input.device();
    } else if (input.device() != device_) {
      fail("its tensors must be on one device, but ", first->shape(), " is on ", device_, " and ", input.shape(),
           " is on ", input.device());
    }
  }
  require(first != nullptr, "needs a tensor, but got none that is defined");
}

void Call::fail_input(size_t i) { fail("input ", i, " is missing or undefined"); }

const Tensor& Call::output(size_t i) const {
  require(i < outputs_.size(), "there is no output ", i, ": inference declared ", outputs_.size());
  return outputs_[i];
}

const Tensor& Call::written_input(size_t i) const {
  require(writes(i), "its kernel writes input ", i, ", so its inference must declare will_write(", i, ')');
  return inputs_[i];
}

void Call::add_output(const Shape& shape, DType dtype) {
  outputs_.push_back(detail::make_unallocated(shape, contiguous_strides(shape), dtype, device_));
}

void Call::add_output(const Shape& shape, DType dtype, const Strides& strides) {
  add_output_on(device_, shape, dtype, strides);
}

void Call::add_output_on(Device device, const Shape& shape, DType dtype, const Strides& strides) {
  outputs_.push_back(detail::make_unallocated(shape, strides, dtype, device));
  const Tensor& added = outputs_.back();
  require(strides.rank() == shape.rank() && (added.is_contiguous() || is_dense(added)), "an output of shape ", shape,
          " cannot have strides ", strides, ", which leave gaps or overlap");
  if (device_.is_cpu()) device_ = device;
}

void Call::add_view(const Shape& shape, const Strides& strides, int64_t offset) {
  detail::check_shape(shape);
  const detail::TensorImpl& base = detail::impl_of(input(0));
  const detail::Layout layout{shape, strides, shape.numel() == 0 ? 0 : base.offset + offset, base.dtype, base.device};
  int64_t last = layout.offset;
  bool forward = strides.rank() == shape.rank() && layout.offset >= 0;
  for (int dim = 0; forward && dim < shape.rank(); ++dim) {
    forward = strides[dim] >= 0;
    last += (shape[dim] - 1) * strides[dim];
  }
  const auto capacity = static_cast<int64_t>(base.storage->bytes() / size_of(base.dtype));
  require(forward && (shape.numel() == 0 || last < capacity), "a view of shape ", shape, " with strides ", strides,
          " at offset ", offset, " reaches outside its tensor");
  outputs_.push_back(detail::make_tensor(layout, base.storage));
  is_view_ = true;
}

void Call::will_write(size_t i) {
  input(i);
  written_.resize(inputs_.size());
  written_[i] = true;
}

unsigned* Call::tickets() const { return tickets_ != nullptr ? tickets_ : detail::gpu::tickets(stream_); }

}  // namespace kiln
