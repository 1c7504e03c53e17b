#include "stored_array.h"

#include <algorithm>

namespace kiln::detail {
namespace {

// So that a count of bytes fits in 63 bits for any dtype.
constexpr uint64_t max_elements = uint64_t{1} << 59;
constexpr size_t elements_in_chunk = size_t{1} << 16;

template <size_t Size>
void reverse_bytes(std::byte* elements, size_t count) {
  for (size_t i = 0; i < count; ++i) std::reverse(elements + i * Size, elements + (i + 1) * Size);
}

}  // namespace

StoredArray::StoredArray(const StoredType& type, const std::vector<uint64_t>& sizes, std::endian byte_order)
    : type_(type), byte_order_(byte_order) {
  require(sizes.size() <= max_rank, "the array has ", sizes.size(), " dimensions, and a tensor at most ", max_rank);
  uint64_t extent = 1;  // leaves out zeros, since an empty tensor's strides must not overflow either
  for (const uint64_t size : sizes) {
    require(size <= max_elements / extent, "the array is impossibly large, with a size of ", size, " in dimension ",
            shape_.rank());
    extent *= std::max<uint64_t>(size, 1);
    shape_.push_back(static_cast<int64_t>(size));
  }
}

Tensor StoredArray::read(ByteSource& file) const {
  Tensor tensor = empty(shape_, {.dtype = type_.dtype});
  auto* elements = static_cast<std::byte*>(tensor.raw_data());
  const auto count = static_cast<size_t>(shape_.numel());
  if (type_.convert == nullptr) {
    read_elements(file, elements, count);
    return tensor;
  }
  std::vector<std::byte> chunk(std::min(count, elements_in_chunk) * type_.size);
  for (size_t done = 0; done < count; done += elements_in_chunk) {
    const size_t step = std::min(count - done, elements_in_chunk);
    read_elements(file, chunk.data(), step);
    type_.convert(chunk.data(), elements + done * size_of(type_.dtype), step);
  }
  return tensor;
}

void StoredArray::read_elements(ByteSource& file, std::byte* to, size_t count) const {
  file.read(to, count * type_.size, "the data");
  if (byte_order_ == std::endian::native) return;
  if (type_.size == 2) reverse_bytes<2>(to, count);
  if (type_.size == 4) reverse_bytes<4>(to, count);
  if (type_.size == 8) reverse_bytes<8>(to, count);
}

Tensor PlacedArray::upright(const Tensor& as_stored) const {
  if (!is_reversed) return as_stored;
  Shape reversed;
  for (int dim = as_stored.rank(); dim-- > 0;) reversed.push_back(dim);
  return as_stored.permute(reversed);
}

}  // namespace kiln::detail
