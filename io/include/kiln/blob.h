#pragma once

#include <functional>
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

/// The same for a typed pointer.
template <Element T>
Tensor from_blob(T* data, const Shape& shape, BlobOptions options = {}) {
  static_assert(!std::is_const_v<T>, "any tensor can be written: drop the const, or copy the values with kiln::tensor");
  options.dtype = options.dtype.value_or(dtype_of<T>);
  return from_blob(static_cast<void*>(data), shape, options);
}

}  // namespace kiln
