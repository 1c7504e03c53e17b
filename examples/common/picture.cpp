#include "picture.h"

#include <kiln/kernel/require.h>
#include <kiln/ops/arrange.h>
#include <zlib.h>

#include <fstream>
#include <vector>

namespace example {
namespace {

std::string big_endian(uint64_t value) {
  return {static_cast<char>(value >> 24), static_cast<char>(value >> 16), static_cast<char>(value >> 8),
          static_cast<char>(value)};
}

std::string png_chunk(const std::string& type, const std::string& data) {
  const std::string body = type + data;
  return big_endian(data.size()) + body +
         big_endian(crc32(0, reinterpret_cast<const Bytef*>(body.data()), body.size()));
}

}  // namespace

void save_png(const std::string& path, const kiln::Tensor& pixels) {
  const std::vector<uint8_t> rows = kiln::pad(pixels, {1, 0}).to_vector<uint8_t>();  // a row starts with 0: no filter
  uLongf size = compressBound(rows.size());
  std::string packed(size, '\0');
  kiln::require(compress(reinterpret_cast<Bytef*>(packed.data()), &size, rows.data(), rows.size()) == Z_OK,
                "cannot compress ", path);
  packed.resize(size);

  const std::string grey_bytes = {8, 0, 0, 0, 0};
  std::ofstream file(path, std::ios::binary);
  file << "\x89PNG\r\n\x1a\n"
       << png_chunk("IHDR", big_endian(pixels.size(1)) + big_endian(pixels.size(0)) + grey_bytes)
       << png_chunk("IDAT", packed) << png_chunk("IEND", "");
  file.close();
  kiln::require(!file.fail(), "cannot write ", path);
}

}  // namespace example
