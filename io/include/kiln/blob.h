#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <type_traits>
#include <utility>

#include "kiln/tensor.h"

namespace kiln {

/// Options of `from_blob`.
struct BlobOptions {
  std::optional<Strides> strides = {};  ///< In elements, and none negative. By default the buffer is contiguous.
  std::optional<DType> dtype = {};      ///< By default the pointer's type, or f32 for `void*`.
  Device device = {};                   ///< Where the buffer lies.
  /// Called with the buffer when the last tensor that uses it is gone, on the thread that dropped that, and on a GPU
  /// after a wait for its queued work. It must not throw. Without one, the buffer must outlast all that.
  std::function<void(void*)> deleter = {};
};

/// A tensor whose elements are the caller's buffer, with no copy. The address need only be a multiple of an element's
/// size. After an error the buffer is still the caller's.
Tensor from_blob(void* data, const Shape& shape, const BlobOptions& options = {});

template <Element T>
Tensor from_blob(T* data, const Shape& shape, BlobOptions options = {}) {
  static_assert(!std::is_const_v<T>, "any tensor can be written: drop the const, or copy the values with kiln::tensor");
  options.dtype = options.dtype.value_or(dtype_of<T>);
  return from_blob(static_cast<void*>(data), shape, options);
}

namespace detail {

/// Another library's array. Its strides may be negative.
struct ForeignArray {
  void* data;
  Shape shape;
  std::optional<Strides> strides = {};
  DType dtype;
  Device device;
  bool is_read_only;
  std::shared_ptr<void> owner;
};

/// Shares the array's memory where a tensor can, and else copies it, unless `copy` asks for one or the other.
Tensor import_array(const ForeignArray& array, std::optional<bool> copy);

/// A tensor in another library's hands: its memory stays where it is, and out of reuse, until this is destroyed.
class ExportedTensor {
 public:
  /// Makes `stream`, a `cudaStream_t`, wait for the work on kiln's current one.
  ExportedTensor(const Tensor& tensor, std::optional<void*> stream);
  ~ExportedTensor();
  ExportedTensor(const ExportedTensor&) = delete;
  ExportedTensor& operator=(const ExportedTensor&) = delete;

  const Tensor& tensor() const { return tensor_; }

 private:
  Tensor tensor_;
  bool has_unknown_reader_ = false;
};

}  // namespace detail
}  // namespace kiln
