#pragma once

#include <memory>
#include <optional>

#include "kiln/tensor.h"

/// The half of <kiln/dlpack.h> that lies in the library, and so names none of DLPack's types.
namespace kiln::detail {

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

}  // namespace kiln::detail
