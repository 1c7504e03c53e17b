#include "kiln/blob.h"

#include <cstdint>

#include "kiln/detail/foreign_array.h"
#include "kiln/detail/lending.h"
#include "kiln/detail/tensor_access.h"
#include "kiln/detail/trace.h"
#include "kiln/kernel/require.h"
#include "kiln/ops/arrange.h"

namespace kiln {
namespace {

/// The bytes from the first element to the end of the last, whatever the strides' signs.
int64_t span_of(const char* function, const detail::Layout& layout) {
  const Shape &shape = layout.shape, &strides = layout.strides;
  require_in(function, strides.rank() == shape.rank(), "shape ", shape, " needs ", shape.rank(), " strides, but got ",
             strides);
  if (shape.numel() == 0) return 0;
  constexpr int64_t most = int64_t{1} << 59;
  int64_t elements = 1;
  for (int dim = 0; dim < shape.rank(); ++dim) {
    if (shape[dim] == 1) continue;
    const int64_t longest = (most - elements) / (shape[dim] - 1);
    require_in(function, strides[dim] >= -longest && strides[dim] <= longest, "shape ", shape, " with strides ",
               strides, " spans more than 2^59 elements");
    elements += (shape[dim] - 1) * std::abs(strides[dim]);
  }
  return elements * static_cast<int64_t>(size_of(layout.dtype));
}

Tensor wrap(const char* function, void* data, detail::Layout layout, std::function<void()> release) {
  detail::forbid_in_trace(function);
  const int64_t bytes = span_of(function, layout);
  const Strides usual = contiguous_strides(layout.shape);
  for (int dim = 0; dim < layout.shape.rank(); ++dim) {
    if (bytes == 0 || layout.shape[dim] == 1) layout.strides[dim] = usual[dim];  // never stepped, so it may be junk
    require_in(function, layout.strides[dim] >= 0, "a stride cannot be negative, but got ", layout.strides);
  }
  require_in(function, bytes == 0 || data != nullptr, "the address is null, but the shape is ", layout.shape);
  require_in(function, bytes == 0 || reinterpret_cast<uintptr_t>(data) % size_of(layout.dtype) == 0, "the address ",
             data, " is not a multiple of ", size_of(layout.dtype), ", as one of ", layout.dtype, " must be");
  Tensor tensor = detail::make_tensor(layout, nullptr);
  detail::impl_of(tensor).storage = detail::make_foreign_storage(layout.device, data, bytes, std::move(release));
  return tensor;
}

/// Its bytes in memory of kiln's own, where they are aligned.
Tensor realigned(const char* function, void* data, const detail::Layout& layout, std::function<void()> release) {
  const detail::Layout raw{{span_of(function, layout)}, {1}, 0, DType::u8, layout.device};
  const Tensor copy = wrap(function, data, raw, std::move(release)).clone();
  Tensor tensor = wrap(function, copy.raw_data(), layout, {});
  detail::impl_of(tensor).storage = detail::impl_of(copy).storage;
  return tensor;
}

}  // namespace

Tensor from_blob(void* data, const Shape& shape, const BlobOptions& options) {
  detail::check_shape(shape);
  std::function<void()> release;
  if (options.deleter) release = [deleter = options.deleter, data] { deleter(data); };
  const Strides strides = options.strides.value_or(contiguous_strides(shape));
  return wrap("from_blob", data, {shape, strides, 0, options.dtype.value_or(DType::f32), options.device},
              std::move(release));
}

namespace detail {

Tensor import_array(const ForeignArray& array, std::optional<bool> copy) {
  constexpr const char* function = "from_dlpack";
  check_shape(array.shape);
  Layout layout{array.shape, array.strides.value_or(contiguous_strides(array.shape)), 0, array.dtype, array.device};
  const bool has_elements = span_of(function, layout) > 0;
  auto* lowest = static_cast<std::byte*>(array.data);
  Shape reversed;
  for (int dim = 0; dim < layout.shape.rank(); ++dim) {
    if (!has_elements || lowest == nullptr || layout.shape[dim] == 1 || layout.strides[dim] >= 0) continue;
    layout.strides[dim] = -layout.strides[dim];
    lowest -= (layout.shape[dim] - 1) * layout.strides[dim] * static_cast<int64_t>(size_of(layout.dtype));
    reversed.push_back(dim);
  }
  const bool is_aligned = !has_elements || reinterpret_cast<uintptr_t>(lowest) % size_of(layout.dtype) == 0;
  const bool can_share = is_aligned && reversed.empty() && !(array.is_read_only && has_elements);
  require_in(function, can_share || copy.value_or(true), "a copy is ruled out, but a tensor cannot share an array ",
             !is_aligned          ? concat("whose address is not a multiple of ", size_of(layout.dtype))
             : array.is_read_only ? "that is read-only"
                                  : "with negative strides");
  const auto release = [owner = array.owner]() mutable { owner.reset(); };
  const Tensor shared =
      is_aligned ? wrap(function, lowest, layout, release) : realigned(function, lowest, layout, release);
  if (!reversed.empty()) return flip(shared, reversed);
  return copy.value_or(!can_share) ? shared.clone() : shared;
}

ExportedTensor::ExportedTensor(const Tensor& tensor, std::optional<void*> stream) {
  forbid_in_trace("to_dlpack");
  require_in("to_dlpack", !tensor.requires_grad(),
             "the tensor requires a gradient, which another library would not track. Export its detach()");
  tensor_ = tensor.detach();
  storage_of(tensor_).end_loan();
  storage_of(tensor_).mark_shared();
  if (tensor.device().is_cpu()) return;

  const Stream ours = Stream::current(tensor.device()), theirs = wrap_stream(tensor.device(), stream.value_or(nullptr));
  if (stream) theirs.wait(ours);
  // The allocator would record an event on the stream at the free, and by then only these two are sure to exist.
  has_unknown_reader_ = !stream || (theirs != ours && theirs.handle() != nullptr);
  if (!has_unknown_reader_) storage_of(tensor_).record_use(theirs);
}

ExportedTensor::~ExportedTensor() {
  if (has_unknown_reader_) wait_quietly(tensor_.device());
}

}  // namespace detail
}  // namespace kiln
