// IDX, the format of MNIST: two zero bytes, a type code, the rank, a 32-bit size for each dimension, then the
// elements in row-major order. Everything is big-endian.
#include "format.h"
#include "stored_array.h"

namespace kiln::detail {
namespace {

const ElementType* idx_type_of(uint8_t code) {
  return find_element_type([&](const ElementType& type) { return code != 0 && type.idx_code == code; });
}

bool is_idx(std::string_view head) {
  return head.size() >= 3 && head[0] == 0 && head[1] == 0 && idx_type_of(static_cast<uint8_t>(head[2])) != nullptr;
}

uint32_t read_word(InputFile& file) {
  uint32_t word = 0;
  file.read(&word, sizeof(word), "the IDX header");
  return __builtin_bswap32(word);
}

StateDict read_idx(InputFile& file, const io::LoadOptions& options) {
  pick({Format::unnamed}, options.names);
  const uint32_t magic = read_word(file);
  std::vector<uint64_t> sizes(magic & 0xFFU);
  for (uint64_t& size : sizes) size = read_word(file);
  const StoredArray array(idx_type_of(static_cast<uint8_t>(magic >> 8))->stored, sizes, std::endian::big);
  file.expect_remaining(array.bytes());
  return {{Format::unnamed, array.read(file)}};
}

}  // namespace

constinit const Format idx_format{.name = "IDX", .recognises = is_idx, .read = read_idx};

}  // namespace kiln::detail
