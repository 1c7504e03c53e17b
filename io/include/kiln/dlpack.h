#pragma once

#include <dlpack/dlpack.h>

#include <array>
#include <memory>
#include <optional>
#include <utility>
#include <vector>

#include "kiln/detail/foreign_array.h"
#include "kiln/kernel/require.h"

#if DLPACK_MAJOR_VERSION != 1
#error "<kiln/dlpack.h> needs version 1.x of <dlpack/dlpack.h>"
#endif

/// Sharing tensors with other libraries through DLPack. All that names its types is in this header, so only a program
/// that includes it needs <dlpack/dlpack.h>.
namespace kiln {

/// Options of `to_dlpack`.
struct ToDLPackOptions {
  /// The `cudaStream_t` that will use a GPU's tensor, by default the default one. It is made to wait for the work on
  /// kiln's current stream; the host does not wait. With `std::nullopt`, the order is the caller's business.
  std::optional<void*> stream = nullptr;
};

/// Options of `from_dlpack`.
struct FromDLPackOptions {
  /// True always copies, and false never. Unset, only an array that is read-only, misaligned or reversed is copied.
  std::optional<bool> copy = {};
};

/// How DLPack names a device.
inline DLDevice dlpack_device(Device device) { return {device.is_cuda() ? kDLCUDA : kDLCPU, device.index()}; }

/// The device that can use memory on DLPack's `device`. Pinned memory is the CPU's, and managed memory its GPU's.
inline Device device_from_dlpack(DLDevice device) {
  if (device.device_type == kDLCPU || device.device_type == kDLCUDAHost) return Device::cpu();
  require(device.device_type == kDLCUDA || device.device_type == kDLCUDAManaged, "DLPack's device type ",
          static_cast<int>(device.device_type), " is neither a CPU nor a CUDA GPU");
  return Device::cuda(device.device_id);
}

namespace detail {

inline DLDataType dlpack_dtype(DType dtype) {
  DLDataTypeCode code = is_floating(dtype) ? kDLFloat : kDLInt;
  if (dtype == DType::bf16) code = kDLBfloat;
  if (dtype == DType::u8) code = kDLUInt;
  if (dtype == DType::boolean) code = kDLBool;
  return {static_cast<uint8_t>(code), static_cast<uint8_t>(8 * size_of(dtype)), 1};
}

inline DType dtype_from_dlpack(DLDataType type) {
  require_in("from_dlpack", type.lanes == 1, "each element has ", type.lanes, " lanes, but must be one number");
  using enum DType;
  for (const DType dtype : {f64, f32, f16, bf16, i64, i32, u8, boolean}) {
    if (dlpack_dtype(dtype).code == type.code && dlpack_dtype(dtype).bits == type.bits) return dtype;
  }
  constexpr std::array kinds{"int", "uint", "float", "handle", "bfloat", "complex", "bool"};
  fail("from_dlpack: kiln has no dtype for ",
       type.code < kinds.size() ? kinds[type.code] : concat("DLPack's type ", int{type.code}, " of width "),
       int{type.bits}, ". Convert the array first");
}

template <class Managed>
inline constexpr bool is_versioned = std::is_same_v<Managed, DLManagedTensorVersioned>;

}  // namespace detail

/// Either of DLPack's owning structs: the versioned one, or the legacy one.
template <class T>
concept DLPackManaged = detail::is_versioned<T> || std::is_same_v<T, DLManagedTensor>;

/// Shares a tensor that requires no gradient, with no copy. The memory lives at least until the result's deleter is
/// called, which any thread may do. For the legacy struct, call `to_dlpack<DLManagedTensor>`.
template <DLPackManaged Managed = DLManagedTensorVersioned>
Managed* to_dlpack(const Tensor& tensor, const ToDLPackOptions& options = {}) {
  struct Context {
    detail::ExportedTensor exported;
    std::vector<int64_t> shape, strides;
    Managed managed = {};  // NOLINT(bugprone-invalid-enum-default-initialization): the device is set below
  };
  std::unique_ptr<Context> context(new Context{{tensor, options.stream},
                                               {tensor.shape().begin(), tensor.shape().end()},
                                               {tensor.strides().begin(), tensor.strides().end()}});
  Managed& managed = context->managed;
  if constexpr (detail::is_versioned<Managed>) managed.version = {DLPACK_MAJOR_VERSION, DLPACK_MINOR_VERSION};
  // The offset is in the address, as NumPy and PyTorch have it, since some consumers ignore `byte_offset`.
  managed.dl_tensor = {.data = tensor.numel() == 0 ? nullptr : context->exported.tensor().raw_data(),
                       .device = dlpack_device(tensor.device()),
                       .ndim = tensor.rank(),
                       .dtype = detail::dlpack_dtype(tensor.dtype()),
                       .shape = context->shape.data(),
                       .strides = context->strides.data(),
                       .byte_offset = 0};
  managed.deleter = [](Managed* self) { delete static_cast<Context*>(self->manager_ctx); };
  managed.manager_ctx = context.release();
  return &managed;
}

/// A tensor over another library's array. It takes `managed` over, after an error too, and calls its deleter as
/// `from_blob` would. On a GPU, the producer must have ordered its work before `Stream::current`.
template <DLPackManaged Managed>
Tensor from_dlpack(Managed* managed, const FromDLPackOptions& options = {}) {
  require_in("from_dlpack", managed != nullptr, "the pointer is null");
  std::shared_ptr<void> owner(managed, [](Managed* self) {
    if (self->deleter != nullptr) self->deleter(self);
  });
  bool is_read_only = false;
  if constexpr (detail::is_versioned<Managed>) {
    require_in("from_dlpack", managed->version.major == DLPACK_MAJOR_VERSION, "the array has DLPack version ",
               managed->version.major, '.', managed->version.minor, ", but kiln reads only 1.x");
    is_read_only = (managed->flags & DLPACK_FLAG_BITMASK_READ_ONLY) != 0;
  }
  const DLTensor& array = managed->dl_tensor;
  require_in("from_dlpack", array.ndim >= 0 && array.ndim <= max_rank, "the array has rank ", array.ndim,
             ", but a tensor's is from 0 to ", max_rank);
  require_in("from_dlpack", array.ndim == 0 || array.shape != nullptr, "the array's shape is null");
  detail::ForeignArray foreign{
      .data = array.data == nullptr ? nullptr : static_cast<char*>(array.data) + array.byte_offset,
      .shape = std::vector(array.shape, array.shape + array.ndim),
      .dtype = detail::dtype_from_dlpack(array.dtype),
      .device = device_from_dlpack(array.device),
      .is_read_only = is_read_only,
      .owner = std::move(owner)};
  if (array.strides != nullptr) foreign.strides = std::vector(array.strides, array.strides + array.ndim);
  return detail::import_array(foreign, options.copy);
}

}  // namespace kiln
