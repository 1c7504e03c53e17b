#pragma once

#include <bit>
#include <functional>
#include <map>
#include <string>
#include <vector>

#include "input_file.h"
#include "kiln/tensor.h"

namespace kiln::detail {

static_assert(std::endian::native == std::endian::little, "the file formats assume a little-endian host");

/// An element type as files store it, and the dtype that holds its values without loss.
struct StoredType {
  size_t size;
  DType dtype;
  /// Converts `count` elements. Null where the bits are already the dtype's.
  void (*convert)(const std::byte* from, void* to, size_t count) = nullptr;
};

/// Such a type, and what each format calls it. A name is empty, or 0, where that format lacks the type.
struct ElementType {
  StoredType stored;
  std::string_view in_safetensors, in_python, torch_storage = {}, npy_code = {}, npy_letter = {};
  uint8_t idx_code = 0;
};

/// The first type that passes a test, or null.
const ElementType* find_element_type(const std::function<bool(const ElementType&)>& is_it);

inline const ElementType& type_written_for(DType dtype) {
  return *find_element_type([&](const ElementType& type) { return type.stored.dtype == dtype; });
}

/// A tensor's values as files hold them: row-major, on the CPU.
inline Tensor elements_to_store(const Tensor& tensor, DType dtype) {
  return tensor.detach().contiguous().to(Device::cpu()).to(dtype);
}

/// A row-major array as a header describes it.
class StoredArray {
 public:
  /// An error if no tensor can have these sizes.
  StoredArray(const StoredType& type, const std::vector<uint64_t>& sizes, std::endian byte_order = std::endian::little);

  const Shape& shape() const { return shape_; }
  /// Its size in the file.
  uint64_t bytes() const { return static_cast<uint64_t>(shape_.numel()) * type_.size; }
  /// Reads it from where the file stands.
  Tensor read(ByteSource& file) const;
  const StoredType& type() const { return type_; }
  /// Whether its bytes are those of its tensor.
  bool is_stored_as_is() const {
    return type_.convert == nullptr && (byte_order_ == std::endian::native || type_.size == 1);
  }
  /// The same with `size` entries along `dim`.
  StoredArray resized(int dim, int64_t size) const {
    StoredArray part = *this;
    part.shape_[dim] = size;
    return part;
  }

 private:
  void read_elements(ByteSource& file, std::byte* to, size_t count) const;

  StoredType type_;
  Shape shape_;
  std::endian byte_order_;
};

/// An array, and where it starts in its file.
struct PlacedArray {
  StoredArray stored;
  uint64_t offset;
  bool is_reversed = false;  ///< Whether its dimensions are stored in reverse, as Fortran has them.

  /// The array as its user sees it, from a tensor of the stored one.
  Tensor upright(const Tensor& as_stored) const;
};

/// Reads the array that makes up all of `source`.
Tensor read_npy(ByteSource& source);
/// NumPy has no bf16, and gets the same values as f32.
inline DType npy_dtype_of(const Tensor& tensor) { return tensor.dtype() == DType::bf16 ? DType::f32 : tensor.dtype(); }
/// All that stands before the elements in a tensor's .npy file.
std::string npy_header_of(const Tensor& tensor);

/// From a file's header, which is checked against its size. An empty `names` stands for all.
PlacedArray place_npy(InputFile& file);
std::map<std::string, PlacedArray> place_safetensors(InputFile& file, const std::vector<std::string>& names);

}  // namespace kiln::detail
