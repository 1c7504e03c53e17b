#pragma once

#include <algorithm>
#include <bit>
#include <cstring>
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

constexpr StoredType stored_as_is(DType dtype) { return {size_of(dtype), dtype}; }

template <class From, Element To>
To widen(From value) {
  return static_cast<To>(value);
}

inline int64_t from_u64(uint64_t value) {
  require(value <= INT64_MAX, "the U64 value ", value, " does not fit in i64, kiln's widest integer");
  return static_cast<int64_t>(value);
}

/// Stored as `From`, and loaded as `To` through `Convert`.
template <class From, Element To, To (*Convert)(From) = widen<From, To>>
constexpr StoredType stored_converted() {
  return {sizeof(From), dtype_of<To>, [](const std::byte* from, void* to, size_t count) {
            for (size_t i = 0; i < count; ++i) {
              From value;
              std::memcpy(&value, from + i * sizeof(From), sizeof(From));
              static_cast<To*>(to)[i] = Convert(value);
            }
          }};
}

/// The type that safetensors gives this name, such as "F32"; an error if kiln has no dtype that holds it.
const StoredType& safetensors_type(const std::string& name);

/// The first entry of a format's table of types that loads as `dtype`. There must be one.
template <class Types>
const auto& type_written_for(const Types& types, DType dtype) {
  return *std::ranges::find(types, dtype, [](const auto& type) { return type.stored.dtype; });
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

/// From a file's header, which is checked against its size. An empty `names` stands for all.
PlacedArray place_npy(InputFile& file);
std::map<std::string, PlacedArray> place_safetensors(InputFile& file, const std::vector<std::string>& names);

}  // namespace kiln::detail
