#pragma once

#include "io/files.h"

namespace kiln::test {

/// Whether this build has libpng, libjpeg-turbo and libexif.
inline bool has_image_libraries() {
  static const bool has_all = [] {
    try {
      const Tensor pixel = zeros({1, 1}, {DType::u8});
      io::encode_png(pixel);
      io::decode_image(io::encode_jpeg(pixel).insert(2, std::string("\xFF\xE1\0\12Exif\0\0II", 12)));
      return true;
    } catch (const Error& error) {
      if (std::string_view(error.what()).find("built without") == std::string_view::npos) throw;
      return false;
    }
  }();
  return has_all;
}

/// The fixture of tests that need them.
class WithImageLibraries : public ::testing::Test {
 protected:
  void SetUp() override {
    if (!has_image_libraries()) GTEST_SKIP() << "needs libpng, libjpeg-turbo and libexif";
    manual_seed(1);
  }
};

inline Tensor random_picture(int64_t channels, int64_t height, int64_t width) {
  return randint(0, 256, {channels, height, width}, {DType::u8});
}

inline std::string big_endian_32(uint32_t value) {
  const std::string little = little_endian(value, 4);
  return {little.rbegin(), little.rend()};
}

inline std::string png_chunk(const std::string& type, const std::string& data) {
  return big_endian_32(data.size()) + type + data + big_endian_32(crc_of(type + data));
}

/// A PNG file of these filtered rows, with other chunks before them.
inline std::string png_file(uint32_t width, uint32_t height, uint8_t bits, uint8_t color_type, const std::string& rows,
                            const std::string& chunks = "", uint8_t interlace = 0) {
  uint32_t low = 1, high = 0;  // Adler-32
  for (const char byte : rows) {
    low = (low + static_cast<uint8_t>(byte)) % 65521;
    high = (high + low) % 65521;
  }
  const std::string header = big_endian_32(width) + big_endian_32(height) + bytes({bits, color_type, 0, 0, interlace});
  const std::string packed = bytes({0x78, 0x01}) + deflated(rows) + big_endian_32(high << 16 | low);
  return "\x89PNG\r\n\x1a\n" + png_chunk("IHDR", header) + chunks + png_chunk("IDAT", packed) + png_chunk("IEND", "");
}

/// A camera's notes that hold only an orientation.
inline std::string exif_notes(int orientation) {
  return bytes({'I', 'I', 42, 0, 8, 0, 0, 0, 1, 0, 0x12, 0x01, 3, 0, 1, 0, 0, 0}) + little_endian(orientation, 8);
}

/// The JPEG file with such notes.
inline std::string with_orientation(std::string jpeg, int orientation) {
  const std::string notes = std::string("Exif\0\0", 6) + exif_notes(orientation);
  return jpeg.insert(2, bytes({0xFF, 0xE1, 0, static_cast<uint8_t>(notes.size() + 2)}) + notes);
}

}  // namespace kiln::test
